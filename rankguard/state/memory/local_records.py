"""The records that hold rank-local state in memory: a header, a table of segments, an index and the entries' bytes.

A segment is itself a record, in another file. The table has its checksum, so one checksum covers both.
"""

import functools
import json
import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from rankguard.state.format.local_state import LocalState
from rankguard.state.memory.files import read_at, read_bytes

HEADER = struct.Struct("<QQqqQQQ")  # checksum, serial, commit index, step point, bytes of the table, index and data
CHECKSUM_BYTES = 8
_PIECE_BYTES = 256 << 10  # a larger entry is not copied into its record, and a segment is checked in such pieces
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
    record = memoryview(bytearray().join([_head(label, entries, table), *entries.values()]))
    record[:CHECKSUM_BYTES] = xxhash.xxh3_64_digest(record[CHECKSUM_BYTES:])
    return record


def make_segment(entries: LocalState) -> list[memoryview]:
    """Its record, in pieces."""
    if max(map(len, entries.values())) <= _PIECE_BYTES:
        return [make_record(Label(), entries)]
    head = memoryview(bytearray(_head(Label(), entries, b"")))
    head[:CHECKSUM_BYTES] = _checksum([head[CHECKSUM_BYTES:], *entries.values()])
    return [head, *(memoryview(data) for data in entries.values())]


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


def is_whole(fd: int, place: SegmentPlace) -> bool:
    """Whether `segment_at` would find it."""
    if os.pread(fd, CHECKSUM_BYTES, place.offset) != place.checksum:
        return False
    end = place.offset + place.size
    starts = range(place.offset + CHECKSUM_BYTES, end, _PIECE_BYTES)
    return _checksum(os.pread(fd, min(_PIECE_BYTES, end - start), start) for start in starts) == place.checksum


def segment_entries(fd: int, place: SegmentPlace) -> LocalState | None:
    """Those of what `segment_at` would find. A large entry is copied only once."""
    if place.size <= 2 * _PIECE_BYTES:
        record = segment_at(fd, place)
        return entries_of(record) if record else None
    try:
        head, spans = segment_index(fd, place)
    except (ValueError, struct.error):
        return None
    entries = {name: read_bytes(fd, span) for name, span in spans.items()}
    return entries if _checksum([head[CHECKSUM_BYTES:], *entries.values()]) == place.checksum else None


def segment_index(fd: int, place: SegmentPlace) -> tuple[bytes, dict[str, range]]:
    """What precedes its entries, and where in the file each lies. It raises ValueError if that is torn."""
    header = os.pread(fd, HEADER.size, place.offset)
    *_, index_bytes, data_bytes = HEADER.unpack(header)
    if not header.startswith(place.checksum) or HEADER.size + index_bytes + data_bytes != place.size:
        raise ValueError("another segment has taken its place")
    index = os.pread(fd, index_bytes, place.offset + HEADER.size)
    start = place.offset + HEADER.size + index_bytes
    spans = {}
    for name, size in json.loads(index).items():
        spans[name] = range(start, start + size)
        start += size
    return header + index, spans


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


def _head(label: tuple[int, int, int], entries: LocalState, table: bytes) -> bytes:
    """What precedes the entries, with no checksum yet."""
    sizes = tuple(map(len, entries.values()))
    index = _index(tuple(entries), sizes)
    return HEADER.pack(0, *label, len(table), len(index), sum(sizes)) + table + index


def _checksum(pieces: Iterable[bytes | memoryview]) -> bytes:
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


@functools.lru_cache(maxsize=16)
def _index(names: tuple[str, ...], sizes: tuple[int, ...]) -> bytes:
    return json.dumps(dict(zip(names, sizes, strict=True))).encode()
