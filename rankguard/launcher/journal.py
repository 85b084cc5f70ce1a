"""The console and the log folder."""

import contextlib
import json
import os
import time
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb

STDOUT, STDERR = 1, 2


class Journal:
    def __init__(self, log_dir: Path, ranks: range) -> None:
        try:
            log_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.scheduler_fd = _append_to(log_dir / "scheduler.log")
            self._events_fd = _append_to(log_dir / "events.jsonl")
            self._worker_fds = {rank: _append_to(log_dir / f"worker_{rank}.log") for rank in ranks}
        except OSError as error:
            raise UsageError(f"--log_dir: cannot write {error.filename}: {error.strerror}") from None
        self.generation = 0
        self.show_workers = True  # off once the verdict is due, which must be the last lines
        self._log_failed = False

    def record(self, notice: pb.Notice, generation: int) -> None:
        self.generation = max(self.generation, generation)
        event = {"time": time.time(), "event": notice.event, "generation": generation}
        self._log(self._events_fd, json.dumps(event | json.loads(notice.fields_json)).encode() + b"\n")
        self.say(f"rankguard: {notice.sentence}")

    def event(self, event: str, sentence: str, **fields: object) -> None:
        """An event that the agent sees for itself."""
        self.record(pb.Notice(event=event, sentence=sentence, fields_json=json.dumps(fields)), self.generation)

    def warn(self, text: str) -> None:
        self.event("warning", f"warning: {text}", message=text)

    def say(self, line: str) -> None:
        # A worker's words are part of these lines, and must not drive the terminal.
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line).encode() + b"\n"
        self._log(self.scheduler_fd, time.strftime("%Y-%m-%d %H:%M:%S ").encode() + text)
        _show(STDERR, text)

    def log_worker(self, rank: int, data: bytes) -> None:
        self._log(self._worker_fds[rank], data)

    def show_worker(self, console: int, data: bytes) -> None:
        if self.show_workers:
            _show(console, data)

    def _log(self, fd: int, data: bytes) -> None:
        try:
            _write_all(fd, data)
        except OSError as error:
            if not self._log_failed:
                self._log_failed = True
                _show(STDERR, f"rankguard: warning: cannot write the logs: {error.strerror}\n".encode())


def _append_to(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def _show(fd: int, data: bytes) -> None:
    with contextlib.suppress(OSError):  # a closed console is no reason to stop training
        _write_all(fd, data)


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
