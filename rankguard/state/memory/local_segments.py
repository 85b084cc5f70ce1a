"""Keeps large and unchanging entries of rank-local state in segments, which are written once for all buffers.

A segment is never changed. When one of its entries changes, it is given up, and its place in the file is used again
once no buffer's table has it.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from rankguard.state.format.local_state import LocalState
from rankguard.state.memory.files import file_limit, write_at
from rankguard.state.memory.local_records import (
    SegmentPlace,
    checksum_of,
    make_segment,
    make_table,
    places_in,
    segment_entries,
)

_ENTRY_BYTES = 64  # what an entry costs beside its data
_SMALL_BYTES = 32 << 10  # so little is cheaper to write again than to keep track of
_LARGE_BYTES = 128 << 10  # more is not written to a buffer itself
_SEGMENT_BYTES = 256 << 10  # bounds what is written again when one small entry of it changes
_WRITES_BETWEEN_REVIEWS = 64


class _Segment(NamedTuple):
    place: SegmentPlace
    entries: LocalState


class SegmentWriter:
    def __init__(self, fd: int, inherited_table: bytes) -> None:
        """Segments that are in the file already are used again if they still fit the state."""
        self.table = b""  # of the segments that hold the entries which `split` has left out
        self._fd = fd
        self._inherited = list(places_in(inherited_table))
        self._read: dict[SegmentPlace, LocalState] = {}  # of those
        self._segments: list[_Segment] = []
        self._large: LocalState = {}  # entries that have a segment to themselves
        self._changing_names: list[str] = []
        self._last: LocalState = {}
        self._at_review: LocalState = {}
        self._writes_to_review = 0

    def entries_in(self, table: bytes) -> LocalState:
        """Those of whole segments. A segment of the newest table is read at most once, and gives the same objects."""
        known = self._read | dict(self._segments)
        inherited = set(self._inherited)
        found: LocalState = {}
        for place in places_in(table):
            entries = known.get(place) or segment_entries(self._fd, place)
            assert entries
            if place in inherited:
                self._read[place] = entries
            found |= entries
        return found

    def split(self, local_state: LocalState, tables_in_use: Iterable[bytes]) -> LocalState:
        """Returns the entries that no segment holds."""
        if not self._segments and _cost(local_state) <= _SMALL_BYTES:
            self._inherited = []
            self._read = {}
            return local_state
        self._writes_to_review -= 1
        changing = {name: local_state.get(name, b"") for name in self._changing_names}
        self._last.update(changing)
        if self._writes_to_review > 0 and _cost(changing) <= _LARGE_BYTES and self._is_as_last(local_state):
            return changing
        return self._review(local_state, tables_in_use)

    def _is_as_last(self, local_state: LocalState) -> bool:
        """Equal dicts of the very same objects are compared without a look at their bytes."""
        return all(local_state.get(name) is data for name, data in self._large.items()) and self._last == local_state

    def _review(self, local_state: LocalState, tables_in_use: Iterable[bytes]) -> LocalState:
        changing = dict(local_state)
        self._segments = [
            _Segment(place, {name: changing.pop(name) for name in entries})  # equal ones may be other objects
            for place, entries in chain(self._segments, self._read_inherited())
            if entries.items() <= local_state.items()
        ]
        if groups := self._to_move(changing):
            taken = {place for table in set(tables_in_use) for place in places_in(table)}
            taken.update(segment.place for segment in self._segments)
            self._write(groups, _FreeSpace(taken), changing)
        self.table = make_table([segment.place for segment in self._segments])
        self._changing_names = list(changing)
        self._last = dict(local_state)
        self._large = {name: data for name, data in local_state.items() if len(data) > _SEGMENT_BYTES}
        self._at_review = {name: data for name, data in local_state.items() if name not in self._large}
        self._writes_to_review = _WRITES_BETWEEN_REVIEWS
        return changing

    def _read_inherited(self) -> Iterator[_Segment]:
        while self._inherited:
            place = self._inherited.pop()
            if entries := self._read.pop(place, None) or segment_entries(self._fd, place):
                yield _Segment(place, entries)

    def _to_move(self, entries: LocalState) -> list[LocalState]:
        """Those that have just changed may soon change again, so they share no segment with the others."""
        stable = {name: data for name, data in entries.items() if self._at_review.get(name) == data}
        if _cost(stable) <= _SMALL_BYTES:
            stable = {}
        rest = {name: data for name, data in entries.items() if name not in stable}
        largest = {}
        if (cost := _cost(rest)) > _LARGE_BYTES:
            for name in sorted(rest, key=lambda name: len(rest[name]), reverse=True):
                if cost > _SMALL_BYTES:
                    largest[name] = rest[name]
                    cost -= len(rest[name]) + _ENTRY_BYTES
        return [*_groups(stable), *_groups(largest)]

    def _write(self, groups: list[LocalState], space: "_FreeSpace", changing: LocalState) -> None:
        """Takes what it has written out of `changing`."""
        for entries in groups:
            pieces = make_segment(entries)
            size = sum(map(len, pieces))
            if (offset := space.take(size)) is None:
                continue  # a buffer's own file may still have room
            place = SegmentPlace(offset, size, checksum_of(pieces[0]))
            for piece in pieces:
                write_at(self._fd, piece, offset)
                offset += len(piece)
            self._segments.append(_Segment(place, entries))
            for name in entries:
                del changing[name]


class _FreeSpace:
    def __init__(self, taken: set[SegmentPlace]) -> None:
        self._gaps: list[range] = []
        end = 0
        for place in sorted(taken):
            if place.offset > end:
                self._gaps.append(range(end, place.offset))
            end = place.offset + place.size
        self._gaps.append(range(end, file_limit()))

    def take(self, size: int) -> int | None:
        """The first offset at which that many bytes fit."""
        for index, gap in enumerate(self._gaps):
            if len(gap) >= size:
                self._gaps[index] = gap[size:]
                return gap.start
        return None


def _cost(entries: LocalState) -> int:
    return sum(map(len, entries.values())) + _ENTRY_BYTES * len(entries)


def _groups(entries: LocalState) -> Iterator[LocalState]:
    group: LocalState = {}
    cost = 0
    for name, data in entries.items():
        if group and cost + len(data) > _SEGMENT_BYTES:
            yield group
            group = {}
            cost = 0
        group[name] = data
        cost += len(data) + _ENTRY_BYTES
    if group:
        yield group
