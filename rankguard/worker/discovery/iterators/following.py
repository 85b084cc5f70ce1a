"""Follows the iterators that the script advances by itself, and brings them back to their positions."""

import inspect
import io
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any, Protocol

from rankguard.errors import CannotRestore
from rankguard.worker.discovery.iterators.composed import Composed, Composer
from rankguard.worker.discovery.iterators.remade import MAKE_IN_SET_UP, ObjectAt, Original, PathOf
from rankguard.worker.discovery.iterators.replayed import Replayed
from rankguard.worker.frameworks.interface import Framework, Objects
from rankguard.worker.interpreter.references import replace_in
from rankguard.worker.interpreter.script_code import ScriptCode
from rankguard.worker.local_state.entries import join_entries, split_entries
from rankguard.worker.local_state.loader_iterator import LoaderIterator
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.reach import held_by, is_rankguards
from rankguard.worker.local_state.rng import RngSet, held_generators
from rankguard.worker.local_state.stateful import as_stateful, is_stateful
from rankguard.worker.local_state.taken_items import TakenItems


class Followed(Protocol):
    @property
    def stand_in(self) -> object:
        """What is to stand in the variable in the value's place. It may be the value itself."""

    def position(self) -> bytes:
        """Empty while it is as the set-up left it, and the same object while unchanged. Raises CannotRestore."""


