"""An all-gather among the ranks of one host, through anonymous shared memory.

Each rank fills its slot and takes a token from a counter. The one that finds no token is the last, and wakes all the
others with one call. The counters are eventfds, whose lock in the kernel orders the slots' reads after their writes on
any processor. Rounds use two sets of slots in turn, since no rank can be more than one round ahead of another.
"""

import mmap
import os
import struct
from collections.abc import Callable, Sequence

from rankguard.common.syscalls import memfd_create
from rankguard.state.memory.files import file_limit

DESCRIPTORS = 4  # the memory, the count of arrivals, and the wake-up of each set of slots
_LENGTH = struct.Struct("<q")
_TOO_LONG = -1
_SLOT_BYTES = 64 << 10  # only the pages that are written take memory


def new_descriptors(size: int) -> list[int]:
    """For that many ranks. Each of them makes a `HostMemory` of its own copies."""
    fds = [memfd_create("rankguard-votes")]
    try:
        os.ftruncate(fds[0], min(2 * size * _SLOT_BYTES, file_limit()))
        for tokens in (size - 1, 0, 0):
            fds.append(os.eventfd(tokens, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC))
    except OSError:
        close_all(fds)
        raise
    return fds


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


class HostMemory:
    def __init__(self, fds: Sequence[int], index: int, size: int, wait: Callable[[int], None]) -> None:
        """The descriptors stay the caller's. `wait` sleeps until the one that it is given can be read."""
        memory_fd, self._arrivals, *self._wake_ups = fds
        self._memory = mmap.mmap(memory_fd, 0)
        self._index = index
        self._size = size
        self._wait = wait
        slot_bytes = len(self._memory) // (2 * size)
        self._capacity = slot_bytes - _LENGTH.size
        starts = range(0, 2 * size * slot_bytes, slot_bytes)
        self._slots = (starts[:size], starts[size:])
        self._turn = 0

    def all_gather(self, data: bytes) -> list[bytes | None]:
        """Each rank's bytes, or None where they do not fit a slot. It is of no further use once it has raised."""
        self._turn ^= 1
        slots = self._slots[self._turn]
        memory = self._memory
        content = _LENGTH.pack(len(data)) + data if len(data) <= self._capacity else _LENGTH.pack(_TOO_LONG)
        own = slots[self._index]
        memory[own : own + len(content)] = content
        self._await_all()
        pieces: list[bytes | None] = []
        for slot in slots:
            (length,) = _LENGTH.unpack_from(memory, slot)
            start = slot + _LENGTH.size
            pieces.append(None if length == _TOO_LONG else memory[start : start + length])
        return pieces

    def close(self) -> None:
        self._memory.close()

    def _await_all(self) -> None:
        wake_up = self._wake_ups[self._turn]
        try:
            os.eventfd_read(self._arrivals)
        except BlockingIOError:
            os.eventfd_write(self._arrivals, self._size - 1)
            os.eventfd_write(wake_up, self._size - 1)
            return
        self._wait(wake_up)
        os.eventfd_read(wake_up)
