"""One rank on this host: the memory that outlives its processes, and its current process."""

import asyncio
import ctypes
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from rankguard.common.syscalls import memfd_create
from rankguard.errors import UsageError
from rankguard.faults import exits
from rankguard.faults.classify import may_come_from_elsewhere
from rankguard.faults.phrases import error_signature
from rankguard.launcher.config.options import Options
from rankguard.launcher.logs.console import STDERR, STDOUT
from rankguard.launcher.logs.error_file import ErrorRecord, read_record
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.logs.worker_output import OutputPipe
from rankguard.launcher.system.oom import OomWatch
from rankguard.launcher.system.processes import ChildProcess, bind_threads, kill_all, session_members
from rankguard.launcher.workers.environment import own_variables
from rankguard.launcher.workers.process import WorkerProcess
from rankguard.launcher.workers.spawner import IdleProcess
from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.state.memory.files import ArenaFiles, FileLimitError, file_limit, new_local_buffer_files

_RECENT_OUTPUT_SECONDS = 10.0  # what a process printed before that is not why it ended
_LEFTOVER_SECONDS = 0.05  # the search for a dead worker's children must not delay the news of its death
_SIGNAL_SPREAD_SECONDS = 0.2
_LINGER_SECONDS = 10.0
_DYING_SECONDS = 60.0  # for a large process to give its memory back, and for its parent to fail over that


