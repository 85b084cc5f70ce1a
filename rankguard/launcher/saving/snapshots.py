"""The snapshots in this host's memory, and the slots that they take."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import psutil

from rankguard.checkpoint.arena import Arena
from rankguard.checkpoint.image import SavedState
from rankguard.checkpoint.tree import Raw

_SHARE_OF_FREE_MEMORY, _URGENT_SHARE_OF_FREE_MEMORY = 0.5, 0.9
_WORTH_PREPARING_BYTES = 4 << 20

T = TypeVar("T")


@dataclass(eq=False)
class Snapshot:
    slot: int | None  # None if there was no room
    generation: int
    mark: int
    step: int
    sizes: list[int]
    draft: Path | None = None  # if it is to become a checkpoint
    read_from: Path | None = None
    ranks_done: set[int] = field(default_factory=set)
    stall_seconds: float = 0.0
    error: str = ""


class SlotPool:
    """Memory that has been written once is kept for the next snapshot, which then costs only a copy."""

    def __init__(self, arena: Arena, ranks: int, in_use: Callable[[], Iterable[Snapshot]]) -> None:
        self.arena = arena
        self._ranks = ranks
        self._in_use = in_use
        self._held: list[list[int]] = []  # bytes, by slot and rank

    def take(self, expected_bytes: int = 0, urgent: bool = False) -> int | None:
        """None if that many bytes would leave the host short of memory."""
        if not self._free():
            self._held.append([0] * self._ranks)
        slot = self._free()[0]
        share = _URGENT_SHARE_OF_FREE_MEMORY if urgent else _SHARE_OF_FREE_MEMORY
        fits = expected_bytes - sum(self._held[slot]) < share * psutil.virtual_memory().available
        return slot if fits else None

    def note_size(self, slot: int, rank: int, size: int) -> int:
        """Returns how much the region held before."""
        held = self._held[slot][rank]
        self._held[slot][rank] = max(held, size)
        return held

    def append(self, slot: int, rank: int, offset: int, data: bytes) -> None:
        self.note_size(slot, rank, offset + len(data))
        self.arena.append(slot, rank, offset, data)

    async def prepare_next(self, sizes: list[int]) -> None:
        """New memory is several times slower to fill, and training would wait for that."""
        slot = self.take(sum(sizes))
        if slot is not None and sum(sizes) - sum(self._held[slot]) > _WORTH_PREPARING_BYTES:
            with contextlib.suppress(OSError):
                await in_background(lambda: self.arena.prepare(slot, sizes))
                self._held[slot] = list(map(max, self._held[slot], sizes))

    def trim(self) -> None:
        for slot in self._free()[1:]:
            self.arena.release(slot, self._held[slot])
            self._held[slot] = [0] * self._ranks

    def images(self, snapshot: Snapshot) -> list[Raw]:
        assert snapshot.slot is not None
        return [self.arena.view(snapshot.slot, rank, size) for rank, size in enumerate(snapshot.sizes)]

    def state(self, snapshot: Snapshot) -> SavedState:
        assert snapshot.slot is not None
        return self.arena.state(snapshot.slot, snapshot.sizes)

    def _free(self) -> list[int]:
        """The fullest first."""
        free = set(range(len(self._held))) - {snapshot.slot for snapshot in self._in_use()}
        return sorted(free, key=lambda slot: -sum(self._held[slot]))


async def in_background(work: Callable[[], T]) -> T:
    """In a thread that the agent's exit does not wait for: a write may be cut at any point."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="rankguard-saving", daemon=True).start()
    return await asyncio.wrap_future(future)
