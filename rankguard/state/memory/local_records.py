"""The records that hold rank-local state in memory: a header, a table of segments, an index and the entries' bytes.

A segment is itself a record, in another file. The table has its checksum, so one checksum covers both.
"""

import functools
import json
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from rankguard.state.format.local_state import LocalState
from rankguard.state.memory.files import read_at

HEADER = struct.Struct("<QQqqQQQ")  # checksum, serial, commit index, step point, bytes of the table, index and data
CHECKSUM_BYTES = 8
_TABLE_ROW = struct.Struct("<QQ8s")


class Label(NamedTuple):
    serial: int = 0
    commit_index: int = 0
    point: int = 0


class SegmentPlace(NamedTuple):
    offset: int
    size: int
    checksum: bytes


def make_record(label: tuple[int, int, int], entries: LocalState, table: bytes = b"") -> memoryview:
    """`label` has the fields of a `Label`."""
    sizes = tuple(map(len, entries.values()))
    index = _index(tuple(entries), sizes)
    header = HEADER.pack(0, *label, len(table), len(index), sum(sizes))
    record = memoryview(bytearray().join([header, table, index, *entries.values()]))
    record[:CHECKSUM_BYTES] = xxhash.xxh3_64_digest(record[CHECKSUM_BYTES:])
    return record


def make_table(places: list[SegmentPlace]) -> bytes:
    return b"".join(_TABLE_ROW.pack(*place) for place in places)


def record_at(fd: int, offset: int = 0) -> memoryview | None:
    """None if it is torn."""
    header = os.pread(fd, HEADER.size, offset).ljust(HEADER.size, b"\0")
    size = min(sum(HEADER.unpack(header)[-3:]), os.fstat(fd).st_size)  # a torn record may claim any size
    record = memoryview(bytearray(HEADER.size + size))
    read_at(fd, record, offset)
    return record if xxhash.xxh3_64_digest(record[CHECKSUM_BYTES:]) == checksum_of(record) else None


def segment_at(fd: int, place: SegmentPlace) -> memoryview | None:
    """None if it is torn, or another has taken its place."""
    if os.pread(fd, CHECKSUM_BYTES, place.offset) != place.checksum:
        return None
    record = record_at(fd, place.offset)
    return record if record and checksum_of(record) == place.checksum else None


def checksum_of(record: memoryview) -> bytes:
    return bytes(record[:CHECKSUM_BYTES])


def label_of(record: memoryview) -> Label:
    return Label(*HEADER.unpack_from(record)[1:4])


def table_of(record: memoryview) -> bytes:
    *_, table_bytes, _, _ = HEADER.unpack_from(record)
    return bytes(record[HEADER.size :][:table_bytes])


def places_in(table: bytes) -> Iterator[SegmentPlace]:
    return map(SegmentPlace._make, _TABLE_ROW.iter_unpack(table))


def entries_of(record: memoryview) -> LocalState:
    """Without those of its segments."""
    *_, table_bytes, index_bytes, _ = HEADER.unpack_from(record)
    entries = {}
    start = HEADER.size + table_bytes + index_bytes
    for name, size in json.loads(bytes(record[start - index_bytes : start])).items():
        entries[name] = bytes(record[start : start + size])
        start += size
    return entries


@functools.lru_cache(maxsize=16)
def _index(names: tuple[str, ...], sizes: tuple[int, ...]) -> bytes:
    return json.dumps(dict(zip(names, sizes, strict=True))).encode()
