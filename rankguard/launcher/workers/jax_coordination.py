"""JAX's coordination service, which runs beside the workers so that any of them may die.

A client aborts its process when its connection to the service breaks. So each reaches it through a relay on its own
host, which keeps that to itself.
"""

import asyncio
import contextlib
import socket
import sys
from functools import partial

from rankguard.launcher.config.options import Options
from rankguard.launcher.system.processes import Child, ProcessTree, spawn
from rankguard.launcher.system.tasks import Tasks
from rankguard.launcher.workers.environment import shared_variables
from rankguard.proto import control_pb2 as pb

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 120.0
_CHUNK_BYTES = 1 << 16


class Coordination:
    def __init__(self, options: Options, process_tree: ProcessTree, log_fd: int, tasks: Tasks) -> None:
        self._options, self._process_tree, self._log_fd, self._tasks = options, process_tree, log_fd, tasks
        self._turn = asyncio.Lock()
        self._service: tuple[Child, socket.socket] | None = None
        self._relay: tuple[pb.Endpoint, asyncio.Server] | None = None

    async def answer(self, request: pb.CoordinatorRequest, address: str) -> pb.Coordinator:
        try:
            async with self._turn:
                address = _LOOPBACK if request.service.port else address
                port = await (self._relay_to(request.service) if request.service.port else self._open(address))
        except (OSError, ValueError) as error:
            return pb.Coordinator(error=f"JAX's coordination service did not start ({error!r}); see scheduler.log")
        return pb.Coordinator(endpoint=pb.Endpoint(address=address, port=port))

    async def _open(self, address: str) -> int:
        """The last one ends: every rank has left it by now."""
        if not self._service or self._service[0].exit.done():
            self._service = self._spawn(address)
        loop, line = asyncio.get_running_loop(), self._service[1]
        await loop.sock_sendall(line, b"\n")
        try:
            return int(await asyncio.wait_for(loop.sock_recv(line, _CHUNK_BYTES), _START_SECONDS))
        except (OSError, ValueError):
            self._service[0].kill()
            self._service = None
            raise

    def _spawn(self, address: str) -> tuple[Child, socket.socket]:
        options, (ours, theirs) = self._options, socket.socketpair()
        command = [
            sys.executable,
            "-P",
            "-m",
            "rankguard.worker.frameworks.jax.coordination_service",
            address,
            str(options.layout.world_size),
        ]
        command += [str(int(number)) for number in options.signals]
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
            answers = asyncio.create_task(_pump(from_service, to_client))
            try:
                await _pump(from_client, to_service)
            finally:
                answers.cancel()


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            if not writer.is_closing():
                writer.write(data)
