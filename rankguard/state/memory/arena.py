"""The memory that holds snapshots: sparse files that the agent owns, with a region for each rank file.

They are anonymous, so the size of /dev/shm is no limit. A region grows only by write(2), which reports a lack of
memory as an error, where a store through a mapping would get SIGBUS.
"""

import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np

from rankguard.state.format.device_buffer import DeviceBuffer, in_host_memory
from rankguard.state.format.tree import Raw
from rankguard.state.memory.files import Location, write_at

_SMALL_BYTES = 1 << 16


class Arena:
    """Reads and writes regions, in the agent or in a worker."""

    def __init__(self, locate: Callable[[int], Location]) -> None:
        self._locate = locate
        self._mappings: dict[int, Raw] = {}

    def write(self, region: int, pieces: Sequence[Raw | DeviceBuffer], held: int = 0) -> None:
        """`held` is how much of the region has memory already. That part takes a plain memory copy."""
        mapped = self._mappings.get(region, np.empty(0, np.uint8))
        if not held:
            self._mappings.pop(region, None)
        elif len(mapped) + _SMALL_BYTES < held or not len(mapped):  # faulting the pages in costs as much as a copy
            mapped = np.frombuffer(self._map(region, held, mmap.MAP_POPULATE), np.uint8)
            self._mappings[region] = mapped
        offset = 0
        limit = min(held, len(mapped))
        for piece in in_host_memory(pieces):
            direct = max(min(len(piece), limit - offset), 0)
            mapped[offset : offset + direct] = piece[:direct]
            self.append(region, offset + direct, piece[direct:].data)
            offset += len(piece)

    def append(self, region: int, offset: int, data: bytes | memoryview) -> None:
        fd, start = self._locate(region)
        write_at(fd, memoryview(data), start + offset)

    def view(self, region: int, size: int) -> Raw:
        return np.frombuffer(self._map(region, size), np.uint8)

    def prepare(self, region: int, size: int) -> None:
        """Gives the region its memory ahead of time, and changes no byte. Raises OSError if there is none."""
        fd, start = self._locate(region)
        os.posix_fallocate(fd, start, size)
        self._map(region, size, mmap.MAP_POPULATE).close()

    def release(self, region: int, span: range) -> None:
        """The span starts at a page. Its memory is freed also where a worker has mapped it."""
        if span:
            with self._map(region, span.stop) as mapping:
                mapping.madvise(mmap.MADV_REMOVE, span.start)

    def _map(self, region: int, size: int, flags: int = 0) -> mmap.mmap:
        fd, start = self._locate(region)
        mapping = mmap.mmap(fd, size, mmap.MAP_SHARED | flags, offset=start)
        mapping.madvise(mmap.MADV_DONTFORK)  # loader workers have no use for it
        return mapping
