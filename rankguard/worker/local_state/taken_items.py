"""What a step has taken from an iterator. If the step is done again, it gets those items again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rankguard.errors import CannotRestore
from rankguard.state.format.local_state import LocalState
from rankguard.worker.local_state.kept_batches import KeptBatches, Version
from rankguard.worker.local_state.rng import RngSet

_MOST_ITEMS = 128  # between two commits
_MOST_BYTES = 256 << 20


class _Call(NamedTuple):
    item: KeptBatches
    before: LocalState  # the generators that it drew from
    after: LocalState


class TakenItems:
    def __init__(self, generators: RngSet, version: Version) -> None:
        self._generators = generators
        self._version = version
        self._calls: list[_Call] = []
        self._given = 0  # of those; the others wait to be given again
        self._positions: dict[int, bytes] = {}  # by the number of calls before them
        self._bytes = 0
        self._is_whole = True  # the calls lead from each position to where the iterator is
        self._has_too_many = False

    @property
    def is_waiting(self) -> bool:
        return self._given < len(self._calls)

    def take(self, advance: Callable[[], Any]) -> Any:
        if self.is_waiting:
            return self._take_again()
        if not self._is_whole:
            return advance()
        before = self._generators.states()
        try:
            item = advance()
        except BaseException:
            self.drop()
            raise
        after = {name: state for name, state in self._generators.states().items() if state != before[name]}
        kept = KeptBatches([item], self._version)
        self._calls.append(_Call(kept, {name: before[name] for name in after}, after))
        self._given += 1
        self._bytes += kept.nbytes
        self._has_too_many = self._given > _MOST_ITEMS or self._bytes > _MOST_BYTES
        if self._has_too_many:
            self.drop()
        return item

    def position(self, read: Callable[[], bytes]) -> bytes:
        """Where the iterator would be had it given only what the script has got. `read` says where it is."""
        if not self.is_waiting:
            self._positions[self._given] = read()
        elif self._given not in self._positions:
            raise CannotRestore("a step that was done again took fewer of its items", "take the same number")
        return self._positions[self._given]

    def can_go_back_to(self, position: bytes) -> bool:
        given = self._given_at(position)
        return given is not None and all(call.item.is_unchanged for call in self._calls[given:])

    def go_back_to(self, position: bytes) -> None:
        given = self._given_at(position)
        assert given is not None
        self._given = given
        for call in reversed(self._calls[given:]):
            self._generators.load(call.before)

    def note_commit(self) -> None:
        """No fault goes back past it."""
        given = self._given
        del self._calls[:given]
        self._positions = {count - given: at for count, at in self._positions.items() if count >= given}
        if not self._is_whole:
            self._positions.clear()
        self._given = 0
        self._bytes = 0
        self._is_whole = not self._has_too_many

    def drop(self) -> None:
        """The iterator has moved in a way that is not kept."""
        self._calls.clear()
        self._given = 0
        self._is_whole = False

    def _given_at(self, position: bytes) -> int | None:
        counts = (count for count, at in self._positions.items() if at == position)
        return next(counts, None) if self._is_whole else None

    def _take_again(self) -> Any:
        call = self._calls[self._given]
        self._given += 1
        if call.before.items() <= self._generators.states().items():  # else the step between was skipped
            self._generators.load(call.after)
        return call.item.take()[0]
