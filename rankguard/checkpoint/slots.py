"""Rank-local state in memory that the agent owns, in slots that a kill in mid-write cannot spoil.

A write never touches the newest slot of the last three marks, and a torn slot fails its checksum.
The file is sparse: only what is written takes memory.
"""

import contextlib
import enum
import functools
import json
import os
import struct
from itertools import chain
from typing import NamedTuple

import xxhash

from rankguard.checkpoint.leaves import Leaves

_SLOTS = 4
_ALL_SLOTS = frozenset(range(_SLOTS))
_SLOT_STRIDE = 1 << 38
_MILESTONE_STRIDE = 1 << 20
_HEADER = struct.Struct("<QQqqQQ")  # checksum, serial, mark, moment, bytes of the index, bytes of the leaves
_PLACE = struct.Struct("<QQ")  # of an exported record: offset and size
_CHECKSUM_BYTES = 8
_MILESTONE = "milestone/"


class Moment(enum.IntEnum):
    VOTE = 0  # before the update that leads to the mark
    COMMIT = 1
    TOP = 2  # after the code that follows the update


class _Entry(NamedTuple):
    serial: int
    mark: int
    moment: Moment


class Slots:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._newest: dict[int, tuple[int, _Entry]] = {}  # slot and entry by mark, oldest first
        self._serial = 0
        self.scan()

    def scan(self) -> dict[int, Moment]:
        """The marks that are whole in memory, each with its latest moment."""
        whole = [(found[0], slot) for slot in range(_SLOTS) if (found := self._read(slot * _SLOT_STRIDE))]
        self._newest = {}
        for entry, slot in sorted(whole):
            self._note(slot, entry)
        return {mark: entry.moment for mark, (_, entry) in self._newest.items()}

    def write(self, mark: int, moment: Moment, leaves: Leaves) -> None:
        free = _ALL_SLOTS.difference([slot for slot, _ in self._newest.values()])
        slot = min(free) if free else self._newest.pop(next(iter(self._newest)))[0]
        entry = _Entry(self._serial + 1, mark, moment)
        self._write(slot * _SLOT_STRIDE, entry, leaves)
        self._note(slot, entry)

    def read(self, mark: int) -> tuple[Moment, Leaves]:
        slot, entry = self._newest[mark]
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

    def milestones(self, loop: int) -> Leaves:
        """Those of the entry and of the loops up to this one, as leaves to save beside the rank's others."""
        found = ((index, self.read_milestone(index) or {}) for index in range(loop + 2))
        return {f"{_MILESTONE}{index}/{name}": data for index, leaves in found for name, data in leaves.items()}

    def reset_to(self, mark: int, saved: Leaves) -> None:
        """Forgets every mark for this one, from a saved state."""
        milestones: dict[int, Leaves] = {}
        for key, data in saved.items():
            if key.startswith(_MILESTONE):
                _, index, name = key.split("/", 2)
                milestones.setdefault(int(index), {})[name] = data
        for number, leaves in milestones.items():
            self.write_milestone(number, leaves)
        self.forget_marks()
        self.write(mark, Moment.TOP, {key: data for key, data in saved.items() if not key.startswith(_MILESTONE)})

    def fingerprint(self) -> bytes:
        """Changes with each write of a slot."""
        return b"".join(os.pread(self._fd, _HEADER.size, slot * _SLOT_STRIDE) for slot in range(_SLOTS))

    def export(self) -> bytes:
        """All slots and milestones, for another host. A slot that is being written fails its checksum there."""
        offsets = [slot * _SLOT_STRIDE for slot in range(_SLOTS)]
        records = [(offset, self._record(offset)) for offset in offsets]
        with contextlib.suppress(OSError):  # past the last milestone
            offset = _SLOTS * _SLOT_STRIDE
            while True:
                offset = os.lseek(self._fd, offset, os.SEEK_DATA)
                records.append((offset, self._record(offset)))
                offset += _MILESTONE_STRIDE
        return b"".join(chain.from_iterable((_PLACE.pack(offset, len(record)), record) for offset, record in records))

    def take_over(self, exported: bytes) -> None:
        rest = memoryview(exported)
        while rest:
            offset, size = _PLACE.unpack_from(rest)
            write_at(self._fd, rest[_PLACE.size :][:size], offset)
            rest = rest[_PLACE.size + size :]
        self.scan()

    def _note(self, slot: int, entry: _Entry) -> None:
        self._newest.pop(entry.mark, None)
        self._newest[entry.mark] = (slot, entry)
        self._serial = entry.serial

    def _write(self, offset: int, entry: _Entry, leaves: Leaves) -> None:
        sizes = tuple(map(len, leaves.values()))
        index = _index(tuple(leaves), sizes)
        header = _HEADER.pack(0, entry.serial, entry.mark, entry.moment, len(index), sum(sizes))
        record = memoryview(bytearray().join([header, index, *leaves.values()]))
        record[:_CHECKSUM_BYTES] = xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:])
        write_at(self._fd, record, offset)

    def _record(self, offset: int) -> memoryview:
        header = os.pread(self._fd, _HEADER.size, offset).ljust(_HEADER.size, b"\0")
        *_, index_bytes, leaf_bytes = _HEADER.unpack(header)
        record = memoryview(bytearray(_HEADER.size + index_bytes + leaf_bytes))
        read_at(self._fd, record, offset)
        return record

    def _read(self, offset: int) -> tuple[_Entry, Leaves] | None:
        _, serial, mark, moment, index_bytes, _ = _HEADER.unpack_from(record := self._record(offset))
        if xxhash.xxh3_64_digest(record[_CHECKSUM_BYTES:]) != record[:_CHECKSUM_BYTES]:
            return None
        leaves, start = {}, _HEADER.size + index_bytes
        for name, size in json.loads(bytes(record[_HEADER.size : start])).items():
            leaves[name] = bytes(record[start : start + size])
            start += size
        return _Entry(serial, mark, Moment(moment)), leaves


@functools.lru_cache(maxsize=4)
def _index(names: tuple[str, ...], sizes: tuple[int, ...]) -> bytes:
    return json.dumps(dict(zip(names, sizes, strict=True))).encode()


def write_at(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written


def read_at(fd: int, into: memoryview, offset: int) -> None:
    while into and (count := os.preadv(fd, [into], offset)):
        into, offset = into[count:], offset + count
