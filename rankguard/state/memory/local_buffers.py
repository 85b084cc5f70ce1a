"""Rank-local state in memory that the agent owns, in slots that a kill in mid-write cannot spoil.

A write never touches the newest slot of the last three commit indices, and a torn slot fails its checksum.
Each slot is a file. One more holds the milestones, one after another, of which a later replaces an earlier.
"""

import enum
import errno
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
from rankguard.state.memory.files import LOCAL_BUFFER_FILES, FileLimitError

_ALL_BUFFERS = frozenset(range(LOCAL_BUFFER_FILES - 1))
_HEADER = struct.Struct("<QQqqQQ")  # checksum, serial, commit index, moment, bytes of the index, bytes of the leaves
_LENGTH = struct.Struct("<Q")  # of an exported file
_CHECKSUM_BYTES = 8
_MILESTONE = "milestone/"


class Moment(enum.IntEnum):
    VOTE = 0  # before the update that leads to the commit index
    COMMIT = 1
    TOP = 2  # after the code that follows the update


class _Entry(NamedTuple):
    serial: int
    commit_index: int
    moment: Moment


class LocalBuffers:
    def __init__(self, fds: Sequence[int]) -> None:
        *self._local_buffer_fds, self._milestones_fd = fds
        self._milestones: dict[int, int] = {}  # offsets by index
        self._milestones_end = 0
        self._newest: dict[int, tuple[int, _Entry]] = {}  # slot and entry by commit index, oldest first
        self._serial = 0
        self.scan()

    def scan(self) -> dict[int, Moment]:
        """The commit indices that are whole in memory, each with its latest moment."""
        whole = [
            (found[0], buffer_index)
            for buffer_index, fd in enumerate(self._local_buffer_fds)
            if (found := _parse(_record_at(fd)))
        ]
        self._newest = {}
        for entry, buffer_index in sorted(whole):
            self._note(buffer_index, entry)
        return {commit_index: entry.moment for commit_index, (_, entry) in self._newest.items()}

    def write(self, commit_index: int, moment: Moment, leaves: LocalState) -> None:
        free = _ALL_BUFFERS.difference([buffer_index for buffer_index, _ in self._newest.values()])
        buffer_index = min(free) if free else self._newest.pop(next(iter(self._newest)))[0]
        entry = _Entry(self._serial + 1, commit_index, moment)
        _write(self._local_buffer_fds[buffer_index], 0, entry, leaves)
        self._note(buffer_index, entry)

    def read(self, commit_index: int) -> tuple[Moment, LocalState]:
        buffer_index, entry = self._newest[commit_index]
        found = _parse(_record_at(self._local_buffer_fds[buffer_index]))
        assert found is not None
        return entry.moment, found[1]

    def forget_commits(self) -> None:
        for fd in self._local_buffer_fds:
            os.pwrite(fd, bytes(_HEADER.size), 0)
        self.scan()

    def write_milestone(self, index: int, leaves: LocalState) -> None:
        """Keeps a few small leaves for the rest of the job."""
        if self.read_milestone(index) != leaves:
            _write(self._milestones_fd, self._milestones_end, _Entry(0, index, Moment.TOP), leaves)

    def read_milestone(self, index: int) -> LocalState | None:
        self._scan_milestones()
        if index not in self._milestones:
            return None
        found = _parse(_record_at(self._milestones_fd, self._milestones[index]))
        return found and found[1]

    def milestones(self, loop: int) -> LocalState:
        """Those of the entry and of the loops up to this one, as leaves to save beside the rank's others."""
        found = ((index, self.read_milestone(index) or {}) for index in range(loop + 2))
        return {f"{_MILESTONE}{index}/{name}": data for index, leaves in found for name, data in leaves.items()}

    def reset_to(self, commit_index: int, saved: LocalState) -> None:
        """Forgets every commit index for this one, from a saved state."""
        milestones: dict[int, LocalState] = {}
        for key, data in saved.items():
            if key.startswith(_MILESTONE):
                _, index, name = key.split("/", 2)
                milestones.setdefault(int(index), {})[name] = data
        for number, leaves in milestones.items():
            self.write_milestone(number, leaves)
        self.forget_commits()
        self.write(
            commit_index, Moment.TOP, {key: data for key, data in saved.items() if not key.startswith(_MILESTONE)}
        )

    def fingerprint(self) -> bytes:
        """Changes with each write of a slot."""
        return b"".join(os.pread(fd, _HEADER.size, 0) for fd in self._local_buffer_fds)

    def export(self) -> bytes:
        """All slots and milestones, for another host. A slot that is being written fails its checksum there."""
        milestones = memoryview(bytearray(os.fstat(self._milestones_fd).st_size))
        read_at(self._milestones_fd, milestones, 0)
        files = [*map(_record_at, self._local_buffer_fds), milestones]
        return b"".join(chain.from_iterable((_LENGTH.pack(len(file)), file) for file in files))

    def take_over(self, exported: bytes) -> None:
        rest = memoryview(exported)
        for fd in (*self._local_buffer_fds, self._milestones_fd) if rest else ():
            (size,) = _LENGTH.unpack_from(rest)
            os.ftruncate(fd, 0)
            write_at(fd, rest[_LENGTH.size :][:size], 0)
            rest = rest[_LENGTH.size + size :]
        self._milestones, self._milestones_end = {}, 0
        self.scan()

    def _scan_milestones(self) -> None:
        """It stops before a torn one, which the next write then replaces."""
        while found := _parse(record := _record_at(self._milestones_fd, self._milestones_end)):
            self._milestones[found[0].commit_index] = self._milestones_end
            self._milestones_end += len(record)

    def _note(self, buffer_index: int, entry: _Entry) -> None:
        self._newest.pop(entry.commit_index, None)
        self._newest[entry.commit_index] = (buffer_index, entry)
        self._serial = entry.serial