class LocalRank:
    def __init__(
        self,
        number: int,
        options: Options,
        job_log: JobLog,
        oom: OomWatch,
        arena_files: ArenaFiles,
        report: Callable[[pb.Report], None],
    ) -> None:
        self.number = number
        self.injections = [i for i in options.injections if i.rank == number]  # those that have not occurred yet
        self._options = options
        self._job_log = job_log
        self._oom = oom
        self._report = report
        # Anonymous memory: nothing is left behind, however the job ends, and /dev/shm's size is no limit.
        self._page_fd = memfd_create("rankguard-page")
        self.handover_fd = memfd_create("rankguard-handover")
        self._setup_record_fd = memfd_create("rankguard-setup-record")
        self.local_buffer_fds = new_local_buffer_files()
        if ctypes.sizeof(StatusPage) > file_limit():
            raise UsageError(str(FileLimitError(ctypes.sizeof(StatusPage))))
        self.page = StatusPage.mapped(self._page_fd)
        agents_end, self._arena_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
        agents_end.setblocking(False)
        asyncio.get_running_loop().add_reader(agents_end, arena_files.answer, agents_end)
        self._steps_reported = 0
        self._steps_before_recovery = 0
        self._error_file = Path()
        self._warned_of_lingering = False
        self._process: WorkerProcess | None = None
        self._killed_for_memory_at = -math.inf  # its process, or one that this has started
        self._steps_before_kill = 0

    @property
    def child(self) -> ChildProcess | None:
        process = self._process  # other threads ask too
        return process.child if process else None

    @property
    def supervised(self) -> bool:
        """Whether its current or last process has called a resilient function."""
        return bool(self.page.claimed)

    @property
    def is_training(self) -> bool:
        """Whether it has finished a step since its start and since the last recovery."""
        return bool(self._process) and self.page.recorded > self._steps_before_recovery

    @property
    def in_debugger(self) -> bool:
        """The process may be a loader's worker, which can be killed at its prompt while the rank lives on."""
        pid = self.page.debugged_process
        if pid and not (self._process and psutil.pid_exists(pid)):
            self.page.debugged_process = 0
        return bool(self.page.debugged_process)

    def note_recovery(self) -> None:
        self._steps_before_recovery = self.page.recorded

    def note_kill_for_memory(self) -> None:
        self._killed_for_memory_at = time.monotonic()
        self._steps_before_kill = self.page.recorded

    @property
    def _was_killed_for_memory(self) -> bool:
        """A rank that has lost only a child may have got over it."""
        has_gone_on = self.page.recorded > self._steps_before_kill + 1
        return time.monotonic() - self._killed_for_memory_at < _DYING_SECONDS and not has_gone_on

    def health(self) -> pb.Health:
        health, self._steps_reported = self.page.health(self.number, self._steps_reported)
        health.seconds_since_progress = max(0.0, time.monotonic() - self.page.progressed_at)
        health.in_debugger = self.in_debugger
        return health

    def start(self, idle: IdleProcess, assignment: pb.Assignment, start: pb.Start) -> None:
        options = self._options
        number = self.number
        assignment.local_rank = options.layout.local_rank(number)
        folder = self._job_log.attempt_folder(start.restart_count, assignment.local_rank)
        self._error_file = folder / "error.json"
        self._job_log.disk.change(self._error_file.unlink)
        variables = own_variables(options, number, start, self._error_file)
        assignment.environment.update({name: os.fsencode(value) for name, value in variables.items()})
        assignment.injections.extend(self.injections)
        cpus, memory_nodes = options.bindings.of(assignment.local_rank)
        assignment.memory_nodes[:] = memory_nodes
        bind_threads(idle.child.pid, cpus)
        self.note_recovery()
        self.page.phase = pb.SETUP
        self.page.claimed = 0
        self.page.terminating = 0
        self.page.declared_timeout = 0
        self.page.debugged_process = 0
        self._report(pb.Report(rank=number, started=pb.Started(pid=idle.child.pid, passed=self.page.passed)))
        stdout, stderr = (
            OutputPipe(
                stream, number, folder, options, self._job_log, lambda: self.supervised, lambda: self.in_debugger
            )
            for stream in (STDOUT, STDERR)
        )
        self._process = WorkerProcess(idle, stdout, stderr, self._on_report)
        memory = [self._page_fd, self.handover_fd, self._setup_record_fd, self._arena_link.fileno()]
        self._process.begin(assignment, [*memory, *self.local_buffer_fds])
        self._killed_for_memory_at = -math.inf
        self._warned_of_lingering = False

    def send(self, order: pb.Order) -> None:
        if self._process:
            self._process.send(order)

    async def watch_exit(self, job_signalled: Callable[[], bool]) -> None:
        """Waits for the process that was just started to end, unless it is dismissed first."""
        process = self._process
        if process is None:
            return
        code = await asyncio.shield(process.child.exit)
        if code and (-code in self._options.shutdown.signals or code - 128 in self._options.shutdown.signals):
            # A scheduler signals every process. A shell script dies of that at once, and its Python may want to save.
            await asyncio.sleep(_SIGNAL_SPREAD_SECONDS)
            if job_signalled():
                return
        if not process.dismissed:
            process.close()
            self._exited(process, code)
            await asyncio.sleep(_LEFTOVER_SECONDS)
            await asyncio.to_thread(kill_all, lambda: session_members([process.child]))

    def tick(self) -> None:
        """Call it a few times a second."""
        if process := self._process:
            process.stdout.show_unfinished()
            process.stderr.show_unfinished()
            if process.stderr.crashed_for() > _LINGER_SECONDS and not self._warned_of_lingering:
                self._warned_of_lingering = True
                fault = exits.from_last_output(*process.last_lines())
                self._job_log.warn(
                    f"rank {self.number} has not exited {_LINGER_SECONDS:.0f} s after an uncaught exception; a thread "
                    f"or an exit handler may be keeping it: {fault.message if fault else 'see its log'}"
                )

    def is_failing_like(self, exited: pb.Exited) -> bool:
        if not (self._process and exited.code > 0 and exited.fault.details):
            return False
        self._process.drain()
        fault = exits.from_exit(exited.code, *self._process.last_lines(_RECENT_OUTPUT_SECONDS))
        return error_signature(fault) == error_signature(exited.fault)

    def record(self) -> ErrorRecord | None:
        return self._job_log.disk.read(partial(read_record, self._error_file))

    def failing(self) -> pb.Fault | None:
        """The exception that a living process has just recorded or printed, as it would on its way out."""
        if record := self.record():
            return record.fault
        if not self._process:
            return None
        self._process.drain()
        return exits.from_last_output(*self._process.last_lines(_RECENT_OUTPUT_SECONDS))

    def dismiss(self) -> WorkerProcess | None:
        """The process is to end on the controller's order, so its exit is not reported."""
        process = self._process
        self._process = None
        if process:
            process.dismissed = True
            self.page.terminating = True
        return process

    def _on_report(self, report: pb.Report) -> None:
        report.rank = self.number
        if report.HasField("injected"):
            self.injections.remove(report.injected)
            return
        fault = report.fault
        where = f"step {fault.step}" if self.page.commit_index else "the resilient function"
        if may_come_from_elsewhere(fault):  # the controller adds the traceback, if it blames this rank
            self._log(f"{where} was cut short: {fault.message}")
        elif report.HasField("fault"):
            self._log(f"{fault.kind} fault in {where}: {fault.message}\n{fault.details}")
        elif report.HasField("stuck") and not report.stuck.as_planned:
            self._log(f"the main thread did not stop; it is at\n{report.stuck.stack}")
        self._report(report)

    def _exited(self, process: WorkerProcess, code: int) -> None:
        self._process = None
        stderr, stdout = process.last_lines(_RECENT_OUTPUT_SECONDS)
        if code > 0 and not (stderr or stdout):  # it may have been slow to leave
            stderr, stdout = process.last_lines()
        if code and self._was_killed_for_memory:
            fault = exits.ended_before_memory_limit()
        elif exits.fatal_signal(code) == signal.SIGKILL and self._oom.confirms_kill():
            fault = exits.out_of_memory()
        elif code and (record := self.record()):
            fault = record.fault
        else:
            fault = exits.from_exit(code, stderr, stdout)
        fault.step = self.page.step
        if code and not fault.error_type:
            self._log(f"the process {fault.message}")
        self._report(pb.Report(rank=self.number, exited=pb.Exited(code=code, passed=self.page.passed, fault=fault)))

    def _log(self, text: str) -> None:
        self._job_log.tell_rank_log(self.number, text)
