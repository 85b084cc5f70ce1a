"""JAX's coordination service, which runs beside the workers so that any of them may die.

A client aborts its process when its connection to the service breaks. So each reaches it through a relay on its own
host, which keeps that to itself.
"""

import asyncio
import contextlib
import socket
import sys
from functools import partial

from rankguard.common.syscalls import spawn
from rankguard.launcher.config.options import Options
from rankguard.launcher.system.asyncio_tasks import AgentTasks
from rankguard.launcher.system.processes import ChildProcess, ProcessTree
from rankguard.launcher.workers.environment import shared_variables
from rankguard.proto import control_pb2 as pb

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 120.0
_CHUNK_BYTES = 1 << 16


class JaxCoordination:
    def __init__(self, options: Options, process_tree: ProcessTree, log_fd: int, tasks: AgentTasks) -> None:
        self._options = options
        self._process_tree = process_tree
        self._log_fd = log_fd
        self._tasks = tasks
        self._lock = asyncio.Lock()
        self._service: tuple[ChildProcess, socket.socket] | None = None  # its process, and our link to that
        self._relay: tuple[pb.Endpoint, asyncio.Server] | None = None

    async def answer(self, request: pb.CoordinatorRequest, address: str) -> pb.Coordinator:
        try:
            async with self._lock:
                if request.service.port:
                    address = _LOOPBACK
                    port = await self._relay_to(request.service)
                else:
                    port = await self._open(address)
        except (OSError, ValueError) as error:
            return pb.Coordinator(error=f"JAX's coordination service did not start ({error!r}); see scheduler.log")
        return pb.Coordinator(endpoint=pb.Endpoint(address=address, port=port))

    async def _open(self, address: str) -> int:
        """Opens a new service, and returns its port. The last one ends, since every rank has left it by now."""
        if not self._service or self._service[0].exit.done():
            self._service = self._spawn(address)
        process, link = self._service
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(link, b"\n")
        try:
            return int(await asyncio.wait_for(loop.sock_recv(link, _CHUNK_BYTES), _START_SECONDS))
        except (OSError, ValueError):
            process.kill()
            self._service = None
            raise

    def _spawn(self, address: str) -> tuple[ChildProcess, socket.socket]:
        options = self._options
        (ours, theirs) = socket.socketpair()
        command = [
            sys.executable,
            "-P",
            "-m",
            "rankguard.worker.frameworks.jax.coordination_service",
            address,
            str(options.layout.world_size),
        ]
        command += [str(int(number)) for number in options.shutdown.signals]
        environment = shared_variables(options) | {"TF_CPP_MIN_LOG_LEVEL": "2"}
        with theirs:
            pid = spawn(command, environment, {0: theirs.fileno(), 1: self._log_fd, 2: self._log_fd})
        ours.setblocking(False)
        return self._process_tree.adopt(pid), ours

    async def _relay_to(self, service: pb.Endpoint) -> int:
        if not self._relay or self._relay[0] != service:
            if self._relay:
                self._relay[1].close()
            self._relay = service, await asyncio.start_server(partial(self._note_client, service), _LOOPBACK, 0)
        return int(self._relay[1].sockets[0].getsockname()[1])

    def _note_client(self, service: pb.Endpoint, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.start(_relay(service, reader, writer))


async def _relay(service: pb.Endpoint, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
    """It ends only when the client closes."""
    with contextlib.closing(to_client), contextlib.suppress(OSError):
        from_service, to_service = await asyncio.open_connection(service.address, service.port)
        with contextlib.closing(to_service):
            answers = asyncio.create_task(_copy(from_service, to_client))
            try:
                await _copy(from_client, to_service)
            finally:
                answers.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            if not writer.is_closing():
                writer.write(data)
