"""Shares out the arena. Memory that has been written is kept for the next snapshot, which then costs only a copy."""

import contextlib
import gc
import mmap
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from rankguard.common.memory import available_memory
from rankguard.launcher.system.background import in_background
from rankguard.state.format.tree import Raw
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.files import ArenaFiles
from rankguard.state.memory.holdings import MOST_HELD

_SHARE_OF_FREE_MEMORY = 0.5
_URGENT_SHARE_OF_FREE_MEMORY = 0.9
_WORTH_PREPARING_BYTES = 1 << 20
_WORTH_RELEASING_BYTES = 1 << 20


@dataclass(eq=False)
class Region:
    """It is in use for as long as anything refers to it."""

    arena: Arena
    number: int
    size: int
    held: int  # bytes that had memory before
    snapshot: int = 0

    def view(self) -> Raw:
        return self.arena.view(self.number, self.size)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self.arena.append(self.number, offset, data)


class Regions:
    def __init__(self, files: ArenaFiles) -> None:
        self._files = files
        self._arena = Arena(files.locate)
        self._held: dict[int, dict[int, int]] = defaultdict(dict)  # bytes, by rank and region: a rank maps its own
        self._in_use: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()

    def take(self, rank: int, size: int, snapshot: int = 0) -> Region:
        """Raises FileLimitError."""
        if size > _WORTH_RELEASING_BYTES and len(self._snapshots_of(rank) - {snapshot}) >= MOST_HELD:
            gc.collect()  # the traceback of a failed write or transfer still refers to one that was dropped
        number = self._fullest_free(rank, size)
        if self._held[rank][number] > size + _WORTH_RELEASING_BYTES:
            self._shrink(rank, number, size)
        region = Region(self._arena, number, size, self._held[rank][number], snapshot)
        self._in_use[number] = region
        self._held[rank][number] = max(region.held, size)
        self._trim(rank)
        return region

    def fits(self, rank: int, size: int, ranks: int, urgent: bool = False) -> bool:
        """Whether the host and the job's cgroups have the memory, if that many ranks ask alike."""
        share = _URGENT_SHARE_OF_FREE_MEMORY if urgent else _SHARE_OF_FREE_MEMORY
        more = size - max((self._held[rank][number] for number in self._free(rank, size)), default=0)
        return more <= 0 or more * ranks < share * available_memory()

    async def prepare(self, sizes: dict[int, int]) -> None:
        """New memory is several times slower to fill, and training would wait for that."""
        for rank, size in sizes.items():
            if len(self._snapshots_of(rank)) >= MOST_HELD:
                continue  # the next one gets the memory of one of those
            number = self._fullest_free(rank, size)
            if size - self._held[rank][number] > _WORTH_PREPARING_BYTES and self.fits(rank, size, len(sizes)):
                with contextlib.suppress(OSError):
                    await in_background(partial(self._arena.prepare, number, size))
                    self._held[rank][number] = max(self._held[rank][number], size)
                self._trim(rank)

    def trim(self) -> None:
        for rank in self._held:
            self._trim(rank)

    def release_unused(self) -> None:
        for rank in self._held:
            for number in self._free(rank, 0):
                self._shrink(rank, number, 0)

    def _trim(self, rank: int) -> None:
        """Memory that waits for reuse counts as one of the rank's snapshots."""
        spare = max(MOST_HELD - len(self._snapshots_of(rank)), 0)
        largest = max(self._held[rank].values(), default=0)
        kept = self._free(rank, largest)[:spare]  # one that the state has outgrown is of no more use
        for number in self._free(rank, 0):
            if number not in kept:
                self._shrink(rank, number, 0)

    def _shrink(self, rank: int, number: int, size: int) -> None:
        whole_pages = size + -size % mmap.PAGESIZE
        self._arena.release(number, range(whole_pages, self._held[rank][number]))
        self._held[rank][number] = size

    def _snapshots_of(self, rank: int) -> set[int]:
        return {region.snapshot for number in self._held[rank] if (region := self._in_use.get(number))}

    def _fullest_free(self, rank: int, size: int) -> int:
        if not self._free(rank, size):
            self._held[rank][self._files.add_region(size)] = 0
        return self._free(rank, size)[0]

    def _free(self, rank: int, size: int) -> list[int]:
        """Those that can take that size, the fullest first."""
        held = self._held[rank]
        free = (number for number in held if number not in self._in_use and self._files.capacity(number) >= size)
        return sorted(free, key=lambda number: -held[number])
