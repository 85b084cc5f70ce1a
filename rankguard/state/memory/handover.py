"""How a stuck worker leaves its copies of the shared state to its replacement."""

import os
import struct
from collections.abc import Callable, Sequence

from rankguard.common.memory import available_memory
from rankguard.state.format.device_buffer import in_host_memory
from rankguard.state.format.tree import Raw
from rankguard.state.memory.copies import Mover, StateCopy
from rankguard.state.memory.files import read_at, write_at

_COUNT = struct.Struct("<Q")
_CHECK_BYTES = 64 << 20


class Handover:
    """A file in the agent's memory: a count of copies, and then each of them."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._offset = 0

    def put(self, copies: Sequence[StateCopy], note_progress: Callable[[], None] = lambda: None) -> None:
        """Leaves none if the host runs short of memory, as it may when all of its ranks empty their GPUs at once."""
        reserved = (int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1) * _CHECK_BYTES  # others may be between two checks

        def write(fd: int, data: memoryview, offset: int) -> None:
            crosses_check = (offset + len(data)) // _CHECK_BYTES > offset // _CHECK_BYTES
            if crosses_check and available_memory() < max(len(data), _CHECK_BYTES) + reserved:
                raise MemoryError("the host has too little memory left for this rank's state")
            write_at(fd, data, offset)
            note_progress()

        self.clear()
        self._offset = _COUNT.size
        try:
            for copy in copies:
                copy.write(self._mover(write))
        except MemoryError:
            self.clear()
            raise
        os.pwrite(self._fd, _COUNT.pack(len(copies)), 0)  # last, so that a kill before it leaves none

    def get(self) -> list[StateCopy]:
        (count,) = _COUNT.unpack(os.pread(self._fd, _COUNT.size, 0) or bytes(_COUNT.size))
        self._offset = _COUNT.size
        return [StateCopy.read(self._mover(read_at)) for _ in range(count)]

    def clear(self) -> None:
        os.ftruncate(self._fd, 0)

    def _mover(self, transfer: Callable[[int, memoryview, int], None]) -> Mover:
        def move(buffers: Sequence[Raw]) -> None:
            for buffer in in_host_memory(buffers):
                transfer(self._fd, buffer.data, self._offset)
                self._offset += len(buffer)

        return move