class Iterators:
    """One for each attempt, made before the script's function is called."""

    def __init__(
        self, framework: Framework, generators: RngSet, arrays: Objects, advise: Callable[[str], None]
    ) -> None:
        """`generators` are the global ones."""
        self.loader: ResumableLoader | None = None  # of the running loop
        self.keeps_items = False  # so that a rank can stay in its loop
        self._framework = framework
        self._generators = generators
        self._arrays = arrays
        self._advise = advise
        self._script = ScriptCode(advise)
        self._loaders = framework.iterators(generators)
        self._composer = Composer(self._loaders, arrays, advise)
        self._stand_ins: weakref.WeakValueDictionary[int, Replayed] = weakref.WeakValueDictionary()
        self._originals: dict[CodeType, Original] = {}
        self._restored: dict[int, tuple[object, bool]] = {}  # until it is followed; with whether the set-up made it
        self._keeping: weakref.WeakSet[Replayed | LoaderIterator] = weakref.WeakSet()
        self._shown: dict[int, tuple[bytes, TakenItems]] = {}  # by the id of a loader

    @property
    def needs_peers(self) -> bool:
        """Whether a replacement would run collectives to bring an iterator to its position."""
        return any(stand_in.communicates for stand_in in self._stand_ins.values())

    def tracks(self, value: object) -> bool:
        """Not an iterator of the script's own class or with a `state_dict`: its attributes or that are its state."""
        if isinstance(value, LoaderIterator | Replayed) or self.is_loader(value):
            return True
        if not issubclass(type(value), Iterator) or isinstance(value, io.IOBase) or is_stateful(value):
            return False
        if self._script.owns_class(type(value)) and not as_stateful(value):
            return False
        return not any(map(_is_loop_of_job, held_by(value)))

    def follow(self, value: Any, is_given: bool, path_of: PathOf) -> Followed:
        """`is_given` says that the set-up made the value, so that a later attempt has its like."""
        followed = self._follow(value, is_given, path_of)
        iterator = followed.stand_in
        if self.is_loader(iterator):
            return _Shown(iterator, partial(self._position_of_loader, followed))
        if isinstance(followed, _Refused) or not (taken := self._keep_items_of(iterator)):
            return followed
        return _Shown(iterator, partial(taken.position, followed.position))

    def is_loader(self, value: object) -> bool:
        """One whose next epoch depends on the last."""
        return self._loaders is not None and self._loaders.keeps_state(value)

    def taken_from(self, value: Any) -> TakenItems | None:
        return value.taken_items if isinstance(value, Replayed | LoaderIterator) else None

    def show_while_waiting(self, loader: object, position: bytes, taken: TakenItems) -> None:
        """These items have come from the loader, which is past that position."""
        self._shown[id(loader)] = (position, taken)

    def note_commit(self) -> None:
        for iterator in self._keeping:
            assert iterator.taken_items
            iterator.taken_items.note_commit()

    def leave_loop(self) -> None:
        self.loader = None
        for iterator in self._keeping:
            if iterator.taken_items and not iterator.taken_items.is_waiting:
                iterator.taken_items.drop()

    def position_of(self, value: Any) -> bytes:
        """Of an iterator that the set-up has made, also if it has not moved. Empty if only a replay finds that."""
        if self._loaders and self.is_loader(value) and (position := self._loaders.position_before_workers(value)):
            return join_entries({"kind": b"loader", "position": position, "given": b""})
        part = self._composer.take_apart(value, True, lambda _: None)
        return Composed(value, part, is_given=True, has_moved=True).position() if part else b""

    def restore(self, current: Any, saved: bytes, object_at: ObjectAt) -> object:
        """What is to stand in the variable. It may draw from generators and change attributes. Raises CannotRestore."""
        value = self._restored_from(current, saved, object_at) if saved else current
        if value is not current and issubclass(type(current), Iterator):
            self._replace_in_loader(current, value)
        return value

    def unhook(self) -> None:
        """The function has returned. The iterators that are open go on working."""
        if self._loaders:
            self._loaders.unhook()

    def close(self) -> None:
        """The function has failed. Unhooks, and stops the workers of the script's loaders."""
        self._restored.clear()
        if self._loaders:
            self._loaders.close()

    def _follow(self, value: Any, is_given: bool, path_of: PathOf) -> Followed:
        if isinstance(value, Replayed):
            return value
        _, was_given = self._restored.pop(id(value), (value, None))
        is_given = is_given if was_given is None else was_given
        try:
            if part := self._composer.take_apart(value, is_given, path_of):
                return Composed(value, part, is_given, has_moved=was_given is not None or not is_given)
            stand_in = self._stand_in_for(value, is_given, path_of)
            self._replace_in_loader(value, stand_in)
            return stand_in
        except CannotRestore as error:
            return _Refused(value, error.why, error.cure)

    def _keep_items_of(self, iterator: object) -> TakenItems | None:
        """A loader that keeps state goes back by itself, and keeps its workers."""
        if isinstance(iterator, Replayed):
            generators = iterator.generators
        elif isinstance(iterator, LoaderIterator) and not iterator.keeps_state:
            generators = iterator.resumable.generators
        else:
            return None
        if self.keeps_items and not iterator.taken_items:
            iterator.taken_items = TakenItems(generators, self._arrays.version)
            self._keeping.add(iterator)
        return iterator.taken_items

    def _position_of_loader(self, followed: Followed) -> bytes:
        position, taken = self._shown.get(id(followed.stand_in), (b"", None))
        if taken and taken.is_waiting:
            return position
        self._shown.pop(id(followed.stand_in), None)
        return followed.position()

    def _restored_from(self, current: Any, saved: bytes, object_at: ObjectAt) -> object:
        entries = split_entries(saved)
        if "calls" not in entries:
            value, was_given = self._composer.put_together(current, entries, object_at)
            self._restored[id(value)] = (value, was_given)
            return value
        if not issubclass(type(current), Iterator):
            raise CannotRestore("the set-up no longer makes an iterator there", MAKE_IN_SET_UP)
        if isinstance(current, Replayed):
            stand_in = current
        elif recipe := entries.get("recipe"):
            original = self._original(current)
            remade = original.remake(recipe, object_at)
            stand_in = self._new_stand_in(remade, original, recipe)
        else:
            stand_in = self._stand_in_for(current, True, lambda _: None)
        stand_in.go_to(saved)
        return stand_in

    def _replace_in_loader(self, old: object, new: object) -> None:
        """As in `job.batches(zip(labelled, unlabelled))`, which was made before the variable got its stand-in."""
        if self.loader and self.loader.loader is old:
            self.loader.loader = new
        elif self.loader and self.loader.replays:
            for holder in list(held_by(self.loader.loader)):
                replace_in(holder, old, new)

    def _stand_in_for(self, iterator: Iterator[Any], is_given: bool, path_of: PathOf) -> Replayed:
        if (stand_in := self._stand_ins.get(id(iterator))) is not None:
            return stand_in
        if is_given:
            return self._new_stand_in(iterator, self._original(iterator))
        original = self._originals.get(iterator.gi_code) if inspect.isgenerator(iterator) else None
        if original is None:
            raise CannotRestore(f"a step makes this {type(iterator).__name__}, and a recovery cannot", MAKE_IN_SET_UP)
        recipe = original.recipe_of(iterator, path_of)
        return self._new_stand_in(iterator, original, recipe)

    def _original(self, iterator: Iterator[Any]) -> Original:
        own = held_generators(iterator, self._framework.generator)
        generators = RngSet(self._generators.members | own)
        original = Original(iterator, generators, self._arrays)
        if inspect.isgenerator(iterator):
            self._originals[iterator.gi_code] = original
        return original

    def _new_stand_in(self, iterator: Iterator[Any], original: Original, recipe: bytes = b"") -> Replayed:
        """Two variables that have one iterator get one stand-in."""
        stand_in = Replayed(iterator, original, self._arrays, self._advise, self._framework.group.collectives, recipe)
        self._stand_ins[id(stand_in.iterator)] = stand_in
        return stand_in


class _Shown:
    """Its position is as the script has seen it, which may be before items that wait to be given again."""

    def __init__(self, value: object, read: Callable[[], bytes]) -> None:
        self.stand_in = value
        self._read = read

    def position(self) -> bytes:
        return self._read()


class _Refused:
    def __init__(self, value: object, why: str, cure: str) -> None:
        self.stand_in = value
        self._why = why
        self._cure = cure

    def position(self) -> bytes:
        raise CannotRestore(self._why, self._cure)


def _is_loop_of_job(value: object) -> bool:
    """Or a generator of the script's that drives one."""
    return inspect.isgenerator(value) and (is_rankguards(value) or value.gi_running)


def is_placed_by_set_up(iterator: object) -> bool:
    return isinstance(iterator, Replayed) and iterator.is_placed_by_set_up
