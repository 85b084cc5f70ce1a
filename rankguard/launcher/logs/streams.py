"""Reads what a worker writes, on its pipes and its socket, without blocking the agent."""

import asyncio
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable

from rankguard.launcher.logs.lines import as_last_drawn

_CHUNK_BYTES = 1 << 16
_DRAIN_CHUNKS = 32  # more than a pipe or socket holds; a descendant may write on for ever
_PAUSE_SECONDS = 0.005
_TAIL_BYTES = 4 * _CHUNK_BYTES
_TAIL_CHUNKS = 4000
_TAIL_LINE_BYTES = 2000
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


class PipeReader:
    """Hands a descriptor's bytes to `deliver` as they come. While `must_wait`, only `drain` and `stop` read."""

    def __init__(
        self, fd: int, deliver: Callable[[bytes], None], must_wait: Callable[[], bool] = lambda: False
    ) -> None:
        self._fd = fd
        self._must_wait = must_wait
        self._pause: asyncio.TimerHandle | None = None
        self._deliver = deliver
        os.set_blocking(fd, False)
        self._listen()

    def drain(self) -> None:
        for _ in range(_DRAIN_CHUNKS):
            if not self._read():
                break

    def stop(self) -> None:
        self.drain()
        asyncio.get_running_loop().remove_reader(self._fd)
        if self._pause:
            self._pause.cancel()

    def _listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._fd, self._read_or_pause)

    def _read_or_pause(self) -> None:
        if self._must_wait():
            asyncio.get_running_loop().remove_reader(self._fd)
            self._pause = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._listen)
        else:
            self._read()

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


class OutputTail:
    """The last output of a stream."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[float, bytes]] = deque()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._chunks.append((time.monotonic(), data))
        self._size += len(data)
        while self._size > _TAIL_BYTES or len(self._chunks) > _TAIL_CHUNKS:
            self._size -= len(self._chunks.popleft()[1])

    def lines(self, within_seconds: float = math.inf) -> list[str]:
        """Without blank lines, colours, or what a carriage return has overwritten."""
        now = time.monotonic()
        data = b"".join(chunk for when, chunk in self._chunks if now - when <= within_seconds)
        lines = (as_last_drawn(line) for line in _COLOUR.sub(b"", data).split(b"\n"))
        return [line[:_TAIL_LINE_BYTES].decode(errors="replace") for line in lines if line.strip()]


class EarlyOutput:
    """A stream of a process that has no rank yet. It keeps the last of what was written."""

    def __init__(self) -> None:
        self._fd, self.writer_fd = os.pipe()
        self._kept = bytearray()
        self._reader = PipeReader(self._fd, self._keep)

    def hand_over(self) -> tuple[int, bytes]:
        """The pipe's reading end, which the caller must close, and what has come so far."""
        self._reader.stop()
        return self._fd, bytes(self._kept)

    def _keep(self, data: bytes) -> None:
        self._kept += data
        del self._kept[:-_TAIL_BYTES]
