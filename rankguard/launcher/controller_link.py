"""Starts the controller's process, and holds the agent's gRPC stream to it."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil

from rankguard.launcher.binding.plan import SCHEDULER
from rankguard.launcher.linux import bind_memory
from rankguard.launcher.options.resolve import Options
from rankguard.launcher.output.journal import Journal
from rankguard.launcher.processes import Family, spawn
from rankguard.proto import control_pb2 as pb
from rankguard.proto import control_pb2_grpc
from rankguard.proto.addresses import CHANNEL_OPTIONS
from rankguard.proto.token import TOKEN_VARIABLE, authorization

_START_SECONDS = 60.0


class ControllerLost(Exception):
    pass


async def start_controller(options: Options, token: str, family: Family, journal: Journal) -> str:
    """Returns the endpoint that it listens on."""
    lifeline, _kept_open_until_we_exit = os.pipe()
    port_reader, port_writer = os.pipe()
    fds = {0: lifeline, 1: port_writer, 2: journal.scheduler_fd}
    rendezvous = options.rendezvous
    # -P keeps the working folder off its import path.
    command = [sys.executable, "-P", "-m", "rankguard.supervisor", rendezvous.endpoint(rendezvous.controller_port)]
    command += [str(int(number)) for number in options.signals]
    with ThreadPoolExecutor(1) as starter:  # a memory policy belongs to one thread, and passes to its children
        if nodes := options.bindings.memory.get(SCHEDULER):
            starter.submit(bind_memory, nodes)
        pid = starter.submit(spawn, command, {**os.environ, TOKEN_VARIABLE: token}, fds).result()
    family.adopt(pid)
    if cpus := options.bindings.cpus.get(SCHEDULER):
        psutil.Process(pid).cpu_affinity(sorted(cpus))
    os.close(lifeline)
    os.close(port_writer)
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, os.fdopen(port_reader, "rb"))
    try:
        return rendezvous.endpoint(int(await asyncio.wait_for(lines.readline(), _START_SECONDS)))
    except (TimeoutError, ValueError):
        raise ControllerLost("the controller did not start") from None


class ControllerLink:
    def __init__(self) -> None:
        self._outbox: asyncio.Queue[pb.AgentMessage] = asyncio.Queue()

    def send(self, message: pb.AgentMessage) -> None:
        self._outbox.put_nowait(message)

    async def orders(self, endpoint: str, token: str) -> AsyncIterator[pb.Order]:
        """The controller's orders, up to its End."""
        async with grpc.aio.insecure_channel(endpoint, options=CHANNEL_OPTIONS) as channel:
            call = control_pb2_grpc.ControllerStub(channel).Attach(self._messages(), metadata=[authorization(token)])
            try:
                async for order in call:
                    yield order
                    if order.HasField("end"):
                        return
            except grpc.aio.AioRpcError as error:
                raise ControllerLost(f"the controller is gone ({error.code().name})") from None
        raise ControllerLost("the controller closed its stream")

    async def _messages(self) -> AsyncIterator[pb.AgentMessage]:
        while True:
            yield await self._outbox.get()
