"""The log folder, and our own lines on the console."""

import contextlib
import json
import os
import re
import secrets
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.launcher.options.resolve import Output
from rankguard.launcher.output.console import STDERR, Console
from rankguard.proto import control_pb2 as pb


def printable(line: str) -> str:
    """A worker's or a user's words are part of our lines, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.expandtabs(4))


def notice_of(event: str, sentence: str, **fields: object) -> pb.Notice:
    return pb.Notice(event=event, sentence=printable(sentence), fields_json=json.dumps(fields))


class Journal:
    def __init__(self, output: Output, run_id: str) -> None:
        self.folder = output.log_dir
        self.keeps_logs = self.folder != Path(os.devnull)

        def open_log(name: str) -> int:
            return _append_to(self.folder / name if self.keeps_logs else self.folder)

        try:
            if self.keeps_logs:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.scheduler_fd, self._events_fd = open_log("scheduler.log"), open_log("events.jsonl")
            # torchrun's layout, for what is kept by attempt: error files, redirected streams and filtered lines.
            prefix = re.sub(r"[^\w.-]", "_", run_id)[:100] + "_"
            self._run_folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self.folder if self.keeps_logs else None))
        except OSError as error:
            raise UsageError(f"--log_dir: cannot write {error.filename}: {error.strerror}") from None
        self.console, self._shared_console = Console(), output.shared_console
        self.worker_fds: dict[int, int] = {}
        self.generation = 0
        self.is_scribe = True  # of the hosts that share this folder, one writes down what all of them are told
        self.show_workers = True  # off once the verdict is due, which must be the last lines
        self._log_failed = False
        self._warned: set[str] = set()

    def open_rank_logs(self, stem: str, ranks: range) -> None:
        try:
            for rank in ranks:
                self.worker_fds[rank] = _append_to(
                    self.folder / f"{stem}_{rank}.log" if self.keeps_logs else self.folder
                )
        except OSError as error:
            raise UsageError(f"--log_dir: cannot write {error.filename}: {error.strerror}") from None

    def identity(self) -> str:
        """The same on all hosts that share this folder."""
        link = self.folder / ".identity"
        with contextlib.suppress(OSError):
            link.symlink_to(secrets.token_hex(8))  # made whole or not at all, and only by the first
        with contextlib.suppress(OSError):
            return printable(str(link.readlink()))
        return ""

    def record(self, notice: pb.Notice, generation: int) -> None:
        """One that all hosts are told."""
        self.generation = max(self.generation, generation)
        for rank in notice.for_rank_log.keys() & self.worker_fds.keys():
            self.tell_rank_log(rank, notice.for_rank_log[rank])
        if self.is_scribe:
            self._write_event(notice, generation)
        if notice.sentence:
            self.say(f"rankguard: {notice.sentence}", logged=self.is_scribe)

    def _write_event(self, notice: pb.Notice, generation: int) -> None:
        event = {"time": time.time(), "event": notice.event, "generation": generation}
        line = json.dumps(event | json.loads(notice.fields_json)).encode() + b"\n"
        if 0 < (written := self.log(self._events_fd, line)) < len(line):
            with contextlib.suppress(OSError):  # half a line would spoil the next one too
                os.ftruncate(self._events_fd, os.fstat(self._events_fd).st_size - written)

    def tell_rank_log(self, rank: int, text: str) -> None:
        self.log(self.worker_fds[rank], f"rankguard: {text.rstrip()}\n".encode())

    def event(self, event: str, sentence: str, **fields: object) -> None:
        """An event that the agent sees for itself."""
        self._write_event(notice_of(event, sentence, **fields), self.generation)
        self.say(f"rankguard: {sentence}")

    def warn(self, text: str, once: bool = False) -> None:
        if not (once and text in self._warned):
            self._warned.update([text] * once)
            self.event("warning", f"warning: {text}", message=text)

    def job_ended(self, exit_code: int, reason: str, only_here: bool = False) -> None:
        """For an end that the controller did not order. Other hosts may go on, and may share this log."""
        if only_here:
            sentence = f"this host leaves with exit code {exit_code}: {reason}"
            self.event("host_left", sentence, host=socket.gethostname(), exit_code=exit_code, reason=reason)
        else:
            sentence = f"job ended with exit code {exit_code}: {reason}"
            self.event("job_ended", sentence, exit_code=exit_code, reason=reason, goodput=None)

    def say(self, line: str, logged: bool = True) -> None:
        text = printable(line).encode() + b"\n"
        if logged:
            self.log(self.scheduler_fd, time.strftime("%Y-%m-%d %H:%M:%S ").encode() + text)
        if logged or not self._shared_console:
            self.console.outlets[STDERR].say(text)

    def log(self, fd: int, data: bytes) -> int:
        """Returns how much was written."""
        written = 0
        try:
            while written < len(data):
                written += os.write(fd, data[written:])
        except OSError as error:
            self._report_once(error)
        return written

    def attempt_folder(self, attempt: int, local_rank: int) -> Path:
        folder = self._run_folder / f"attempt_{attempt}" / str(local_rank)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._report_once(error)
        return folder

    def open_log(self, path: Path) -> int:
        try:
            return _append_to(path if self.keeps_logs else self.folder)
        except OSError as error:
            self._report_once(error)
            return os.open(os.devnull, os.O_WRONLY)

    def close(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        self.console.close(interrupted)

    def remove_empty_folders(self) -> None:
        for folder, _, _ in os.walk(self._run_folder, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()

    def _report_once(self, error: OSError) -> None:
        if not self._log_failed:
            self._log_failed = True
            self.warn(f"cannot write the logs in {self.folder}: {error.strerror}; the job goes on")


def _append_to(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
