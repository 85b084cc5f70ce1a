"""What the collectives of a rank's set-up have given it, in memory that the agent owns and that outlasts the rank."""

import os
import struct

from rankguard.common.memory import available_memory
from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.state.memory.files import file_limit, read_at, write_at

_HEAD = struct.Struct("<Q?")  # where the whole results end, and whether a step has used job.attempt()
_RESULT = struct.Struct("<QQ")  # a key, and how many bytes follow
_SHARE_OF_MEMORY = 0.125  # of what the host has free, for all of its ranks
_ALWAYS_FITS = 1 << 20


class SetupRecord:
    """Results by key. A later one replaces an earlier one."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        end, self.has_attempt_blocks = _HEAD.unpack(os.pread(fd, _HEAD.size, 0) or bytes(_HEAD.size))
        self._places: dict[int, tuple[int, int]] = {}
        self._end = _HEAD.size
        while self._end < end:
            key, size = _RESULT.unpack(os.pread(fd, _RESULT.size, self._end))
            self._note(key, size)

    def note_attempt_blocks(self) -> None:
        self.has_attempt_blocks = True
        self._write_head()

    def has_room_for(self, size: int) -> bool:
        end = self._end + _RESULT.size + size
        ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return end <= file_limit() and (
            end <= _ALWAYS_FITS or end * ranks_on_host < _SHARE_OF_MEMORY * available_memory()
        )

    def get(self, key: int) -> object:
        """None if it has none."""
        if key not in self._places:
            return None
        offset, size = self._places[key]
        data = bytearray(size)
        read_at(self._fd, memoryview(data), offset)
        return unpack(Packed.from_bytes(data))  # type: ignore[arg-type]

    def put(self, key: int, result: object) -> bool:
        """False if there is no room."""
        data = pack(result).to_bytes()
        if (place := self._places.get(key)) and place[1] == len(data) and os.pread(self._fd, *place[::-1]) == data:
            return True
        if not self.has_room_for(len(data)):
            self.forget(key)
            return False
        write_at(self._fd, memoryview(_RESULT.pack(key, len(data))), self._end)
        write_at(self._fd, memoryview(data), self._end + _RESULT.size)
        self._note(key, len(data))
        self._write_head()  # last, so that a kill before it leaves no torn result
        return True

    def forget(self, key: int) -> None:
        """Its result in this run may be another."""
        if place := self._places.pop(key, None):
            os.pwrite(self._fd, _RESULT.pack(0, place[1]), place[0] - _RESULT.size)

    def _note(self, key: int, size: int) -> None:
        self.forget(key)
        if key:
            self._places[key] = (self._end + _RESULT.size, size)
        self._end += _RESULT.size + size

    def _write_head(self) -> None:
        os.pwrite(self._fd, _HEAD.pack(self._end, self.has_attempt_blocks), 0)
