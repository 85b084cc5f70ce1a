"""Reads what a worker writes, on its pipes and its socket, without blocking the agent."""

import asyncio
import os
from collections import deque
from collections.abc import Callable

_CHUNK_BYTES = 1 << 16
_DRAIN_CHUNKS = 32  # more than a pipe or socket holds; a descendant may write on for ever
_TAIL_LINES = 60
_TAIL_LINE_BYTES = 2000


class Reader:
    """Hands a descriptor's bytes to `deliver` as they come."""

    def __init__(self, fd: int, deliver: Callable[[bytes], None]) -> None:
        self._fd = fd
        self._deliver = deliver
        os.set_blocking(fd, False)
        asyncio.get_running_loop().add_reader(fd, self._read)

    def drain(self) -> None:
        for _ in range(_DRAIN_CHUNKS):
            if not self._read():
                break

    def stop(self) -> None:
        self.drain()
        asyncio.get_running_loop().remove_reader(self._fd)

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if data:
            self._deliver(data)
        else:
            asyncio.get_running_loop().remove_reader(self._fd)
        return bool(data)


class OutputPipe:
    """A worker's stdout or stderr, passed on in whole lines so that ranks do not cut into each other's."""

    def __init__(self, deliver: Callable[[bytes], None]) -> None:
        self._fd, self.writer_fd = os.pipe()
        self._deliver = deliver
        self._partial = b""
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._reader = Reader(self._fd, self._feed)

    def drain(self) -> None:
        self._reader.drain()

    def close(self) -> None:
        self._reader.stop()
        os.close(self._fd)
        if self._partial:
            self._feed(b"\n")

    def last_lines(self) -> list[str]:
        return [line.decode(errors="replace") for line in self._tail if line.strip()]

    def _feed(self, data: bytes) -> None:
        data = self._partial + data
        end = len(data) if len(data) > 2 * _CHUNK_BYTES else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        whole, self._partial = data[:end], data[end:]
        self._tail.extend(line[:_TAIL_LINE_BYTES] for line in whole.splitlines()[-_TAIL_LINES:])
        if whole:
            self._deliver(whole)
