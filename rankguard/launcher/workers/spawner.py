"""Makes idle worker processes, which wait for their rank: forked from the fork server, or fresh."""

import asyncio
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from rankguard.common.syscalls import spawn
from rankguard.errors import UsageError
from rankguard.launcher.bootstrap import worker_main
from rankguard.launcher.bootstrap.runner import bootstrap_command
from rankguard.launcher.config.options import Options
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.logs.streams import EarlyOutput
from rankguard.launcher.system.processes import ChildProcess, ProcessTree
from rankguard.launcher.workers.environment import own_variable_names, shared_variables
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import FrameBuffer, send_frame


@dataclass(frozen=True)
class IdleProcess:
    child: ChildProcess
    link: socket.socket
    output: tuple[EarlyOutput, EarlyOutput] | None = None  # stdout and stderr, if it runs the script already


class Spawner:
    def __init__(self, options: Options, process_tree: ProcessTree, job_log: JobLog) -> None:
        self._options = options
        self._process_tree = process_tree
        self._job_log = job_log
        self._environment = shared_variables(options)
        for name in own_variable_names(options):  # a library that copies all variables would seem to need a rank
            self._environment.pop(name, None)
        self._lock = asyncio.Lock()
        self._preloaded: set[str] = set()
        self._fork_server: socket.socket | None = None
        self._forks = self._can_fork()
        if self._forks:
            self._start_fork_server()

    async def make(self) -> IdleProcess:
        async with self._lock:
            ours, theirs = socket.socketpair()
            with theirs:
                self._process_tree.fork_under_way = True
                reply = await self._ask(pb.ForkServerRequest(fork=pb.Fork()), theirs.fileno())
                self._process_tree.fork_under_way = False
            if reply and reply.pid:
                return IdleProcess(self._process_tree.adopt(reply.pid), ours)
            ours.close()
            if reply and reply.cold_start:
                self.stop_forking(reply.cold_start)
                self._close_fork_server()  # it holds a device open
            elif reply:
                raise UsageError(reply.error)
            return self._start("worker_main", dict.fromkeys((1, 2), self._job_log.scheduler_fd))

    async def preload(self, modules: Iterable[str]) -> None:
        """Has the fork server import what a worker did, so that a replacement need not."""
        if new := [name for name in modules if name not in self._preloaded]:
            self._preloaded.update(new)
            async with self._lock:
                await self._ask(pb.ForkServerRequest(import_modules=pb.Modules(names=new)))

    async def kill_strays(self) -> None:
        async with self._lock:  # a worker that is being forked would look like one
            await asyncio.to_thread(self._process_tree.kill_strays)

    def stop_forking(self, reason: str) -> None:
        """From now on, every worker is a fresh interpreter."""
        if self._forks:
            self._forks = False
            self._warn_of_fresh_starts(reason)

    def _can_fork(self) -> bool:
        options = self._options
        scan = self._options.scan
        if options.preload is None or not options.task.python_arguments:
            return False
        if not (scan.needs_framework or options.preload):
            return False
        if scan.why_not_forked:
            self._warn_of_fresh_starts(scan.why_not_forked)
            return False
        # Left to itself, OpenMP sizes its pool by the CPUs that it has when it loads.
        return "OMP_NUM_THREADS" in self._environment or not options.bindings.cpus

    def _warn_of_fresh_starts(self, reason: str) -> None:
        self._job_log.warn(f"workers start as fresh interpreters, which is slower: {reason}")

    def _start_fork_server(self) -> None:
        options = self._options
        # Python notes at its start whether its streams can seek, and a worker's are pipes.
        reader, writer = os.pipe()
        self._fork_server = self._start(
            "fork_server", {1: writer, 2: writer, worker_main.LOG_FD: self._job_log.scheduler_fd}
        ).link
        os.close(reader)
        os.close(writer)
        preload = pb.Preload(
            modules=options.preload,
            frameworks=options.scan.frameworks,
            compiler=not options.scan.tunes_compiler,
            presets=options.scan.presets,
            libraries=options.scan.libraries,
            later_libraries=options.scan.later_libraries,
            rank_variables=own_variable_names(options),
        )
        send_frame(self._fork_server, preload)
        self._fork_server.setblocking(False)

    async def _ask(self, request: pb.ForkServerRequest, *fds: int) -> pb.ForkServerReply | None:
        """None if there is no fork server."""
        if self._fork_server is None:
            return None
        frames = FrameBuffer(pb.ForkServerReply)
        try:
            if self._forks:
                send_frame(self._fork_server, request, fds)
                while data := await asyncio.get_running_loop().sock_recv(self._fork_server, 4096):
                    for reply in frames.feed(data):
                        return reply
        except OSError:
            pass
        self._close_fork_server()
        self.stop_forking("the fork server is gone")
        return None

    def _close_fork_server(self) -> None:
        if self._fork_server:
            self._fork_server.close()
        self._fork_server = None

    def _start(self, module: str, fds: dict[int, int]) -> IdleProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            command = bootstrap_command(module, self._options.task.command)
            fds = fds | {worker_main.AGENT_FD: theirs.fileno()}
            return IdleProcess(self._process_tree.adopt(spawn(command, self._environment, fds)), ours)
