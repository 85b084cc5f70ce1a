"""How much of an item differs between its replicas. The ranks exchange digests of its slices, and not its bytes."""

import enum
import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np
import xxhash

from rankguard.state.format.device_buffer import Raw, fetched
from rankguard.state.format.hashing import hashes_of
from rankguard.state.format.shards import part_name
from rankguard.state.format.tree import Packed
from rankguard.worker.audit.replicas import Difference
from rankguard.worker.comm.exchange import Exchange, as_int64

_SLICES = 8  # of each array
_BUCKETS = 256  # neighbouring slices share one if there are more
_SPOT_BUCKETS = 3  # an optimizer passes a bad element on to its other moments
_WORD = 8


class Extent(enum.Enum):
    SETTINGS = enum.auto()  # no array differs
    BIT = enum.auto()  # a single one
    SPOT = enum.auto()  # a few slices of arrays that have more
    SOME = enum.auto()  # more than a spot, and less than most
    MOST = enum.auto()  # most slices, and more than one array if there are several


class _Slice(NamedTuple):
    data: Raw
    is_of_device: bool


def measure_extent(item: Packed, difference: Difference, rank: int, exchange: Exchange) -> Extent:
    """All ranks call it, whether or not they hold the part that differs, and get the same answer."""
    indices = range(len(item.buffers)) if rank in difference.digests else ()
    slices = [_slices_of(item, index) for index in indices if part_name(item.replicas(index)) == difference.part]
    flat = [piece for of_array in slices for piece in of_array]
    digests = hashes_of([piece.data for piece in flat], {at for at, piece in enumerate(flat) if piece.is_of_device})
    bucket_of = [at * min(len(flat), _BUCKETS) // len(flat) for at in range(len(flat))]

    def among_holders(numbers: list[int]) -> list[set[int]]:
        rows = exchange(numbers)
        return list(map(set, zip(*(rows[holder] for holder in difference.digests), strict=True)))

    counts, large_arrays, *buckets = among_holders(_summary(slices, digests, bucket_of))
    differing = [bucket for bucket, values in enumerate(buckets) if len(values) > 1]
    if not differing:
        return Extent.SETTINGS
    if len(differing) == 1:  # only now, and only for this bucket, do bytes leave a device
        parity = _parity(piece.data for piece, bucket in zip(flat, bucket_of, strict=True) if bucket in differing)
        if sum(map(_varying_bits, among_holders([parity & 0xFFFFFFFF, parity >> 32]))) == 1:
            return Extent.BIT
    if len(differing) == max(counts) or len(differing) > max(_SLICES, max(counts) // 2):
        return Extent.MOST
    return Extent.SPOT if len(differing) <= _SPOT_BUCKETS and len(large_arrays) > 1 else Extent.SOME


def _slices_of(item: Packed, index: int) -> list[_Slice]:
    array = item.buffers[index]
    size = _WORD * max(math.ceil(len(array) / (_SLICES * _WORD)), 1)
    return [_Slice(array[at : at + size], item.is_of_device(index)) for at in range(0, len(array), size)]


def _summary(slices: list[list[_Slice]], digests: list[int], bucket_of: list[int]) -> list[int]:
    """The buckets in use, and digests: of the large arrays, and of each bucket."""
    large = xxhash.xxh3_64()
    remaining = iter(digests)
    for of_array in slices:
        own = list(islice(remaining, len(of_array)))
        if len(own) > _SPOT_BUCKETS:
            large.update(repr(own).encode())
    buckets = [0] * _BUCKETS
    for bucket, digest in zip(bucket_of, digests, strict=True):
        buckets[bucket] = as_int64(xxhash.xxh3_64_intdigest(digest.to_bytes(_WORD), seed=buckets[bucket]))
    return [min(len(digests), _BUCKETS), as_int64(large.intdigest()), *buckets]


def _parity(slices: Iterable[Raw]) -> int:
    """The XOR of all their words."""
    parity = 0
    for data in map(fetched, slices):
        whole = len(data) - len(data) % _WORD
        parity ^= int(np.bitwise_xor.reduce(data[:whole].view("<u8")))
        parity ^= int.from_bytes(data[whole:].tobytes(), "little")
    return parity


def _varying_bits(numbers: set[int]) -> int:
    first = min(numbers)
    varying = 0
    for number in numbers:
        varying |= number ^ first
    return varying.bit_count()
