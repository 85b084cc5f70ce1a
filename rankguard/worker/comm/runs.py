"""The bytes of consecutive ranks, as runs of equal ones. Most votes are all equal, and then take one run in any job."""

import struct
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

T = TypeVar("T")
Run = tuple[bytes, int]  # what each of that many ranks has given

_HEADER = struct.Struct("<II")  # how many ranks, and how many bytes follow


def runs_of(pieces: Iterable[bytes]) -> list[Run]:
    return [(piece, len(list(same))) for piece, same in groupby(pieces)]


def by_rank(runs: Iterable[tuple[T, int]]) -> list[T]:
    """The ranks of a run share one object."""
    values: list[T] = []
    for value, count in runs:
        values += [value] * count
    return values


def encode(runs: Iterable[Run]) -> bytes:
    """It joins equal neighbours."""
    joined = ((piece, sum(count for _, count in same)) for piece, same in groupby(runs, itemgetter(0)))
    return b"".join(_HEADER.pack(count, len(piece)) + piece for piece, count in joined)


def decode(data: bytes) -> Iterator[Run]:
    offset = 0
    while offset < len(data):
        count, size = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size + size
        yield data[offset - size : offset], count
