"""Shares out the arena. Memory that has been written is kept for the next snapshot, which then costs only a copy."""

import contextlib
import itertools
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import psutil

from rankguard.checkpoint.arena import Arena
from rankguard.checkpoint.tree import Raw
from rankguard.launcher.saving.background import in_background

_SHARE_OF_FREE_MEMORY, _URGENT_SHARE_OF_FREE_MEMORY = 0.5, 0.9
_WORTH_PREPARING_BYTES = 1 << 20


@dataclass(eq=False)
class Region:
    """It is in use for as long as anything refers to it."""

    arena: Arena
    number: int
    size: int
    held: int  # bytes that had memory before

    def view(self) -> Raw:
        return self.arena.view(self.number, self.size)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self.arena.append(self.number, offset, data)


class Regions:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._numbers = itertools.count()
        self._held: dict[int, dict[int, int]] = defaultdict(dict)  # bytes, by rank and region: a rank maps its own
        self._in_use: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()

    def take(self, rank: int, size: int) -> Region:
        number = self._fullest_free(rank)
        region = self._in_use[number] = Region(self._arena, number, size, self._held[rank][number])
        self._held[rank][number] = max(region.held, size)
        return region

    def fits(self, rank: int, size: int, ranks: int, urgent: bool = False) -> bool:
        """Whether the host has the memory, if that many ranks ask alike."""
        share = _URGENT_SHARE_OF_FREE_MEMORY if urgent else _SHARE_OF_FREE_MEMORY
        more = size - self._held[rank][self._fullest_free(rank)]
        return more <= 0 or more * ranks < share * psutil.virtual_memory().available

    async def prepare(self, sizes: dict[int, int]) -> None:
        """New memory is several times slower to fill, and training would wait for that."""
        for rank, size in sizes.items():
            number = self._fullest_free(rank)
            if size - self._held[rank][number] > _WORTH_PREPARING_BYTES and self.fits(rank, size, len(sizes)):
                with contextlib.suppress(OSError):
                    await in_background(partial(self._arena.prepare, number, size))
                    self._held[rank][number] = max(self._held[rank][number], size)

    def trim(self) -> None:
        for rank, held in self._held.items():
            for number in self._free(rank)[1:]:
                self._arena.release(number, held[number])
                held[number] = 0

    def _fullest_free(self, rank: int) -> int:
        if not self._free(rank):
            self._held[rank][next(self._numbers)] = 0
        return self._free(rank)[0]

    def _free(self, rank: int) -> list[int]:
        held = self._held[rank]
        return sorted((number for number in held if number not in self._in_use), key=lambda number: -held[number])
