"""The log folder, and our own lines on the console."""

import contextlib
import json
import os
import re
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.launcher.config.options import OutputOptions
from rankguard.launcher.logs.appenders import Appender, MergingAppender, SharedAppender, open_to_append
from rankguard.launcher.logs.console import STDERR, BufferedConsole
from rankguard.launcher.logs.disk_calls import DiskCalls
from rankguard.launcher.logs.file_names import EVENTS_FILE, SCHEDULER_FILE
from rankguard.launcher.logs.log_file import LogFile, gap_sentence, gap_text
from rankguard.launcher.logs.streams import PipeReader
from rankguard.proto import control_pb2 as pb
from rankguard.proto.events import Event, HostLeftEvent, JobEndedEvent, WarningEvent

_STALLED_SECONDS = 30.0  # at the end, a disk that finishes no write in this time is given up
_BRIEF_SECONDS = 2.0
_POLL_SECONDS = 0.1


def printable(line: str) -> str:
    """A worker's or a user's words are part of our lines, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line.expandtabs(4))


def notice_of(event: Event, sentence: str) -> pb.Notice:
    return event.notice(printable(sentence))


class JobLog:
    """Once it is made, nothing here waits long for the disk, except `flush` and `close`."""

    def __init__(self, output: OutputOptions, run_id: str, multi_host: bool) -> None:
        self.folder = output.log_dir
        self.keeps_logs = self.folder != Path(os.devnull)
        try:
            if self.keeps_logs:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                _check_writable([self.folder / SCHEDULER_FILE, self.folder / EVENTS_FILE])
            # torchrun's layout, for what is kept by attempt: error files, redirected streams and filtered lines.
            prefix = _as_file_name(run_id) + "_"
            self._run_folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self.folder if self.keeps_logs else None))
        except OSError as error:
            raise _unusable(error) from None
        self.identity = self._identity() if multi_host else ""  # the same on all hosts that share this folder
        self.console = BufferedConsole()
        self._shared_console = output.shared_console
        self.disk = DiskCalls()
        self.rank_logs: dict[int, LogFile] = {}
        self.generation = 0
        self.show_workers = True  # off once the verdict is due, which must be the last lines
        self._launcher = f"{_as_file_name(socket.gethostname())}-{secrets.token_hex(4)}"
        self._logs: dict[Path, LogFile] = {}
        self._appenders: dict[LogFile, Appender] = {}  # of the logs that hosts share
        self.scheduler_log = self._shared_log(SCHEDULER_FILE, MergingAppender)
        self.event_log = self._shared_log(EVENTS_FILE, MergingAppender, gap_line=self._gap_event)
        self.is_log_writer = True  # of the hosts that share this folder, one writes down what all of them are told
        self._take_over_due = not multi_host
        self._was_named_log_writer = False
        self._helpers_output: PipeReader | None = None
        self._warned: set[str] = set()
        self._warning = threading.Lock()  # the logs' threads warn too
        self._log_failed = False

    @cached_property
    def scheduler_fd(self) -> int:
        """For the output of helper processes. It is a pipe, so they do not wait for the disk either."""
        reader, writer = os.pipe()
        self._helpers_output = PipeReader(reader, self.scheduler_log.write)
        return writer

    def note_log_writer(self, is_log_writer: bool) -> None:
        """As each membership has it."""
        self._take_over_due |= is_log_writer and not self._was_named_log_writer
        self.is_log_writer = is_log_writer
        self._was_named_log_writer = is_log_writer
        if not is_log_writer and isinstance(appender := self._appenders[self.event_log], MergingAppender):
            appender.leave_out_own_start()
        self._take_over_if_due()

    def open_rank_logs(self, stem: str, ranks: range) -> None:
        names = {rank: f"{stem}_{rank}.log" for rank in ranks}
        try:
            if self.keeps_logs:
                self.disk.read(partial(_check_writable, [self.folder / name for name in names.values()]))
        except OSError as error:
            raise _unusable(error) from None
        for rank, name in names.items():
            self.rank_logs[rank] = self._shared_log(name, SharedAppender)
            self._take_over(self.rank_logs[rank])

    def record(self, notice: pb.Notice, generation: int) -> None:
        """One that all hosts are told."""
        self.generation = max(self.generation, generation)
        for rank in notice.for_rank_log.keys() & self.rank_logs.keys():
            self.tell_rank_log(rank, notice.for_rank_log[rank])
        if self.is_log_writer and notice.event:
            self._write_event(notice, generation)
        if notice.sentence:
            self.say(f"rankguard: {notice.sentence}", logged=self.is_log_writer)

    def _write_event(self, notice: pb.Notice, generation: int) -> None:
        self._take_over_if_due()
        self.event_log.write(_event_line(notice, generation))

    def tell_rank_log(self, rank: int, text: str) -> None:
        self.rank_logs[rank].write(f"rankguard: {text.rstrip()}\n".encode())

    def event(self, event: Event, sentence: str) -> None:
        """An event that the agent sees for itself."""
        self._write_event(notice_of(event, sentence), self.generation)
        self.say(f"rankguard: {sentence}")

    def warn(self, text: str, once: bool = False) -> None:
        with self._warning:
            if once:
                if text in self._warned:
                    return
                self._warned.add(text)
        self.event(WarningEvent(message=text), f"warning: {text}")

    def job_ended(self, exit_code: int, reason: str, only_here: bool = False) -> None:
        """For an end that the controller did not order. Other hosts may go on, and may share this log."""
        if only_here:
            sentence = f"this host leaves with exit code {exit_code}: {reason}"
            self.event(HostLeftEvent(host=socket.gethostname(), exit_code=exit_code, reason=reason), sentence)
        else:
            sentence = f"job ended with exit code {exit_code}: {reason}"
            self.event(JobEndedEvent(exit_code=exit_code, reason=reason, goodput=None), sentence)

    def say(self, line: str, logged: bool = True) -> None:
        text = printable(line).encode() + b"\n"
        if logged:
            self.scheduler_log.write(time.strftime("%Y-%m-%d %H:%M:%S ").encode() + text)
        if logged or not self._shared_console:
            self.console.streams[STDERR].say(text)

    def attempt_folder(self, attempt: int, local_rank: int) -> Path:
        folder = self._run_folder / f"attempt_{attempt}" / str(local_rank)

        def make() -> None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                self.note_failure(error)

        self.disk.change(make)
        return folder

    def attempt_log(self, path: Path) -> LogFile:
        if path not in self._logs:
            appender = Appender(path if self.keeps_logs else self.folder)
            self._logs[path] = LogFile(appender, self.note_failure, self._note_overflow)
            self._logs[path].run(appender.open)
        return self._logs[path]

    def note_failure(self, error: OSError) -> None:
        with self._warning:
            is_first = not self._log_failed
            self._log_failed = True
        if is_first:
            self.warn(f"cannot write the logs in {self.folder}: {error.strerror}; the job goes on")

    def flush(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Ends the logs. It waits for as long as the disk goes on writing, and puts what is left somewhere else."""
        if self._helpers_output:
            self._helpers_output.drain()
        if self._await_logs(interrupted):
            for log in self._logs.values():
                log.close()
            self._await_logs(interrupted)
        self._rescue_unwritten()
        self._logs = {}

    def close(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        self.flush(interrupted)
        self.disk.finish(_BRIEF_SECONDS)
        self.console.close(interrupted)

    def remove_empty_folders(self) -> None:
        def remove() -> None:
            for folder, _, _ in os.walk(self._run_folder, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()

        self.disk.change(remove)

    def _identity(self) -> str:
        link = self.folder / ".identity"
        with contextlib.suppress(OSError):
            link.symlink_to(secrets.token_hex(8))  # made whole or not at all, and only by the first
        with contextlib.suppress(OSError):
            return printable(str(link.readlink()))
        return ""

    def _shared_log(
        self, name: str, kind: type[SharedAppender], gap_line: Callable[[int], bytes] = gap_text
    ) -> LogFile:
        appender = kind(self.folder / name, self._launcher) if self.keeps_logs else Appender(self.folder)
        log = LogFile(appender, self.note_failure, self._note_overflow, gap_line)
        self._logs[self.folder / name] = log
        self._appenders[log] = appender
        return log

    def _take_over(self, log: LogFile) -> None:
        appender = self._appenders[log]
        log.run(appender.take_over if isinstance(appender, SharedAppender) else appender.open)

    def _take_over_if_due(self) -> None:
        if self._take_over_due:
            self._take_over_due = False
            self._take_over(self.event_log)
            self._take_over(self.scheduler_log)

    def _gap_event(self, size: int) -> bytes:
        return _event_line(notice_of(WarningEvent(message=gap_sentence(size)), ""), self.generation)

    def _note_overflow(self, path: Path) -> None:
        self.warn(f"the disk does not keep up, so {path} will have gaps, each marked with its size", once=True)

    def _await_logs(self, interrupted: Callable[[], bool]) -> bool:
        """Whether all is written."""
        began = time.monotonic()
        announced = False
        while busy := [log for log in self._logs.values() if not log.is_idle]:
            busy[0].wait(_POLL_SECONDS)
            now = time.monotonic()
            if now - began > _BRIEF_SECONDS and not busy[0].is_idle:
                if interrupted() or now - max(began, *(log.progressed_at for log in busy)) > _STALLED_SECONDS:
                    return False
                if not announced:
                    announced = True
                    self._show(f"rankguard: waiting for the disk to take the rest of the logs in {self.folder}")
        return True

    def _rescue_unwritten(self) -> None:
        unwritten = {path: data for path, log in self._logs.items() if (data := log.take_unwritten())}
        if not unwritten:
            return

        def rescue() -> Path:
            folder = Path(tempfile.mkdtemp(prefix="rankguard_logs_"))
            for path, data in unwritten.items():
                copy = folder / (path.relative_to(self.folder) if path.is_relative_to(self.folder) else path.name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(data)
            return folder

        fate = "are lost"
        with contextlib.suppress(OSError):  # in a thread, since the temporary folder may be on the same disk
            if folder := DiskCalls(longest_wait=_STALLED_SECONDS).read(rescue):
                fate = f"are in {folder}"
        size = sum(map(len, unwritten.values()))
        self._show(f"rankguard: warning: the last {size:,} bytes of the logs did not reach {self.folder}, and {fate}")

    def _show(self, line: str) -> None:
        self.console.streams[STDERR].say(printable(line).encode() + b"\n")


def _event_line(notice: pb.Notice, generation: int) -> bytes:
    event = {"time": time.time(), "event": notice.event, "generation": generation}
    return json.dumps(event | json.loads(notice.fields_json)).encode() + b"\n"


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)[:100]


def _check_writable(paths: list[Path]) -> None:
    for path in paths:
        if not path.is_fifo():  # which would wait for a reader, and then show it the end
            os.close(open_to_append(path))


def _unusable(error: OSError) -> UsageError:
    return UsageError(f"--log_dir: cannot write {error.filename}: {error.strerror}")
