"""The memory that holds snapshots: one sparse file that the agent owns, with a region for each slot and rank.

It is anonymous, so the size of /dev/shm is no limit. A region grows only by write(2), which reports a lack of
memory as an error, where a store through a mapping would get SIGBUS.
"""

import mmap
import os
from collections.abc import Sequence

import numpy as np

from rankguard.checkpoint.image import Image, SavedState
from rankguard.checkpoint.slots import write_at
from rankguard.checkpoint.tree import Raw

_REGION_BYTES = 1 << 40
_SMALL_BYTES = 1 << 16


class Arena:
    def __init__(self, fd: int, ranks: int) -> None:
        self._fd = fd
        self._ranks = ranks
        self._mappings: dict[tuple[int, int], Raw] = {}

    def write(self, slot: int, rank: int, pieces: Sequence[Raw], held: int = 0) -> None:
        """`held` is how much of the region has memory already. That part takes a plain memory copy."""
        mapped = self._mappings.get((slot, rank), np.empty(0, np.uint8))
        if not held:
            self._mappings.pop((slot, rank), None)
        elif len(mapped) + _SMALL_BYTES < held or not len(mapped):  # faulting the pages in costs as much as a copy
            mapped = self._mappings[slot, rank] = np.frombuffer(
                self._map(slot, rank, held, mmap.MAP_POPULATE), np.uint8
            )
        offset, limit = 0, min(held, len(mapped))
        for piece in pieces:
            direct = max(min(len(piece), limit - offset), 0)
            mapped[offset : offset + direct] = piece[:direct]
            write_at(self._fd, piece[direct:].data, self._start(slot, rank) + offset + direct)
            offset += len(piece)

    def append(self, slot: int, rank: int, offset: int, data: bytes) -> None:
        write_at(self._fd, memoryview(data), self._start(slot, rank) + offset)

    def view(self, slot: int, rank: int, size: int) -> Raw:
        return np.frombuffer(self._map(slot, rank, size), np.uint8)

    def state(self, slot: int, sizes: Sequence[int]) -> SavedState:
        return SavedState([Image.parse(self.view(slot, rank, size)) for rank, size in enumerate(sizes)])

    def prepare(self, slot: int, sizes: Sequence[int]) -> None:
        """Gives the regions their memory ahead of time, and changes no byte. Raises OSError if there is none."""
        for rank, size in enumerate(sizes):
            os.posix_fallocate(self._fd, self._start(slot, rank), size)
            self._map(slot, rank, size, mmap.MAP_POPULATE).close()

    def release(self, slot: int, sizes: Sequence[int]) -> None:
        for rank, size in enumerate(sizes):
            if size:
                with self._map(slot, rank, size) as region:
                    region.madvise(mmap.MADV_REMOVE)

    def _start(self, slot: int, rank: int) -> int:
        return (slot * self._ranks + rank) * _REGION_BYTES

    def _map(self, slot: int, rank: int, size: int, flags: int = 0) -> mmap.mmap:
        region = mmap.mmap(self._fd, size, mmap.MAP_SHARED | flags, offset=self._start(slot, rank))
        region.madvise(mmap.MADV_DONTFORK)  # loader workers have no use for it
        return region
