"""The gRPC server around the core: checks the token, feeds the core, and routes its orders to agents."""

import asyncio
import hmac
import itertools
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

from rankguard.proto import control_pb2 as pb
from rankguard.proto import control_pb2_grpc
from rankguard.proto.token import authorization
from rankguard.supervisor.core import Core
from rankguard.supervisor.desk import VERBS

_TICK_SECONDS = 0.25
_LONGEST_GAP_SECONDS = 0.5

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(eq=False)
class _Agent:
    ranks: frozenset[int]
    outbox: asyncio.Queue[pb.Order] = field(default_factory=asyncio.Queue)


class Controller:
    def __init__(self, token: str) -> None:
        self._key, self._secret = authorization(token)
        self._core = Core()
        self._agents: list[_Agent] = []
        self._command_ids = itertools.count()
        self._answers: dict[int, asyncio.Future[pb.Answer]] = {}
        self._inbox: asyncio.Queue[pb.AgentMessage | None] = asyncio.Queue()  # None is a tick
        # Without this option gRPC would share a port that another controller already listens on.
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        control_pb2_grpc.add_ControllerServicer_to_server(self, self._server)

    async def listen(self, endpoint: str) -> int:
        """Returns the port, which is a free one if the endpoint's is 0."""
        port = self._server.add_insecure_port(endpoint)
        await self._server.start()
        return port

    async def run(self) -> None:
        """Decides until cancelled. An error in the core ends the process, which agents notice."""
        self._tick()
        now = last = time.monotonic()
        try:
            while True:
                message = await self._inbox.get()
                # A longer gap means that the job was suspended, which no deadline should count.
                now, last = now + min(time.monotonic() - last, _LONGEST_GAP_SECONDS), time.monotonic()
                self._route(self._core.tick(now) if message is None else self._core.handle(message, now))
        finally:
            await self._server.stop(grace=None)

    async def Attach(self, messages: AsyncIterator[pb.AgentMessage], context: Context) -> None:
        await self._check_token(context)
        first = await anext(messages, pb.AgentMessage())
        agent = _Agent(frozenset(first.hello.ranks))
        if not agent.ranks or any(agent.ranks & other.ranks for other in self._agents):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "start with a Hello that claims free ranks")
        self._agents.append(agent)
        self._inbox.put_nowait(first)
        writer = asyncio.create_task(self._write(agent, context))
        try:
            async for message in messages:
                self._inbox.put_nowait(message)
        finally:
            writer.cancel()

    async def Operate(self, command: pb.Command, context: Context) -> pb.Answer:
        await self._check_token(context)
        if command.verb not in VERBS:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the commands are {', '.join(VERBS)}")
        command.id = next(self._command_ids)
        self._answers[command.id] = asyncio.get_running_loop().create_future()
        self._inbox.put_nowait(pb.AgentMessage(command=command))
        try:
            return await self._answers[command.id]
        finally:
            del self._answers[command.id]

    async def _check_token(self, context: Context) -> None:
        offered = next((value for key, value in context.invocation_metadata() or () if key == self._key), "")
        if not hmac.compare_digest(str(offered).encode(), self._secret.encode()):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

    @staticmethod
    async def _write(agent: _Agent, context: Context) -> None:
        while True:
            await context.write(await agent.outbox.get())

    def _tick(self) -> None:
        self._inbox.put_nowait(None)
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _route(self, orders: Iterable[pb.Order]) -> None:
        for order in orders:
            if order.HasField("answer"):
                if (answer := self._answers.get(order.answer.id)) and not answer.done():
                    answer.set_result(order.answer)
                continue
            for agent in self._agents:
                if not order.ranks or not agent.ranks.isdisjoint(order.ranks):
                    agent.outbox.put_nowait(order)
