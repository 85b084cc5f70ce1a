"""Rank-local state in memory that the agent owns, in buffers that a kill in mid-write cannot spoil.

A write never touches the newest buffer of the last three commit indices, nor their segments, and a torn buffer fails
its checksum. Each buffer is a file, and another file has the segments of all. The last file holds the states that the
random generators had at the start of the set-up (index 0) and at the end of each loop (its number plus 1). There a
later record of an index replaces an earlier one.
"""

import enum
import os
from collections.abc import Sequence

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.state.memory.files import LOCAL_BUFFERS, FileLimitError, read_at, read_bytes, write_at
from rankguard.state.memory.local_records import (
    CHECKSUM_BYTES,
    HEADER,
    Label,
    checksum_of,
    entries_of,
    is_whole,
    label_of,
    make_record,
    places_in,
    record_at,
    segment_at,
    segment_index,
    table_of,
)
from rankguard.state.memory.local_replica import FILES, join_export, split_export
from rankguard.state.memory.local_segments import SegmentWriter

_ALL_BUFFERS = frozenset(range(LOCAL_BUFFERS))
_SETUP_RNG = "milestone/"  # checkpoints store those states under this name


class StepPoint(enum.IntEnum):
    """Where in a step the state was written."""

    BEFORE_UPDATE = 0  # at the vote on the update that leads to the commit index
    AFTER_UPDATE = 1
    STEP_START = 2  # of the next step, so after the code that follows the update


