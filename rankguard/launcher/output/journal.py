"""The log folder, and our own lines on the console."""

import contextlib
import json
import os
import re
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


class Journal:
    def __init__(self, output: Output, ranks: range, run_id: str) -> None:
        self.folder = output.log_dir
        self.keeps_logs = self.folder != Path(os.devnull)

        def open_log(name: str) -> int:
            return _append_to(self.folder / name if self.keeps_logs else self.folder)

        try:
            if self.keeps_logs:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.scheduler_fd, self._events_fd = open_log("scheduler.log"), open_log("events.jsonl")
            self.worker_fds = {rank: open_log(f"{output.log_stem}_{rank}.log") for rank in ranks}
            # torchrun's layout, for what is kept by attempt: error files, redirected streams and filtered lines.
            prefix = re.sub(r"[^\w.-]", "_", run_id)[:100] + "_"
            self._run_folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self.folder if self.keeps_logs else None))
        except OSError as error:
            raise UsageError(f"--log_dir: cannot write {error.filename}: {error.strerror}") from None
        self.console = Console()
        self.generation = 0
        self.show_workers = True  # off once the verdict is due, which must be the last lines
        self._log_failed = False
        self._warned: set[str] = set()

    def record(self, notice: pb.Notice, generation: int) -> None:
        self.generation = max(self.generation, generation)
        event = {"time": time.time(), "event": notice.event, "generation": generation}
        line = json.dumps(event | json.loads(notice.fields_json)).encode() + b"\n"
        if 0 < (written := self.log(self._events_fd, line)) < len(line):
            with contextlib.suppress(OSError):  # half a line would spoil the next one too
                os.ftruncate(self._events_fd, os.fstat(self._events_fd).st_size - written)
        for rank, text in notice.for_rank_log.items():
            self.tell_rank_log(rank, text)
        self.say(f"rankguard: {notice.sentence}")

    def tell_rank_log(self, rank: int, text: str) -> None:
        self.log(self.worker_fds[rank], f"rankguard: {text.rstrip()}\n".encode())

    def event(self, event: str, sentence: str, **fields: object) -> None:
        """An event that the agent sees for itself."""
        notice = pb.Notice(event=event, sentence=printable(sentence), fields_json=json.dumps(fields))
        self.record(notice, self.generation)

    def warn(self, text: str, once: bool = False) -> None:
        if not (once and text in self._warned):
            self._warned.update([text] * once)
            self.event("warning", f"warning: {text}", message=text)

    def job_ended(self, exit_code: int, reason: str) -> None:
        """For an end that the controller did not order."""
        sentence = f"job ended with exit code {exit_code}: {reason}"
        self.event("job_ended", sentence, exit_code=exit_code, reason=reason, goodput=None)

    def say(self, line: str) -> None:
        text = printable(line).encode() + b"\n"
        self.log(self.scheduler_fd, time.strftime("%Y-%m-%d %H:%M:%S ").encode() + text)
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
