"""Rank-local state in memory that the agent owns, in slots that a kill in mid-write cannot spoil.

A write never touches the newest slot of the last three marks, and a torn slot fails its checksum.
The file is sparse: only what is written takes memory.
"""

import enum
import json
import os
import struct
from dataclasses import dataclass

import xxhash

from rankguard.worker.leaves import Leaves

_SLOTS = 4
_SLOT_STRIDE = 1 << 38
_MILESTONE_STRIDE = 1 << 20
_HEADER = struct.Struct("<QQqqQQ")  # checksum, serial, mark, moment, bytes of the index, bytes of the leaves
_CHECKSUM_BYTES = 8


class Moment(enum.IntEnum):
    VOTE = 0  # before the update that leads to the mark
    COMMIT = 1
    TOP = 2  # after the code that follows the update


@dataclass(frozen=True)
class _Entry:
    serial: int
    mark: int
    moment: Moment


class Slots:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._entries: list[_Entry | None] = []
        self.scan()

    def scan(self) -> dict[int, Moment]:
        """The marks that are whole in memory, each with its latest moment."""
        self._entries = [(found := self._read(slot * _SLOT_STRIDE)) and found[0] for slot in range(_SLOTS)]
        return {mark: entry.moment for mark, (_, entry) in self._newest().items()}

    def write(self, mark: int, moment: Moment, leaves: Leaves) -> None:
        needed = {slot: entry.serial for slot, entry in self._newest().values()}
        slot = min(range(_SLOTS), key=lambda candidate: needed.get(candidate, 0))
        entry = _Entry(max(needed.values(), default=0) + 1, mark, moment)
        self._write(slot * _SLOT_STRIDE, entry, leaves)
        self._entries[slot] = entry

    def read(self, mark: int) -> tuple[Moment, Leaves]:
        slot, entry = self._newest()[mark]
        found = self._read(slot * _SLOT_STRIDE)
        assert found is not None
        return entry.moment, found[1]

    def forget_marks(self) -> None:
        for slot in range(_SLOTS):
            os.pwrite(self._fd, bytes(_HEADER.size), slot * _SLOT_STRIDE)
        self.scan()

    def write_milestone(self, index: int, leaves: Leaves) -> None:
        """Keeps a few small leaves for the rest of the job."""
        self._write(_SLOTS * _SLOT_STRIDE + index * _MILESTONE_STRIDE, _Entry(0, 0, Moment.TOP), leaves)

    def read_milestone(self, index: int) -> Leaves | None:
        found = self._read(_SLOTS * _SLOT_STRIDE + index * _MILESTONE_STRIDE)
        return found and found[1]

    def _newest(self) -> dict[int, tuple[int, _Entry]]:
        filled = [(slot, entry) for slot, entry in enumerate(self._entries) if entry]
        return {entry.mark: (slot, entry) for slot, entry in sorted(filled, key=lambda pair: pair[1].serial)}

    def _write(self, offset: int, entry: _Entry, leaves: Leaves) -> None:
        sizes = {name: len(data) for name, data in leaves.items()}
        index = json.dumps(sizes).encode()
        header = _HEADER.pack(0, entry.serial, entry.mark, entry.moment, len(index), sum(sizes.values()))
        record = memoryview(bytearray().join([header, index, *leaves.values()]))
        record[:_CHECKSUM_BYTES] = xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:])
        write_at(self._fd, record, offset)

    def _read(self, offset: int) -> tuple[_Entry, Leaves] | None:
        header = os.pread(self._fd, _HEADER.size, offset).ljust(_HEADER.size, b"\0")
        _, serial, mark, moment, index_bytes, leaf_bytes = _HEADER.unpack(header)
        record = memoryview(bytearray(_HEADER.size + index_bytes + leaf_bytes))
        read_at(self._fd, record, offset)
        if xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:]) != record[:_CHECKSUM_BYTES]:
            return None
        leaves, start = {}, _HEADER.size + index_bytes
        for name, size in json.loads(bytes(record[_HEADER.size : start])).items():
            leaves[name] = bytes(record[start : start + size])
            start += size
        return _Entry(serial, mark, Moment(moment)), leaves


def write_at(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def read_at(fd: int, into: memoryview, offset: int) -> None:
    while into and (count := os.preadv(fd, [into], offset)):
        into, offset = into[count:], offset + count
