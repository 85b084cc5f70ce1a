"""What an iterator drew from generators that other code draws from too, so that a replay draws the same."""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rankguard.state.format.local_state import LocalState
from rankguard.worker.local_state.rng import Rng, RngSet, Twister

T = TypeVar("T")

MOST_BYTES = 4 << 20
_LARGE_BYTES = 1024
_LARGE_IN_A_ROW = 4  # calls that each need a large change: such a log would soon have MOST_BYTES
_WORDS = 624  # in the state of a Mersenne twister
_MOST_TWISTS = 4096  # searching them takes about 20 ms
_RUN = struct.Struct("<QQHI")
_COUNT = struct.Struct("<Q")
# How a change is stored: the first byte. Checkpoints have these.
_WHOLE = b"w"
_DIFFERENCE = b"d"
_ADVANCE = b"a"


@dataclass
class _Run:
    """Before each of so many calls in a row, other code had made the same change to one generator."""

    name: str
    first: int
    calls: int
    change: bytes

    @property
    def end(self) -> int:
        return self.first + self.calls

    def to_bytes(self) -> bytes:
        name = self.name.encode()
        return _RUN.pack(self.first, self.calls, len(name), len(self.change)) + name + self.change


class DrawLog:
    """Notes how other code has moved a generator between two calls that drew from it.

    A generator that only the calls draw from costs one state. Steps that each draw equally many numbers cost one run.
    """

    def __init__(self, generators: RngSet) -> None:
        self._generators = generators
        self.load(b"")

    def load(self, stored: bytes) -> None:
        """Goes back to before the first call. `replaying` must follow, unless `stored` is empty."""
        self.calls = 0
        self.is_lost = False  # it grew too fast or too large, and was given up
        self._stored: bytes | None = stored
        self._closed = bytearray()
        self._open: dict[str, _Run] = {}
        self._to_replay = sorted(_parse(stored), key=lambda run: run.first, reverse=True)
        self.is_replaying = False
        self.left: LocalState = {}  # each generator, as the last call that drew from it left it
        self._large_in_a_row = 0

    def to_bytes(self) -> bytes:
        if self._stored is None:
            self._stored = b"".join([self._closed, *(run.to_bytes() for run in self._open.values())])
        return self._stored

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if self.is_lost:
            return function(*arguments)
        before = self._generators.states()
        if self.is_replaying:
            self._set_for_replay(before)
        try:
            return function(*arguments)
        finally:
            drawn = {name: state for name, state in self._generators.states().items() if state != before[name]}
            if not self.is_replaying:
                self._note({name: before[name] for name in drawn if before[name] != self.left.get(name)})
            self.left |= drawn
            self.calls += 1

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Calls in the block draw what they drew at first."""
        self.is_replaying = True
        try:
            yield
        finally:
            self.is_replaying = False
            self._begin_runs(before=self.calls)
            self._to_replay = []
            for run in self._open.values():
                run.calls = min(run.calls, self.calls - run.first)
            self._stored = None

    def skip_to(self, calls: int, left: LocalState) -> None:
        """In a replay: the iterator has got there in another way. `left` is that attribute, as it was there."""
        self.calls = calls
        self.left = {name: state for name, state in left.items() if name in self._generators.members}

    def _set_for_replay(self, now: LocalState) -> None:
        self._begin_runs(before=self.calls + 1)
        wanted = dict(self.left)
        for name, run in self._open.items():
            if self.calls < run.end and name in now:
                wanted[name] = _apply(self._generators.members[name], self.left.get(name, b""), run.change)
        self._generators.load({name: state for name, state in wanted.items() if state != now[name]})
        now |= wanted

    def _begin_runs(self, before: int) -> None:
        while self._to_replay and self._to_replay[-1].first < before:
            self._begin(self._to_replay.pop())

    def _begin(self, run: _Run) -> None:
        if earlier := self._open.get(run.name):
            self._closed += earlier.to_bytes()
        self._open[run.name] = run

    def _note(self, moved: LocalState) -> None:
        added = 0
        for name, state in moved.items():
            change = _change(self._generators.members[name], self.left.get(name, b""), state)
            run = self._open.get(name)
            if run and run.end == self.calls and run.change == change:
                run.calls += 1
            else:
                self._begin(_Run(name, self.calls, 1, change))
                added += len(change)
            self._stored = None
        self._large_in_a_row = self._large_in_a_row + 1 if added > _LARGE_BYTES else 0
        if self._large_in_a_row >= _LARGE_IN_A_ROW or len(self._closed) > MOST_BYTES:
            self.load(b"")
            self.is_lost = True


class Logged:
    """An iterator whose every `next` is a call of a log."""

    def __init__(self, iterator: Iterator[Any], log: DrawLog) -> None:
        self._iterator = iterator
        self._log = log

    def __iter__(self) -> "Logged":
        return self

    def __next__(self) -> Any:
        return self._log.call(next, self._iterator)


def _parse(stored: bytes) -> Iterator[_Run]:
    offset = 0
    while offset < len(stored):
        first, calls, name_size, change_size = _RUN.unpack_from(stored, offset)
        name_at = offset + _RUN.size
        change_at = name_at + name_size
        offset = change_at + change_size
        yield _Run(stored[name_at:change_at].decode(), first, calls, stored[change_at:offset])


def _change(generator: Rng, old: bytes, new: bytes) -> bytes:
    if not old:
        return _WHOLE + new
    if generator.twister and (change := _advance(generator.twister, old, new)):
        return change
    packer = zlib.compressobj(1, zdict=old)
    return _DIFFERENCE + packer.compress(new) + packer.flush()


def _apply(generator: Rng, old: bytes, change: bytes) -> bytes:
    kind = change[:1]
    data = change[1:]
    if kind == _WHOLE:
        return data
    if kind == _DIFFERENCE:
        return zlib.decompressobj(zdict=old).decompress(data)
    assert generator.twister
    words, index, rest = generator.twister.split(old)
    bits = _twister_at(words, index)
    bits.random_raw(_COUNT.unpack_from(data)[0], output=False)
    state = bits.state["state"]
    return generator.twister.join(state["key"], state["pos"], data[_COUNT.size :] or rest)


def _advance(twister: Twister, old: bytes, new: bytes) -> bytes | None:
    """The change as a count of words, if drawing them leads from `old` to `new`."""
    words, index, rest = twister.split(old)
    new_words, new_index, new_rest = twister.split(new)
    twists = 0 if np.array_equal(words, new_words) else _twists_between(words, new_words)
    if twists is None or (count := twists * _WORDS + new_index - index) < 0:
        return None
    if (count and not new_index) or twister.join(new_words, new_index, new_rest) != new:  # as only seeding leaves it
        return None
    return _ADVANCE + _COUNT.pack(count) + (b"" if new_rest == rest else new_rest)


def _twists_between(words: Any, later: Any) -> int | None:
    first_word = _twister_at(later, 0).random_raw()
    bits = _twister_at(words, _WORDS)
    done = 0
    while done < _MOST_TWISTS:
        count = min(done + 2, 64)
        start = bits.state["state"]["key"] if done else words
        for found in np.flatnonzero(bits.random_raw(count * _WORDS)[::_WORDS] == first_word):
            candidate = _twister_at(start, _WORDS)
            candidate.random_raw(int(found) * _WORDS + 1, output=False)
            if np.array_equal(candidate.state["state"]["key"], later):
                return done + int(found) + 1
        done += count
    return None


class _NoSeed(np.random.bit_generator.ISeedSequence):
    """Seeding takes longer than all else here, and its result would be overwritten."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.zeros(n_words, dtype)


def _twister_at(words: Any, index: int) -> np.random.MT19937:
    bits = np.random.MT19937(_NoSeed())  # type: ignore[arg-type]
    bits.state = {"bit_generator": "MT19937", "state": {"key": words.tolist(), "pos": index}}
    return bits
