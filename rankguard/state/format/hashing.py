"""The hashes of arrays. One that belongs on a device has a hash that the device can work out, wherever its bytes are.

That hash cuts the bytes into rows of 32-bit words, and pads the last word with zeros. Each word is mixed with the key
of its place in the row, and each row gives two sums. The host hashes only those. The mixing can be undone, so a change
within one word always shows. No hash is stored in a file.
"""

import functools
from collections.abc import Container, Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from rankguard.state.format.device_buffer import DeviceBuffer, Raw, by_device

WORD_BYTES = 4
ROW_WORDS = 1 << 16
ROW_BYTES = ROW_WORDS * WORD_BYTES
HALF_BITS = 16


def hash_of(buffer: Raw | DeviceBuffer, of_device: bool = False) -> int:
    """`of_device` is for a device's array whose bytes are in host memory."""
    if not isinstance(buffer, np.ndarray):
        return hashes_of([buffer])[0]
    return _hash_of_sums(row_sums(buffer), len(buffer)) if of_device else xxhash.xxh3_64_intdigest(buffer.data)


def hashes_of(buffers: Sequence[Raw | DeviceBuffer], of_device: Container[int] = ()) -> list[int]:
    """It waits for each device once. `of_device` has indices."""
    sums = by_device(buffers, lambda kind, members: kind.row_sums(members))
    return [
        _hash_of_sums(sums[index], len(buffer)) if index in sums else hash_of(buffer, index in of_device)
        for index, buffer in enumerate(buffers)
    ]


@functools.cache
def keys() -> NDArray[np.uint32]:
    """One for each place in a row. They are odd, so a product with one loses no bit."""
    places = (place.to_bytes(WORD_BYTES) for place in range(ROW_WORDS))
    return np.fromiter(map(xxhash.xxh32_intdigest, places), np.uint32) | np.uint32(1)


def row_sums(data: Raw) -> bytes:
    """For each row, the sum of its mixed words and that of their upper halves, both cut to 32 bits."""
    sums = []
    for start in range(0, len(data), ROW_BYTES):
        row = data[start : start + ROW_BYTES]
        if padding := -len(row) % WORD_BYTES:
            row = np.pad(row, (0, padding))
        words = row.view("<u4")
        for _ in range(2):
            mixed = words >> HALF_BITS
            mixed ^= words
            mixed *= keys()[: len(words)]
            words = mixed
        sums += [words.sum(dtype=np.uint32), (words >> HALF_BITS).sum(dtype=np.uint32)]
    return np.array(sums, "<u4").tobytes()


def _hash_of_sums(sums: bytes, size: int) -> int:
    return xxhash.xxh3_64_intdigest(sums, seed=size)
