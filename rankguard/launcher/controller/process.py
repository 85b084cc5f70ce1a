"""The controller's process, on the host that runs it."""

import asyncio
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import psutil

from rankguard.common.syscalls import spawn
from rankguard.launcher.config.options import SCHEDULER, Options
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.system.linux import bind_memory
from rankguard.launcher.system.processes import ChildProcess, ProcessTree
from rankguard.proto.addresses import METRICS_ADDR, METRICS_PORT, endpoint_of
from rankguard.proto.security.keys import KEYS_VARIABLE, Keys
from rankguard.proto.security.token import TOKEN_VARIABLE

_START_SECONDS = 60.0
_MAX_STARTS = 10
_WITHIN_SECONDS = 30.0


class ControllerProcess:
    def __init__(self, options: Options, token: str, keys: Keys, process_tree: ProcessTree, log_fd: int) -> None:
        self.has_run = False
        self.metrics_problem = ""  # of the last that was started
        self._options = options
        self._token = token
        self._keys = keys
        self._process_tree = process_tree
        self._log_fd = log_fd
        self._child: ChildProcess | None = None
        # The controller exits when this pipe closes.
        self._parent_pipe, self._kept_open_until_we_exit = os.pipe()
        self._starts: deque[float] = deque(maxlen=_MAX_STARTS)

    @property
    def runs(self) -> bool:
        return self._child is not None and not self._child.exit.done()

    async def start(self, address: str, port: int) -> int | None:
        """Returns the port that it listens on, or None if it could not."""
        self._options.rendezvous.tls.check_can_serve()
        if len(self._starts) == _MAX_STARTS and time.monotonic() - self._starts[0] < _WITHIN_SECONDS:
            how = "keeps dying" if self.has_run else f"cannot listen on {endpoint_of(address, port)}"
            raise HostLeaving(1, f"the controller {how}")
        self._starts.append(time.monotonic())
        port_reader, port_writer = os.pipe()
        self._child = self._spawn(endpoint_of(address, port), port_writer)
        os.close(port_writer)
        lines = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(lines)
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(port_reader, "rb"))
        try:
            line = await asyncio.wait_for(lines.readline(), _START_SECONDS)
            number, _, self.metrics_problem = os.fsdecode(line).strip().partition(" ")
            port = int(number)
        except (TimeoutError, ValueError):
            await self.kill()
            return None
        finally:
            pipe.close()
        self.has_run = True
        return port

    async def kill(self) -> None:
        if self._child:
            self._child.kill()
            await self.ended()

    async def ended(self, seconds: float | None = None) -> None:
        if self._child:
            await asyncio.wait([self._child.exit], timeout=seconds)

    def _spawn(self, endpoint: str, port_writer: int) -> ChildProcess:
        options = self._options
        tls = self._options.rendezvous.tls
        command = [sys.executable, "-P", "-m", "rankguard.supervisor"]  # -P keeps the working folder off its path
        command += [
            endpoint,
            str(tls.certificate or ""),
            str(tls.key or ""),
            *(str(int(n)) for n in options.shutdown.signals),
        ]
        fds = {0: self._parent_pipe, 1: port_writer, 2: self._log_fd}
        address, port = options.metrics or ("", "")
        variables = {**os.environ, TOKEN_VARIABLE: self._token, METRICS_ADDR: address, METRICS_PORT: str(port)}
        variables[KEYS_VARIABLE] = self._keys.to_json()
        with ThreadPoolExecutor(1) as starter:  # a memory policy belongs to one thread, and passes to its children
            if nodes := options.bindings.memory.get(SCHEDULER):
                starter.submit(bind_memory, nodes)
            pid = starter.submit(spawn, command, variables, fds).result()
        child = self._process_tree.adopt(pid)
        if cpus := options.bindings.cpus.get(SCHEDULER):
            psutil.Process(pid).cpu_affinity(sorted(cpus))
        return child
