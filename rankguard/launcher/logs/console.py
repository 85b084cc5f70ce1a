"""Writes to the launcher's stdout and stderr from threads, so that no reader can hold up the job."""

import contextlib
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

STDOUT = 1
STDERR = 2
BACKLOG_BYTES = 8 << 20
_WRITE_BYTES = 1 << 16
# A reader that takes this much in this time is worth waiting for, and misses nothing.
_KEEPING_UP_BYTES = 1 << 20
_KEEPING_UP_SECONDS = 0.25
_BACKLOG_BEFORE_VERDICT = 1 << 16
_STALLED_SECONDS = 3.0
_POLL_SECONDS = 0.1
_ERASE_LINE = b"\r\x1b[K"


class BufferedConsole:
    def __init__(self) -> None:
        shared = os.path.sameopenfile(STDOUT, STDERR)  # then their order matters
        stdout = ConsoleStream(STDOUT)
        self.streams = {STDOUT: stdout, STDERR: stdout if shared else ConsoleStream(STDERR)}

    def close(self, interrupted: Callable[[], bool]) -> None:
        for fd in (STDERR, STDOUT):
            self.streams[fd].flush(interrupted)


class ConsoleStream:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._changed = threading.Condition()
        self._queue: deque[tuple[bytes, bool]] = deque()  # each with whether it is workers' output
        # Counts of bytes.
        self._backlog = 0
        self._written = 0
        self._written_fast = 0  # since the last slow write
        self._left_out = 0
        self._drawn = b""  # the unfinished line that a terminal shows
        self._writer: threading.Thread | None = None
        self._broken = False

    @property
    def is_terminal(self) -> bool:
        return os.isatty(self._fd)

    @property
    def has_unfinished_line(self) -> bool:
        return bool(self._drawn)

    def show(self, lines: bytes) -> None:
        """Workers' lines. Those that a slow reader has no room for are left out."""
        with self._changed:
            if self._backlog > BACKLOG_BYTES and not self._left_out and not self._keeps_up():
                self._left_out = len(lines)
            elif self._left_out and self._backlog:
                self._left_out += len(lines)
            else:
                self._note_left_out()
                self._put(lines, from_worker=True)

    def draw(self, unfinished: bytes) -> None:
        """On a terminal: a bar or a prompt, which stays until something else is written."""
        with self._changed:
            if not self._backlog:
                self._put(unfinished, from_worker=False)
                self._drawn = unfinished

    def say(self, lines: bytes) -> None:
        """Our own lines, for which there is more room."""
        with self._changed:
            if self._backlog < 2 * BACKLOG_BYTES:
                self._put(lines, from_worker=False)

    def shorten_backlog(self) -> None:
        """The verdict is due, and must not wait behind much else."""
        with self._changed:
            while self._backlog > _BACKLOG_BEFORE_VERDICT and self._keeps_up():
                pass
            if self._backlog > _BACKLOG_BEFORE_VERDICT:
                dropped = sum(len(data) for data, from_worker in self._queue if from_worker)
                self._queue = deque(item for item in self._queue if not item[1])
                self._backlog = self._backlog - dropped
                self._left_out = self._left_out + dropped
            self._note_left_out()

    def flush(self, interrupted: Callable[[], bool]) -> None:
        """Waits for as long as the reader goes on reading."""
        with self._changed:
            self._note_left_out()
            written = self._written
            since = time.monotonic()
            while self._backlog:
                self._changed.wait(_POLL_SECONDS)
                if self._written != written:
                    written = self._written
                    since = time.monotonic()
                if self._backlog and (interrupted() or time.monotonic() - since > _STALLED_SECONDS):
                    self._broken = True
                    self._backlog = 0

    def _keeps_up(self) -> bool:
        goal = self._written + _KEEPING_UP_BYTES
        return self._changed.wait_for(lambda: self._written >= goal or not self._backlog, _KEEPING_UP_SECONDS)

    def _note_left_out(self) -> None:
        if self._left_out:
            note = f"rankguard: the console did not keep up, so {self._left_out:,} bytes are only in the logs\n"
            self._put(note.encode(), from_worker=False)
            self._left_out = 0

    def _put(self, data: bytes, from_worker: bool) -> None:
        if self._broken:
            return
        if drawn := self._drawn:
            data = data.removeprefix(drawn) if data.startswith(drawn) else _ERASE_LINE + data
            self._drawn = b""
        self._queue.append((data, from_worker))
        self._backlog += len(data)
        if self._writer is None:  # not before it is needed: the launcher forks first
            self._writer = threading.Thread(target=self._write_all, name="rankguard-console", daemon=True)
            self._writer.start()
        self._changed.notify_all()

    def _write_all(self) -> None:
        with contextlib.suppress(OSError):  # a closed console is no reason to stop training
            while True:
                self._write(memoryview(self._next_batch()))
        with self._changed:
            self._broken = True
            self._backlog = 0
            self._queue.clear()
            self._changed.notify_all()

    def _next_batch(self) -> bytearray:
        batch = bytearray()
        with self._changed:
            self._changed.wait_for(lambda: self._queue)
            while self._queue and len(batch) < _WRITE_BYTES:
                batch += self._queue.popleft()[0]
        return batch

    def _write(self, data: memoryview) -> None:
        while data:
            # Progress shows only when a write returns, so a reader that has not proved fast gets small ones.
            size = _WRITE_BYTES if self._written_fast > _KEEPING_UP_BYTES else select.PIPE_BUF
            began = time.monotonic()
            try:
                count = os.write(self._fd, data[:size])
            except BlockingIOError:  # another program has made the shared descriptor non-blocking
                select.select([], [self._fd], [])
                continue
            data = data[count:]
            self._written_fast = self._written_fast + count if time.monotonic() - began < _POLL_SECONDS else 0
            with self._changed:
                self._backlog = max(self._backlog - count, 0)
                self._written = self._written + count
                self._changed.notify_all()