def _write(fd: int, offset: int, entry: _Entry, leaves: LocalState) -> None:
    sizes = tuple(map(len, leaves.values()))
    index = _index(tuple(leaves), sizes)
    header = _HEADER.pack(0, entry.serial, entry.commit_index, entry.moment, len(index), sum(sizes))
    record = memoryview(bytearray().join([header, index, *leaves.values()]))
    record[:_CHECKSUM_BYTES] = xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:])
    try:
        write_at(fd, record, offset)
    except FileLimitError as error:
        raise UsageError(str(error)) from None  # no retry can mend it


def _record_at(fd: int, offset: int = 0) -> memoryview:
    header = os.pread(fd, _HEADER.size, offset).ljust(_HEADER.size, b"\0")
    *_, index_bytes, leaf_bytes = _HEADER.unpack(header)
    size = min(index_bytes + leaf_bytes, os.fstat(fd).st_size)  # what is left of a torn record may claim any size
    record = memoryview(bytearray(_HEADER.size + size))
    read_at(fd, record, offset)
    return record


def _parse(record: memoryview) -> tuple[_Entry, LocalState] | None:
    _, serial, commit_index, moment, index_bytes, _ = _HEADER.unpack_from(record)
    if xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:]) != record[:_CHECKSUM_BYTES]:
        return None
    leaves, start = {}, _HEADER.size + index_bytes
    for name, size in json.loads(bytes(record[_HEADER.size : start])).items():
        leaves[name] = bytes(record[start : start + size])
        start += size
    return _Entry(serial, commit_index, Moment(moment)), leaves


@functools.lru_cache(maxsize=4)
def _index(names: tuple[str, ...], sizes: tuple[int, ...]) -> bytes:
    return json.dumps(dict(zip(names, sizes, strict=True))).encode()


def write_at(fd: int, data: memoryview, offset: int) -> None:
    while data:
        try:
            written = os.pwrite(fd, data, offset)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise FileLimitError(offset + len(data)) from None
            raise
        data, offset = data[written:], offset + written


def read_at(fd: int, into: memoryview, offset: int) -> None:
    while into and (count := os.preadv(fd, [into], offset)):
        into, offset = into[count:], offset + count
