"""The nodes of random generators, of iterators, of handles of collectives, and of second names of other values."""

import contextlib

from rankguard.errors import CannotRestore
from rankguard.worker.discovery.iterators.following import Followed
from rankguard.worker.discovery.values.encoding import ASYNC_HANDLE, GENERATOR, ITERATOR, REFERENCE
from rankguard.worker.discovery.watch.context import Origin, Problem
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.local_state.rng import Rng


class GeneratorNode(Node):
    def open(self, origin: Origin, generator: Rng) -> None:
        self._generator = generator
        self._state = generator.get()
        if origin.is_given:
            saved = self.take_saved()
            self._is_new = bool(saved) and not saved.startswith(GENERATOR)
        else:
            self._is_new = True
            self._write()

    def poll(self) -> None:
        if (state := self._generator.get()) != self._state:
            self._state = state
            self._write()

    def _write(self) -> None:
        self.store(self.table.codec.encode(self.value) if self._is_new else GENERATOR + self._state)


class IteratorNode(Node):
    """It starts to follow the iterator at its first poll, since a restore may yet put another in its place."""

    def open(self, origin: Origin) -> None:
        self._origin = origin
        self._followed: Followed | None = None
        self._position = b""
        self.take_saved()

    def poll(self) -> None:
        context = self.table.context
        try:
            position = (self._followed or self._follow()).position()
        except CannotRestore as error:
            context.followed.pop(id(self.value), None)
            self._followed = None
            if self._origin is Origin.SKIPPED:
                context.note_made(self.place)
                self._origin = Origin.SETUP
                self.poll()
            else:
                context.problems.append(Problem(self.place, error.why, error.cure))
                self.table.stop_polling(self)
            return
        if (left_at := context.inside_loader.get(self.place.path)) is not None:
            if position != left_at:
                why = "both the step and the loader of job.batches() take items from it"
                context.problems.append(Problem(self.place, why, "give each an iterator of its own"))
                self.table.stop_polling(self)
        elif position is not self._position:
            self._position = position
            if position:
                self.store(ITERATOR + position)

    def note_loading(self) -> None:
        """If the loop's loader has moved it since the last poll, its entry stays that of the epoch's start."""
        with contextlib.suppress(CannotRestore):  # the next poll reports that
            inside_loader = self.table.context.inside_loader
            position = self._followed.position() if self._followed else self._position
            if position != self._position or self.place.path in inside_loader:
                inside_loader[self.place.path] = position

    def drop(self) -> None:
        self.table.context.followed.pop(id(self.value), None)
        self.table.context.inside_loader.pop(self.place.path, None)
        super().drop()

    def _follow(self) -> Followed:
        table = self.table
        context = table.context
        followed = context.followed.get(id(self.value))
        followed = followed or context.iterators.follow(self.value, self._origin.is_given, table.path_of)
        if followed.stand_in is not self.value:
            self._put_in_place(followed.stand_in)
        context.followed[id(self.value)] = followed
        self._followed = followed
        return followed

    def _put_in_place(self, stand_in: object) -> None:
        table = self.table
        for node in (*table.aliases.get(id(self.value), ()), self):
            assert node.parent
            try:
                node.parent.substitute(node.key, stand_in)
            except TypeError:
                raise CannotRestore("it is an iterator inside a tuple", "keep it in a variable or a list") from None
            table.unregister(node)
            node.value = stand_in
            table.register(node)


class AsyncHandleNode(Node):
    def open(self) -> None:
        self.store(ASYNC_HANDLE)
        self.table.register(self)
        self.table.activate(self)
        self.poll()

    def poll(self) -> None:
        if not self.table.at_step_start:
            return
        self.table.stop_polling(self)
        if not self.value.is_completed():
            why = "it is a collective that still runs when its step ends"
            self.table.context.problems.append(Problem(self.place, why, "wait for it in the step that starts it"))


class Alias(Node):
    """A value that has its node at another path, or that a protected item keeps."""

    def open(self, origin: Origin, target: str) -> None:
        self.target = target
        if origin.is_given:
            self.take_saved()
        else:
            self.store(REFERENCE + target.encode())

    def poll(self) -> None:
        if self.is_changed and self.table.path_of(self.value) != self.target:
            self.start_again(Origin.STEP)
