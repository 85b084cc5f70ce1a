"""How much of an item differs between its replicas. The ranks exchange digests of its slices, and not its bytes."""

import enum
import math

import numpy as np
import xxhash

from rankguard.state.format.device_buffer import Raw, fetched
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


def measure_extent(item: Packed, difference: Difference, rank: int, exchange: Exchange) -> Extent:
    """All ranks call it, whether or not they hold the part that differs, and get the same answer."""
    indices = range(len(item.buffers)) if rank in difference.digests else ()
    arrays = [item.buffers[index] for index in indices if part_name(item.replicas(index)) == difference.part]
    rows = exchange(_summary(arrays))
    columns = zip(*(rows[holder] for holder in difference.digests), strict=True)
    counts, low_parities, high_parities, large_arrays, *buckets = map(set, columns)
    differing = sum(len(values) > 1 for values in buckets)
    if not differing:
        return Extent.SETTINGS
    if differing == 1 and _varying_bits(low_parities) + _varying_bits(high_parities) == 1:
        return Extent.BIT
    if differing == max(counts) or differing > max(_SLICES, max(counts) // 2):
        return Extent.MOST
    return Extent.SPOT if differing <= _SPOT_BUCKETS and len(large_arrays) > 1 else Extent.SOME


def _summary(arrays: list[Raw]) -> list[int]:
    """The buckets in use, the halves of the XOR of all words, and digests: of the large arrays, and of each bucket."""
    digests: list[int] = []
    parity = 0
    large = xxhash.xxh3_64()
    for array in map(fetched, arrays):
        whole = len(array) - len(array) % _WORD
        parity ^= int(np.bitwise_xor.reduce(array[:whole].view("<u8")))
        parity ^= int.from_bytes(array[whole:].tobytes(), "little")
        words_per_slice = math.ceil(len(array) / (_SLICES * _WORD))
        size = _WORD * max(words_per_slice, 1)
        slices = [xxhash.xxh3_64_intdigest(array[at : at + size].data) for at in range(0, len(array), size)]
        digests += slices
        if len(slices) > _SPOT_BUCKETS:
            large.update(repr(slices).encode())
    used = min(len(digests), _BUCKETS)
    buckets = [0] * _BUCKETS
    for index, digest in enumerate(digests):
        bucket = index * used // len(digests)
        buckets[bucket] = as_int64(xxhash.xxh3_64_intdigest(digest.to_bytes(_WORD), seed=buckets[bucket]))
    return [used, parity & 0xFFFFFFFF, parity >> 32, as_int64(large.intdigest()), *buckets]


def _varying_bits(numbers: set[int]) -> int:
    first = min(numbers)
    varying = 0
    for number in numbers:
        varying |= number ^ first
    return varying.bit_count()
