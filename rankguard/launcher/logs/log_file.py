"""Writes a log from a thread, so that no disk can hold up the agent."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from rankguard.launcher.logs.appenders import Appender

BACKLOG_BYTES = 16 << 20
_WRITE_BYTES = 1 << 20
_KEEPING_UP_SECONDS = 2.0  # a disk that does a write in this time is worth a worker's wait, and misses nothing
_IDLE_SECONDS = 1.0
_POLLING_SHARE = 0.02  # of the time, at most


def gap_sentence(size: int) -> str:
    return f"the disk did not keep up, so {size:,} bytes of this log were left out"


def gap_text(size: int) -> bytes:
    return f"\nrankguard: {gap_sentence(size)}\n".encode()


class LogFile:
    """Any thread may call it. Its own starts at the first use, since the launcher forks before that."""

    def __init__(
        self,
        appender: Appender,
        failed: Callable[[OSError], None],
        overflowed: Callable[[Path], None],
        gap_line: Callable[[int], bytes] = gap_text,
    ) -> None:
        self.path = appender.path
        self._appender = appender
        self._failed = failed
        self._overflowed = overflowed
        self._gap_line = gap_line
        self._changed = threading.Condition()
        self._backlog = bytearray()  # with the bytes that are being written
        self._left_out = 0
        self._steps: list[Callable[[], None]] = []  # the first is running; they go before the backlog
        self._has_thread = False
        self.progressed_at = time.monotonic()  # or was given work when it had none

    @property
    def is_idle(self) -> bool:
        with self._changed:
            return not (self._backlog or self._steps)

    def is_catching_up(self) -> bool:
        """Whether a source that can wait should, so that nothing has to be left out."""
        is_moving = time.monotonic() - self.progressed_at < _KEEPING_UP_SECONDS
        return len(self._backlog) > BACKLOG_BYTES // 2 and is_moving

    def write(self, data: bytes) -> None:
        with self._changed:
            overflows = not self._left_out and len(self._backlog) > BACKLOG_BYTES
            if overflows or self._left_out:
                self._left_out += len(data)
            elif data:
                self._wake()
                self._backlog += data
        if overflows and data:
            self._overflowed(self.path)

    def run(self, step: Callable[[], None]) -> None:
        """Has the log's thread call a method of the appender."""
        with self._changed:
            self._wake()
            self._steps.append(step)

    def wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_idle, seconds)

    def close(self) -> None:
        """Call it once the log is idle, and wait for that again."""
        if self._has_thread:
            self.run(self._appender.close)

    def take_unwritten(self) -> bytes:
        """The disk may yet finish its current write, whose bytes are among these."""
        with self._changed:
            self._note_gap()
            unwritten = bytes(self._backlog)
            self._backlog = bytearray()
            return unwritten

    def _wake(self) -> None:
        if self.is_idle:
            self.progressed_at = time.monotonic()
        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._write_all, name="rankguard-log", daemon=True).start()
        self._changed.notify_all()

    def _note_gap(self) -> None:
        if self._left_out:
            self._backlog += self._gap_line(self._left_out)
            self._left_out = 0

    def _write_all(self) -> None:
        poll_at = time.monotonic() + _IDLE_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self.is_idle, poll_at - time.monotonic())
            self._work()
            if (began := time.monotonic()) >= poll_at:
                self._attempt(self._appender.poll)
                poll_at = began + max(_IDLE_SECONDS, (time.monotonic() - began) / _POLLING_SHARE)
                with self._changed:
                    if self.is_idle and not self._appender.is_active:
                        self._has_thread = False
                        return

    def _work(self) -> None:
        with self._changed:
            steps = self._steps[:1]
            size = len(self._backlog)
            if size > _WRITE_BYTES:
                size = self._backlog.rfind(b"\n", 0, _WRITE_BYTES) + 1 or _WRITE_BYTES
            batch = b"" if steps else bytes(self._backlog[:size])
        for step in steps:
            self._attempt(step)
        if batch:
            self._attempt(lambda: self._appender.append(batch))
        with self._changed:
            del self._steps[: len(steps)], self._backlog[: len(batch)]
            if len(self._backlog) < BACKLOG_BYTES // 2:
                self._note_gap()
            self.progressed_at = time.monotonic()
            self._changed.notify_all()

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
        except OSError as error:
            self._failed(error)
