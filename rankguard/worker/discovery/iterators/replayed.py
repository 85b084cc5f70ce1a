"""A stand-in for an iterator whose position cannot be read: it counts the items, and a recovery takes them again."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from rankguard.errors import CannotRestore, UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec
from rankguard.worker.discovery.iterators.forwarding import Forwarding
from rankguard.worker.discovery.iterators.remade import Original, progress_of
from rankguard.worker.local_state.draws import DrawLog
from rankguard.worker.local_state.entries import join_entries, split_entries
from rankguard.worker.local_state.item_digest import item_digest
from rankguard.worker.local_state.loader_iterator import running_outer
from rankguard.worker.local_state.loader_position import DRAWS_TOO_MUCH, OWN_GENERATOR_CURE
from rankguard.worker.local_state.reach import StandIn
from rankguard.worker.local_state.taken_items import TakenItems

_LONG_REPLAY_SECONDS = 10.0
_ENDED = object()
_PLACED = join_entries({"calls": b"0", "placed": b""})


class Replayed(StandIn):
    """It is its own `Followed`. The names of its entries are stored in checkpoints."""

    def __init__(
        self,
        iterator: Iterator[Any],
        original: Original,
        arrays: ArrayCodec,
        advise: Callable[[str], None],
        collectives: Callable[[], object],
        recipe: bytes = b"",
    ) -> None:
        """`recipe` is for an iterator that a step has made, and that `original` can make again."""
        self.iterator = iterator
        self.generators = original.generators
        self.taken_items: TakenItems | None = None
        self._original = original
        self._arrays = arrays
        self._advise = advise
        self._recipe = recipe
        self._collectives = collectives
        self.communicates = False  # then no rank can take its items again alone
        self._draws = DrawLog(original.generators)
        self._inner = Forwarding(iterator)
        self._inner.note_start()
        self._progress_at_start = progress_of(iterator, arrays)
        self._calls = 0
        self._first = b""  # digests of items
        self._last = b""
        self._ahead: list[Any] = []  # an item that a replay has taken, and that the script has yet to get
        self.is_placed_by_set_up = False
        self._was_sent_to = False
        self._seconds = 0.0
        self._position: bytes | None = None if recipe else b""

    @property
    def stand_in(self) -> object:
        return self

    def position(self) -> bytes:
        if self.is_placed_by_set_up:
            return _PLACED
        if self._was_sent_to:
            raise CannotRestore("values are sent into this generator", "keep its state in an object's attributes")
        if self._position is None:
            self._position = join_entries(self._entries())
        return self._position

    def go_to(self, saved: bytes) -> None:
        if saved == self._position and not (self.taken_items and self.taken_items.is_waiting):
            return
        entries = split_entries(saved)
        if self._calls:
            raise CannotRestore("it has outlived the fault, and cannot go back", "make it inside the function")
        self.communicates = "communicates" in entries
        if "placed" in entries or not self._replay(entries):
            self.is_placed_by_set_up = True
        self._position = saved

    def __iter__(self) -> "Replayed":
        return self

    def __next__(self) -> Any:
        taken = self.taken_items
        # The replay of the iterator around it repeats this call.
        if isinstance(running_outer(), Forwarding) and not (taken and taken.is_waiting):
            return next(self.iterator)
        return taken.take(self._advance) if taken else self._advance()

    def _advance(self) -> Any:
        self._position = None
        item = self._ahead.pop() if self._ahead else self._take()
        if item is _ENDED:
            self._original.note_end()
            raise StopIteration
        return item

    def send(self, value: object) -> Any:
        if value is None:
            return next(self)
        self._was_sent_to = True
        if self.taken_items:
            self.taken_items.drop()
        return self.iterator.send(value)

    def __len__(self) -> int:
        return len(self.iterator)

    def __bool__(self) -> bool:
        return bool(self.iterator)

    def __getattr__(self, name: str) -> Any:
        if name == "iterator":
            raise AttributeError(name)
        return getattr(self.iterator, name)

    def __repr__(self) -> str:
        return repr(self.iterator)

    def _entries(self) -> LocalState:
        entries = {"calls": b"%d" % self._calls, "progress": self._progress_at_start, "recipe": self._recipe}
        entries |= {"communicates": b""} if self.communicates else {}
        # These are kept also while it only forwards, since it may cease to.
        entries |= {"first": self._first, "draws": self._draws.to_bytes(), "inner": self._inner.stored}
        if self._calls and self._inner.only_forwards:
            try:
                return entries | self._inner.entries()
            except UsageError:  # the loader's state has no stored form
                self._inner.only_forwards = False
        if self._draws.is_lost:
            raise CannotRestore(DRAWS_TOO_MUCH, OWN_GENERATOR_CURE)
        return entries | {"last": self._last}

    def _take(self) -> Any:
        began = time.monotonic()
        self._calls += 1
        collectives = self._collectives()
        try:
            item = self._inner.call(self._draws.call, next, self.iterator, _ENDED)
        except BaseException:  # a fault may come before it has opened its loader
            self._inner.only_forwards &= self._inner.has_loader
            raise
        finally:
            self.communicates |= self._collectives() != collectives
        self._inner.note_item(item)
        self._last = item_digest(item, self._arrays)
        self._first = self._first or self._last
        self._seconds += time.monotonic() - began
        if self._seconds > _LONG_REPLAY_SECONDS and not (self._inner.only_forwards or self.is_placed_by_set_up):
            self._advise(
                f"a recovery takes all items of {self._name()} again to find its position, and that now takes over "
                f"{_LONG_REPLAY_SECONDS:g} s. A generator that yields a DataLoader's batches unchanged needs no replay"
            )
        return item

    def _replay(self, entries: LocalState) -> bool:
        """False if the set-up has already made it start elsewhere, as one does that skips `job.step` items."""
        if self._progress_at_start != entries["progress"]:
            return False
        calls = int(entries["calls"])
        self._inner.stored = entries["inner"]
        self._inner.rewind()
        self._draws.load(entries["draws"])
        with self._draws.replaying():
            if "epoch" in entries:
                self._inner.run_forward(calls, entries)
                self._draws.skip_to(calls, {})
                self._calls = calls
                self._first = entries["first"]
                return True
            while self._calls < calls:
                item = self._take()
                if self._first != entries["first"] and not (self._draws.left or self._recipe):
                    self._ahead.append(item)
                    return False
        if self._last != entries["last"]:
            raise CannotRestore("its items are others when it is run again", "make them depend only on the set-up")
        return True

    def _name(self) -> str:
        return f"the iterator {getattr(self.iterator, '__name__', type(self.iterator).__name__)}()"
