"""Keeps the host's standby: decides whether it may run ahead, starts it, and hands it out or dismisses it."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import socket
from collections.abc import Callable, Iterable

import psutil

from rankguard.common.memory import available_memory
from rankguard.launcher.bootstrap.worker_main import LOCAL_RANK_MACRO
from rankguard.launcher.config.options import Options
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.logs.streams import EarlyOutput
from rankguard.launcher.system.asyncio_tasks import AgentTasks
from rankguard.launcher.system.oom import OomWatch
from rankguard.launcher.system.precedence import LowPrecedence
from rankguard.launcher.system.processes import ChildProcess, bind_threads
from rankguard.launcher.workers.environment import own_variable_names
from rankguard.launcher.workers.spawner import IdleProcess, Spawner
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import send_frame

# The memory that must be available, in resident sizes of the largest rank.
_ROOM_TO_START = 2.0
_ROOM_TO_STAY = 0.5


class StandbyKeeper:
    def __init__(self, spawner: Spawner, job_log: JobLog, oom: OomWatch, tasks: AgentTasks) -> None:
        self._spawner = spawner
        self._job_log = job_log
        self._oom = oom
        self._tasks = tasks
        self._idle: IdleProcess | None = None
        self._is_due = True  # false from its start until its use, so one that dies is not started over and over
        self._has_failed = False
        self._rank_bytes = 0
        self._memory_nodes: list[int] = []
        self._precedence: LowPrecedence | None = None

    @property
    def child(self) -> ChildProcess | None:
        idle = self._idle
        return idle.child if idle else None

    def start_if_missing(self, options: Options, assignment: Callable[[], pb.Assignment], pids: Iterable[int]) -> None:
        """`pids` are those of the host's ranks."""
        if self._is_due:
            self._is_due = False
            self._rank_bytes = max(map(_resident_bytes, pids), default=0)
            self._tasks.start(self._start(options, assignment()))

    def take(self, memory_nodes: list[int]) -> IdleProcess | None:
        """For a rank that is bound to those NUMA nodes. No process can bind another's threads to others."""
        idle = self._idle
        if idle is None:
            self._is_due = True
            return None
        if _is_ending(idle):
            self._note_end(idle)
            return None
        if self._precedence:
            if memory_nodes != self._memory_nodes:
                return None
            self._precedence.undo()
        self._forget()
        return idle

    def check_memory(self) -> None:
        if self._precedence and available_memory() < _ROOM_TO_STAY * self._rank_bytes:
            self._log("the standby is dismissed, since the host is short of memory")
            self.dismiss()

    def dismiss_if_ahead(self) -> None:
        if self._precedence:
            self.dismiss()

    def dismiss(self) -> None:
        if idle := self._idle:
            self._forget()
            idle.child.kill()
            idle.link.close()
            for stream in idle.output or ():
                os.close(stream.hand_over()[0])

    async def _start(self, options: Options, assignment: pb.Assignment) -> None:
        with contextlib.suppress(OSError):  # the job can do without
            idle = await self._spawner.make()
            self.dismiss()  # a recovery came meanwhile, and then another start
            self._is_due = False
            self._idle = idle
            if options.standby and not self._has_failed:
                if obstacle := self._obstacle(options):
                    self._log(f"the standby, process {idle.child.pid}, does not run ahead, since {obstacle}")
                else:
                    self._run_ahead(idle, options, assignment)
            self._tasks.start(self._watch(idle))

    def _obstacle(self, options: Options) -> str:
        if not options.task.python_arguments:
            return "the task is no script or module for this Python"
        if any(LOCAL_RANK_MACRO in word for word in options.task.command):
            return f"the script's arguments have {LOCAL_RANK_MACRO}"
        if options.environment.visible_devices:  # CUDA reads them in native code
            return "each rank has its own CUDA_VISIBLE_DEVICES"
        if available_memory() < _ROOM_TO_START * self._rank_bytes:
            return "the host has too little memory"
        return ""

    def _run_ahead(self, idle: IdleProcess, options: Options, assignment: pb.Assignment) -> None:
        # Libraries size their thread pools by the CPUs that they find.
        cpus, self._memory_nodes = options.bindings.of(0)
        bind_threads(idle.child.pid, cpus)
        assignment.preliminary = True
        assignment.rank_variables[:] = own_variable_names(options)
        assignment.memory_nodes[:] = self._memory_nodes
        output = (EarlyOutput(), EarlyOutput())
        self._idle = dataclasses.replace(idle, output=output)
        self._precedence = LowPrecedence(idle.child.pid)
        writers = [stream.writer_fd for stream in output]
        with contextlib.suppress(OSError):  # it is dead, and `_watch` sees that
            send_frame(idle.link, assignment, [*writers, self._job_log.scheduler_fd])
        for fd in writers:
            os.close(fd)

    async def _watch(self, idle: IdleProcess) -> None:
        code = await asyncio.shield(idle.child.exit)
        if self._idle and self._idle.child is idle.child:
            if code == -signal.SIGKILL:
                self._oom.confirms_kill()  # or the next rank that is killed would seem to have run out of memory
            self._note_end(idle)

    def _note_end(self, idle: IdleProcess) -> None:
        """Another follows only if this one ran ahead, and that one will not."""
        was_ahead = self._precedence is not None
        self.dismiss()
        self._is_due = was_ahead
        if was_ahead:
            self._has_failed = True
            self._log(f"the standby, process {idle.child.pid}, is gone; from now on, none runs ahead")

    def _forget(self) -> None:
        self._idle = None
        self._precedence = None
        self._is_due = True

    def _log(self, text: str) -> None:
        self._job_log.scheduler_log.write(f"{text}\n".encode())


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def _is_ending(idle: IdleProcess) -> bool:
    try:
        return not idle.link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
