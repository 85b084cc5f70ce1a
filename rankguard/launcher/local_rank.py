"""One rank on this host: the memory that outlives its processes, and its current process."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Callable, Mapping

from rankguard.faults.classify import from_exit
from rankguard.launcher.journal import STDERR, STDOUT, Journal
from rankguard.launcher.spawner import Blank
from rankguard.launcher.streams import OutputPipe, Reader
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import FrameBuffer, send_frame
from rankguard.proto.page import Page

# When a stop cuts a forming group short, torch logs a C++ stack beside the exception that it raises. That is
# a bystander's echo: it stays in the rank's log, and off the console.
_STORE_ECHO = re.compile(
    rb"^(\[rank\d+\]:)?\[[WE]\d+ [\d:.]+ (TCPStore|socket|ProcessGroupGloo)\.cpp:\d+\].*\n"
    rb"(((Exception raised from|frame #|<omitting).*\n)+\n?)?",
    re.MULTILINE,
)


class LocalRank:
    def __init__(
        self,
        number: int,
        injections: list[pb.Injection],
        journal: Journal,
        report: Callable[[pb.Report], None],
    ) -> None:
        self.number = number
        self.injections = injections  # those that have not struck yet
        self._journal = journal
        self._report = report
        # Anonymous memory: nothing is left behind, however the job ends, and /dev/shm's size is no limit.
        self._memory = [os.memfd_create(f"rankguard-{name}") for name in ("page", "slots", "handover")]
        self._page = Page.mapped(self._memory[0])
        self._steps_reported = 0
        self._uses_api = False
        self._process: _Process | None = None

    def health(self) -> pb.Health:
        health, self._steps_reported = self._page.health(self.number, self._steps_reported)
        return health

    def seat(self, blank: Blank, assignment: pb.Assignment, variables: Mapping[str, object]) -> None:
        number = self.number
        environment = {
            "RANK": number,
            "LOCAL_RANK": number,
            "RANK_ID": number,
            "DEVICE_ID": number,
            **variables,
        }
        assignment.environment.update({name: str(value) for name, value in environment.items()})
        assignment.injections.extend(self.injections)
        self._page.phase = pb.SETUP
        self._report(pb.Report(rank=number, started=pb.Started(pid=blank.child.pid, passed=self._page.passed)))
        self._uses_api = False
        self._process = _Process(blank, assignment, self._memory, self._printed, self._heard, self._exited)

    def send(self, order: pb.Order) -> None:
        if self._process:
            self._process.send(order)

    async def end_process(self, grace_seconds: float = 0.0) -> None:
        """Ends the process on the controller's order, so its exit is not reported."""
        if process := self._process:
            self._process = None
            await process.end(grace_seconds)

    def _printed(self, data: bytes, console: int) -> None:
        self._journal.log_worker(self.number, data)
        self._journal.show_worker(console, _STORE_ECHO.sub(b"", data) if self._uses_api and console == STDERR else data)

    def _heard(self, report: pb.Report) -> None:
        report.rank, self._uses_api = self.number, True
        if report.HasField("injected"):
            self.injections.remove(report.injected)
            return
        if report.HasField("fault"):
            fault = report.fault
            self._log(f"{fault.kind} fault in step {fault.step}: {fault.message}\n{fault.details}")
        elif report.HasField("stuck"):
            self._log(f"the main thread did not stop; it is at\n{report.stuck.stack}")
        self._report(report)

    def _exited(self, code: int, stderr: list[str]) -> None:
        self._process = None
        fault = from_exit(code, stderr)
        fault.step = self._page.step
        if code and not fault.error_type:
            self._log(f"the process {fault.message}")
        self._report(pb.Report(rank=self.number, exited=pb.Exited(code=code, passed=self._page.passed, fault=fault)))

    def _log(self, text: str) -> None:
        self._journal.log_worker(self.number, f"rankguard: {text.rstrip()}\n".encode())


class _Process:
    def __init__(
        self,
        blank: Blank,
        assignment: pb.Assignment,
        memory: list[int],
        output: Callable[[bytes, int], None],
        heard: Callable[[pb.Report], None],
        exited: Callable[[int, list[str]], None],
    ) -> None:
        self._child, self._link = blank.child, blank.link
        self._heard, self._exited = heard, exited
        self._dismissed = False
        self._stdout = OutputPipe(lambda data: output(data, STDOUT))
        self._stderr = OutputPipe(lambda data: output(data, STDERR))
        writers = [self._stdout.writer_fd, self._stderr.writer_fd]
        self.send(assignment, writers + memory)
        for fd in writers:
            os.close(fd)
        self._frames = FrameBuffer(pb.Report)
        self._reader = Reader(self._link.fileno(), self._received)
        self._child.exit.add_done_callback(self._close)

    def send(self, message: pb.Order | pb.Assignment, fds: list[int] | None = None) -> None:
        with contextlib.suppress(OSError):  # it is dead or frozen, and the controller will learn either
            send_frame(self._link, message, fds or ())

    async def end(self, grace_seconds: float) -> None:
        self._dismissed = True
        if grace_seconds:
            self._child.send_signal(signal.SIGTERM)
            await asyncio.wait([self._child.exit], timeout=grace_seconds)
        self._child.send_signal(signal.SIGKILL)
        await self._child.wait()

    def _received(self, data: bytes) -> None:
        # What the worker printed before it reported must reach the console first.
        self._stdout.drain()
        self._stderr.drain()
        for report in self._frames.feed(data):
            self._heard(report)

    def _close(self, exit: asyncio.Future[int]) -> None:
        self._reader.stop()
        self._link.close()
        self._stdout.close()
        self._stderr.close()
        if not self._dismissed:
            self._exited(exit.result(), self._stderr.last_lines())
