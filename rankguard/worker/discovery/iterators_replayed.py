"""A stand-in for an iterator whose position cannot be read: it counts the items, and a recovery takes them again."""

import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from rankguard.errors import CannotRestore
from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec
from rankguard.worker.local_state.draws import DrawLog
from rankguard.worker.local_state.entries import join_entries, split_entries
from rankguard.worker.local_state.item_digest import item_digest
from rankguard.worker.local_state.loader_position import (
    ADVANCED,
    DRAWS_TOO_MUCH,
    OWN_GENERATOR_CURE,
    LoaderIterator,
    inner_iterators,
)
from rankguard.worker.local_state.reach import held_by
from rankguard.worker.local_state.rng import RngSet

MAKE_IN_SET_UP = "make it once before the loop, as a generator function that loops for ever"
_LONG_REPLAY_SECONDS = 10.0
_ENDED = object()
_PLACED = join_entries({"calls": b"0", "placed": b""})


def is_replay(saved: bytes) -> bool:
    return "calls" in split_entries(saved)


class Replayed:
    """It is its own `Followed`. The names of its entries are stored in checkpoints."""

    def __init__(
        self, iterator: Iterator[Any], generators: RngSet, arrays: ArrayCodec, advise: Callable[[str], None]
    ) -> None:
        self._iterator: Any = iterator
        self._arrays = arrays
        self._advise = advise
        self._draws = DrawLog(generators)
        self._calls = 0
        self._first = b""  # digests of items
        self._last = b""
        inner = inner_iterators(iterator)
        self._inner_starts = join_entries({str(index): each.position() for index, each in enumerate(inner)})
        self._origin = item_digest([[each.resumable.position for each in inner], _counters_in(iterator)], arrays)
        self._taken_ahead: list[Any] = []
        self._is_placed_by_set_up = False
        self._was_sent_to = False
        self._seconds = 0.0
        self._position: bytes | None = b""

    @property
    def stand_in(self) -> object:
        return self

    def position(self) -> bytes:
        if self._is_placed_by_set_up:
            return _PLACED
        if self._was_sent_to:
            raise CannotRestore("values are sent into this generator", "keep its state in an object's attributes")
        if self._draws.is_lost:
            raise CannotRestore(DRAWS_TOO_MUCH, OWN_GENERATOR_CURE)
        if self._position is None:
            self._position = join_entries(self._entries())
        return self._position

    def go_to(self, saved: bytes) -> None:
        if saved == self._position:
            return
        if self._calls:
            raise CannotRestore("it has outlived the fault, and cannot go back", "make it inside the function")
        entries = split_entries(saved)
        self._is_placed_by_set_up = "placed" in entries or not self._replay(entries)
        self._position = _PLACED if self._is_placed_by_set_up else saved
        if self._is_placed_by_set_up:
            self._advise(
                f"{self._name()} starts elsewhere than before the fault, so the set-up is taken to have put it at its "
                "position. If it has not, the recovery is not exact"
            )

    def __iter__(self) -> "Replayed":
        return self

    def __next__(self) -> Any:
        if self._is_placed_by_set_up:
            item = self._taken_ahead.pop() if self._taken_ahead else next(self._iterator, _ENDED)
        else:
            item = self._take()
        if item is _ENDED:
            raise StopIteration
        return item

    def send(self, value: object) -> Any:
        if value is None:
            return next(self)
        self._was_sent_to = True
        return self._iterator.send(value)

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __getattr__(self, name: str) -> Any:
        if name == "_iterator":
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def __repr__(self) -> str:
        return repr(self._iterator)

    def _entries(self) -> LocalState:
        return {
            "calls": b"%d" % self._calls,
            "first": self._first,
            "last": self._last,
            "draws": self._draws.to_bytes(),
            "inner": self._inner_starts,
            "origin": self._origin,
        }

    def _take(self) -> Any:
        advanced: list[LoaderIterator] = []
        token = ADVANCED.set(advanced)
        began = time.monotonic()
        self._calls += 1
        self._position = None
        try:
            item = self._draws.call(next, self._iterator, _ENDED)
        finally:
            ADVANCED.reset(token)
        self._last = item_digest(item, self._arrays)
        self._first = self._first or self._last
        self._seconds += time.monotonic() - began
        if self._seconds > _LONG_REPLAY_SECONDS:
            self._advise(
                f"a recovery takes all items of {self._name()} again to find its position, and that now takes over "
                f"{_LONG_REPLAY_SECONDS:g} s; job.batches() and a DataLoader's own iterator need no such replay"
            )
        return item

    def _replay(self, entries: LocalState) -> bool:
        """False if the set-up has already made it start elsewhere, as one does that skips `job.step` items."""
        if self._origin != entries["origin"]:
            return False
        self._inner_starts = entries["inner"]
        for inner, start in zip(inner_iterators(self._iterator), split_entries(entries["inner"]).values(), strict=True):
            inner.go_to(start)
        self._draws.load(entries["draws"])
        with self._draws.replaying():
            item = self._take()
            if self._first != entries["first"] and not self._draws.left:
                self._taken_ahead.append(item)
                return False
            while self._calls < int(entries["calls"]):
                self._take()
        if self._last != entries["last"]:
            raise CannotRestore("its items are others when it is run again", "make them depend only on the set-up")
        return True

    def _name(self) -> str:
        return f"the iterator {getattr(self._iterator, '__name__', type(self._iterator).__name__)}()"


def _counters_in(iterator: object) -> list[int]:
    """The whole numbers among the arguments and locals of the generators in it."""
    frames = [each.gi_frame for each in held_by(iterator) if inspect.isgenerator(each) and each.gi_frame]
    values = [frame.f_locals.get(name) for frame in frames for name in frame.f_code.co_varnames]
    return [value for value in values if type(value) is int]