class LocalBuffers:
    def __init__(self, fds: Sequence[int] = ()) -> None:
        """With no files, `open` must come before all else."""
        if fds:
            self.open(fds)

    def open(self, fds: Sequence[int]) -> None:
        *self._buffer_fds, self._segments_fd, self._setup_rng_fd = fds
        self._setup_rng_offsets: dict[int, int] = {}  # by index
        self._setup_rng_end = 0
        self._newest: dict[int, int] = {}  # the buffer of each commit index, oldest first
        self._tables: dict[int, bytes] = {}  # of those buffers
        self._serial = 0
        self._last_record = b""  # the checksum of the newest record that this object has written or found
        self._segment_writer = SegmentWriter(self._segments_fd, b"")
        self.scan()

    def scan(self) -> dict[int, StepPoint]:
        """The commit indices that are whole in memory, each with its latest step point."""
        records = [
            (label_of(record), index, record) for index, record in enumerate(map(record_at, self._buffer_fds)) if record
        ]
        records.sort(key=lambda found: found[0], reverse=True)
        # A write that was cut short has spoilt at most the segments that only the oldest commit index has.
        is_as_known = bool(records) and checksum_of(records[0][2]) == self._last_record
        safe_tables = list(self._tables.values())[1 - LOCAL_BUFFERS :] if is_as_known else []
        checked = {place: True for table in safe_tables for place in places_in(table)}
        whole: dict[int, tuple[Label, int, memoryview]] = {}
        for label, buffer_index, record in records:
            if label.commit_index not in whole:
                places = list(places_in(table_of(record)))
                checked |= {place: is_whole(self._segments_fd, place) for place in places if place not in checked}
                if all(checked[place] for place in places):
                    whole[label.commit_index] = (label, buffer_index, record)
        self._newest = {}
        self._tables = {}
        self._last_record = b""
        for label, buffer_index, record in reversed(whole.values()):
            self._note(buffer_index, label, table_of(record), checksum_of(record))
        if not is_as_known:
            self._segment_writer = SegmentWriter(self._segments_fd, next(reversed(self._tables.values()), b""))
        return {label.commit_index: StepPoint(label.point) for label, _, _ in reversed(whole.values())}

    def write(self, commit_index: int, point: StepPoint, local_state: LocalState) -> None:
        """It copies little more than what has changed. An entry that is the same object as before is not even read."""
        if free := _ALL_BUFFERS.difference(self._tables):
            buffer_index = min(free)
        else:
            buffer_index = self._newest.pop(next(iter(self._newest)))
            del self._tables[buffer_index]
        label = (self._serial + 1, commit_index, point)  # a Label takes longer to make
        changing = self._segment_writer.split(local_state, self._tables.values())
        table = self._segment_writer.table
        record = make_record(label, changing, table)
        _write(self._buffer_fds[buffer_index], record, 0)
        self._note(buffer_index, label, table, checksum_of(record))

    def read(self, commit_index: int) -> tuple[StepPoint, LocalState]:
        record = self._record(commit_index)
        return StepPoint(label_of(record).point), entries_of(record) | self._segment_writer.entries_in(table_of(record))

    def read_entry(self, commit_index: int, name: str) -> bytes | None:
        """It reads no other entry of a segment."""
        record = self._record(commit_index)
        for place in places_in(table_of(record)):
            _, spans = segment_index(self._segments_fd, place)
            if name in spans:
                return read_bytes(self._segments_fd, spans[name])
        return entries_of(record).get(name)

    def forget_commits(self) -> None:
        for fd in self._buffer_fds:
            os.pwrite(fd, bytes(HEADER.size), 0)
        self.scan()

    def write_setup_rng(self, index: int, local_state: LocalState) -> None:
        """Keeps the generators' states for the rest of the job."""
        if self.read_setup_rng(index) != local_state:
            _write(self._setup_rng_fd, make_record(Label(commit_index=index), local_state), self._setup_rng_end)

    def read_setup_rng(self, index: int) -> LocalState | None:
        self._scan_setup_rng()
        if index not in self._setup_rng_offsets:
            return None
        record = record_at(self._setup_rng_fd, self._setup_rng_offsets[index])
        return entries_of(record) if record else None

    def setup_rng_states(self, loop: int) -> LocalState:
        """Those of the set-up and of the loops up to this one, as entries to save beside the rank's others."""
        found = ((index, self.read_setup_rng(index) or {}) for index in range(loop + 2))
        return {
            f"{_SETUP_RNG}{index}/{name}": data for index, local_state in found for name, data in local_state.items()
        }

    def reset_to(self, commit_index: int, saved: LocalState) -> None:
        """Forgets every commit index for this one, from a saved state."""
        setup_rng_states: dict[int, LocalState] = {}
        for key, data in saved.items():
            if key.startswith(_SETUP_RNG):
                _, index, name = key.split("/", 2)
                setup_rng_states.setdefault(int(index), {})[name] = data
        for number, local_state in setup_rng_states.items():
            self.write_setup_rng(number, local_state)
        self.forget_commits()
        others = {key: data for key, data in saved.items() if not key.startswith(_SETUP_RNG)}
        self.write(commit_index, StepPoint.STEP_START, others)

    def fingerprint(self) -> bytes:
        """Changes with each write of a buffer."""
        return b"".join(os.pread(fd, HEADER.size, 0) for fd in self._buffer_fds)

    def export(self, held: bytes = b"") -> bytes:
        """All that is whole, for another host. Of the segments whose checksums are `held`, it has only those."""
        checksums = (held[start : start + CHECKSUM_BYTES] for start in range(0, len(held), CHECKSUM_BYTES))
        segments: dict[bytes, bytes | memoryview | None] = {checksum: checksum for checksum in checksums}
        # The rank goes on writing while large segments are read. The second pass has only the newest to read.
        for _ in range(2):
            records = list(map(record_at, self._buffer_fds))
            places = {place for record in records if record for place in places_in(table_of(record))}
            segments = {
                place.checksum: segment
                for place in sorted(places, key=lambda place: place.size)
                if (segment := segments.get(place.checksum) or segment_at(self._segments_fd, place))
            }
        setup_rng_states = memoryview(bytearray(os.fstat(self._setup_rng_fd).st_size))
        read_at(self._setup_rng_fd, setup_rng_states, 0)
        return join_export(part or b"" for part in (*records, setup_rng_states, *segments.values()))

    def take_over(self, exported: bytes) -> None:
        """Replaces all files with what `export` gave. With no bytes, they stay as they are."""
        if parts := split_export(exported):
            for fd, part in zip((*self._buffer_fds, self._setup_rng_fd), parts[:FILES], strict=True):
                os.ftruncate(fd, 0)
                write_at(fd, part, 0)
            os.ftruncate(self._segments_fd, 0)
            segments = {checksum_of(part): part for part in parts[FILES:]}
            # An old record may name a place that a newer one's segment has taken, so the newest are written last.
            records = sorted(filter(None, parts[:LOCAL_BUFFERS]), key=label_of, reverse=True)
            for place in reversed(dict.fromkeys(place for record in records for place in places_in(table_of(record)))):
                if place.checksum in segments:
                    write_at(self._segments_fd, segments[place.checksum], place.offset)
            self._setup_rng_offsets = {}
            self._setup_rng_end = 0
            self._last_record = b""
        self.scan()

    def _scan_setup_rng(self) -> None:
        """It stops before a torn one, which the next write then replaces."""
        while record := record_at(self._setup_rng_fd, self._setup_rng_end):
            self._setup_rng_offsets[label_of(record).commit_index] = self._setup_rng_end
            self._setup_rng_end += len(record)

    def _record(self, commit_index: int) -> memoryview:
        record = record_at(self._buffer_fds[self._newest[commit_index]])
        assert record
        return record

    def _note(self, buffer_index: int, label: tuple[int, int, int], table: bytes, checksum: bytes) -> None:
        self._last_record = checksum
        self._serial, commit_index, _ = label
        if commit_index in self._newest:
            del self._tables[self._newest.pop(commit_index)]
        self._newest[commit_index] = buffer_index
        self._tables[buffer_index] = table


def _write(fd: int, record: memoryview, offset: int) -> None:
    try:
        write_at(fd, record, offset)
    except FileLimitError as error:
        raise UsageError(str(error)) from None  # no retry can help
