"""Rank-local state in memory that the agent owns, in buffers that a kill in mid-write cannot spoil.

A write never touches the newest buffer of the last three commit indices, and a torn buffer fails its checksum.
Each buffer is a file. One more file holds the states that the random generators had at the start of the set-up
(index 0) and at the end of each loop (its number plus 1). There a later record of an index replaces an earlier one.
"""

import enum
import functools
import json
import os
import struct
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import xxhash

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.state.memory.files import LOCAL_BUFFER_FILES, FileLimitError, read_at, write_at

_ALL_BUFFERS = frozenset(range(LOCAL_BUFFER_FILES - 1))
_HEADER = struct.Struct("<QQqqQQ")  # checksum, serial, commit index, step point, bytes of the index and of the data
_LENGTH = struct.Struct("<Q")  # of an exported file
_CHECKSUM_BYTES = 8
_SETUP_RNG = "milestone/"  # checkpoints store those states under this name


class StepPoint(enum.IntEnum):
    """Where in a step the state was written."""

    BEFORE_UPDATE = 0  # at the vote on the update that leads to the commit index
    AFTER_UPDATE = 1
    STEP_START = 2  # of the next step, so after the code that follows the update


class _Label(NamedTuple):
    serial: int
    commit_index: int
    point: StepPoint


class LocalBuffers:
    def __init__(self, fds: Sequence[int]) -> None:
        *self._buffer_fds, self._setup_rng_fd = fds
        self._setup_rng_offsets: dict[int, int] = {}  # by index
        self._setup_rng_end = 0
        self._newest: dict[int, tuple[int, _Label]] = {}  # buffer and label by commit index, oldest first
        self._serial = 0
        self.scan()

    def scan(self) -> dict[int, StepPoint]:
        """The commit indices that are whole in memory, each with its latest step point."""
        whole = [
            (found[0], buffer_index)
            for buffer_index, fd in enumerate(self._buffer_fds)
            if (found := _parse(_record_at(fd)))
        ]
        self._newest = {}
        for label, buffer_index in sorted(whole):
            self._note(buffer_index, label)
        return {commit_index: label.point for commit_index, (_, label) in self._newest.items()}

    def write(self, commit_index: int, point: StepPoint, local_state: LocalState) -> None:
        free = _ALL_BUFFERS.difference([buffer_index for buffer_index, _ in self._newest.values()])
        if free:
            buffer_index = min(free)
        else:
            oldest = next(iter(self._newest))
            buffer_index, _ = self._newest.pop(oldest)
        label = _Label(self._serial + 1, commit_index, point)
        _write(self._buffer_fds[buffer_index], 0, label, local_state)
        self._note(buffer_index, label)

    def read(self, commit_index: int) -> tuple[StepPoint, LocalState]:
        buffer_index, label = self._newest[commit_index]
        found = _parse(_record_at(self._buffer_fds[buffer_index]))
        assert found is not None
        return label.point, found[1]

    def forget_commits(self) -> None:
        for fd in self._buffer_fds:
            os.pwrite(fd, bytes(_HEADER.size), 0)
        self.scan()

    def write_setup_rng(self, index: int, local_state: LocalState) -> None:
        """Keeps the generators' states for the rest of the job."""
        if self.read_setup_rng(index) != local_state:
            _write(self._setup_rng_fd, self._setup_rng_end, _Label(0, index, StepPoint.STEP_START), local_state)

    def read_setup_rng(self, index: int) -> LocalState | None:
        self._scan_setup_rng()
        if index not in self._setup_rng_offsets:
            return None
        found = _parse(_record_at(self._setup_rng_fd, self._setup_rng_offsets[index]))
        return found and found[1]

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
        return b"".join(os.pread(fd, _HEADER.size, 0) for fd in self._buffer_fds)

    def export(self) -> bytes:
        """All files, for another host. A buffer that is being written fails its checksum there."""
        setup_rng_states = memoryview(bytearray(os.fstat(self._setup_rng_fd).st_size))
        read_at(self._setup_rng_fd, setup_rng_states, 0)
        files = [*map(_record_at, self._buffer_fds), setup_rng_states]
        return b"".join(chain.from_iterable((_LENGTH.pack(len(file)), file) for file in files))

    def take_over(self, exported: bytes) -> None:
        """Replaces all files with what `export` gave. With no bytes, they stay as they are."""
        if not exported:
            self.scan()
            return
        rest = memoryview(exported)
        for fd in (*self._buffer_fds, self._setup_rng_fd):
            (size,) = _LENGTH.unpack_from(rest)
            os.ftruncate(fd, 0)
            write_at(fd, rest[_LENGTH.size :][:size], 0)
            rest = rest[_LENGTH.size + size :]
        self._setup_rng_offsets = {}
        self._setup_rng_end = 0
        self.scan()

    def _scan_setup_rng(self) -> None:
        """It stops before a torn one, which the next write then replaces."""
        while found := _parse(record := _record_at(self._setup_rng_fd, self._setup_rng_end)):
            self._setup_rng_offsets[found[0].commit_index] = self._setup_rng_end
            self._setup_rng_end += len(record)

    def _note(self, buffer_index: int, label: _Label) -> None:
        self._newest.pop(label.commit_index, None)
        self._newest[label.commit_index] = (buffer_index, label)
        self._serial = label.serial


def _write(fd: int, offset: int, label: _Label, local_state: LocalState) -> None:
    sizes = tuple(map(len, local_state.values()))
    index = _index(tuple(local_state), sizes)
    header = _HEADER.pack(0, label.serial, label.commit_index, label.point, len(index), sum(sizes))
    record = memoryview(bytearray().join([header, index, *local_state.values()]))
    record[:_CHECKSUM_BYTES] = xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:])
    try:
        write_at(fd, record, offset)
    except FileLimitError as error:
        raise UsageError(str(error)) from None  # no retry can help


def _record_at(fd: int, offset: int = 0) -> memoryview:
    header = os.pread(fd, _HEADER.size, offset).ljust(_HEADER.size, b"\0")
    *_, index_bytes, entry_bytes = _HEADER.unpack(header)
    size = min(index_bytes + entry_bytes, os.fstat(fd).st_size)  # what is left of a torn record may claim any size
    record = memoryview(bytearray(_HEADER.size + size))
    read_at(fd, record, offset)
    return record


def _parse(record: memoryview) -> tuple[_Label, LocalState] | None:
    _, serial, commit_index, point, index_bytes, _ = _HEADER.unpack_from(record)
    if xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:]) != record[:_CHECKSUM_BYTES]:
        return None
    local_state = {}
    start = _HEADER.size + index_bytes
    for name, size in json.loads(bytes(record[_HEADER.size : start])).items():
        local_state[name] = bytes(record[start : start + size])
        start += size
    return _Label(serial, commit_index, StepPoint(point)), local_state


@functools.lru_cache(maxsize=4)
def _index(names: tuple[str, ...], sizes: tuple[int, ...]) -> bytes:
    return json.dumps(dict(zip(names, sizes, strict=True))).encode()
