"""The gRPC server around the core: checks the token and the limits, feeds the core, and routes its orders."""

import asyncio
import gc
import hmac
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from rankguard.proto import control_pb2 as pb
from rankguard.proto import control_pb2_grpc
from rankguard.proto.addresses import STREAM_OPTIONS
from rankguard.proto.security.token import authorization
from rankguard.supervisor.core import Core
from rankguard.supervisor.handlers.command_queue import VERBS
from rankguard.supervisor.job.state_machine import JobState
from rankguard.supervisor.service.order_queue import OrderQueue
from rankguard.supervisor.service.stack_query import StackQuery

_TICK_SECONDS = 0.25
_TICKS_PER_HEARTBEAT = 4
_LONGEST_GAP_SECONDS = 0.5
_LONGEST_TURN_SECONDS = 0.05
_CLOSE_SECONDS = 5.0
MESSAGES_A_SECOND = 2000
COMMANDS_A_SECOND = 20
QUESTIONS_A_SECOND = 10
_BURST_SECONDS = 10
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # at the default, a large recovery walks over all ranks again and again
_SERVING = health_pb2.HealthCheckResponse.SERVING

Context = grpc.aio.ServicerContext[Any, Any]


class _RateLimit:
    """A token bucket."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._capacity = float(per_second * _BURST_SECONDS)
        self._tokens = self._capacity
        self._filled_at = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._filled_at) * self._per_second, self._capacity)
        self._filled_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


@dataclass(eq=False)
class _Stream:
    orders: OrderQueue = field(default_factory=OrderQueue)
    admitted: bool = False  # the core has had its Hello
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Controller:
    def __init__(self, accepted_keys: Sequence[str], on_order: Callable[[pb.Order], None] = lambda _: None) -> None:
        """A call must carry one of the keys. `on_order` sees every order."""
        self._accepted = list(map(authorization, accepted_keys))
        self._on_order = on_order
        self._core = Core()
        self._streams: dict[str, _Stream] = {}  # by agent
        self._command_ids = itertools.count()
        self._command_limit = _RateLimit(COMMANDS_A_SECOND)
        self._question_limit = _RateLimit(QUESTIONS_A_SECOND)
        self._stack_query = StackQuery(lambda order: self._route([order]))
        self._epoch = time.time()  # Unix time less the core's
        self._overview: pb.Overview | None = None
        self._answers: dict[int, asyncio.Future[pb.Answer]] = {}
        self._inbox: asyncio.Queue[tuple[str, pb.AgentMessage] | None] = asyncio.Queue()  # None is a tick
        # Without this option gRPC would share a port that another controller already listens on.
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0), *STREAM_OPTIONS])
        control_pb2_grpc.add_ControllerServicer_to_server(self, self._server)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    async def listen(self, endpoint: str, credentials: grpc.ServerCredentials) -> int:
        """Returns the port, which is a free one if the endpoint's is 0. Raises RuntimeError if it is taken."""
        port = self._server.add_secure_port(endpoint, credentials)
        await self._health.set(pb.DESCRIPTOR.services_by_name["Controller"].full_name, _SERVING)
        await self._server.start()
        return port

    async def run(self) -> None:
        """Decides until the job ends. An error in the core ends the process, and another takes over."""
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self._tick(0)
        now = last = yielded_at = time.monotonic()
        while self._core.job.state is not JobState.ENDED:
            if last - yielded_at > _LONGEST_TURN_SECONDS:  # a queue that is not empty never lets the streams run
                await asyncio.sleep(0)
                yielded_at = time.monotonic()
            event = await self._inbox.get()
            # A longer gap means that the job was suspended, which no deadline should count.
            now += min(time.monotonic() - last, _LONGEST_GAP_SECONDS)
            last = time.monotonic()
            if event is None:
                self._epoch = time.time() - now
                self._overview = None
                self._route(self._core.tick(now))
                continue
            sender, message = event
            if message.HasField("hello") and sender in self._streams:
                self._streams[sender].admitted = True
            self._route(self._core.handle(message, now, sender))

    async def close(self) -> None:
        """Agents hang up first. One that is still sending when its call ends loses the orders that it has not read."""
        await self._health.enter_graceful_shutdown()
        streams = [stream for stream in self._streams.values() if stream.admitted]
        if streams and self._core.job.state is JobState.ENDED:
            hang_ups = [asyncio.create_task(stream.closed.wait()) for stream in streams]
            await asyncio.wait(hang_ups, timeout=_CLOSE_SECONDS)
        for stream in self._streams.values():
            stream.orders.close()
        await self._server.stop(grace=_CLOSE_SECONDS)

    async def Attach(self, messages: AsyncIterator[pb.AgentMessage], context: Context) -> None:
        await self._check_token(context)
        first = await anext(messages, pb.AgentMessage())
        if not first.HasField("hello"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "start with a Hello")
        agent = first.hello.agent
        self._drop(agent)
        stream = _Stream()
        self._streams[agent] = stream
        stream.orders.put_heartbeat()
        self._inbox.put_nowait((agent, first))
        reader = asyncio.create_task(self._read(agent, stream, messages))
        try:
            async for order in stream.orders.messages():
                await context.write(order)
        finally:
            reader.cancel()
            stream.closed.set()
            if self._streams.get(agent) is stream:
                self._drop(agent)

    async def Operate(self, command: pb.Command, context: Context) -> pb.Answer:
        await self._check_token(context)
        if command.verb not in VERBS:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"the commands are {', '.join(VERBS)}")
        if not self._command_limit.take():
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"the limit is {COMMANDS_A_SECOND} commands a second"
            )
        command.id = next(self._command_ids)
        self._answers[command.id] = asyncio.get_running_loop().create_future()
        self._inbox.put_nowait(("", pb.AgentMessage(command=command)))
        try:
            return await self._answers[command.id]
        finally:
            del self._answers[command.id]

    async def Describe(self, question: pb.Question, context: Context) -> pb.Overview:
        await self._check_token(context)
        if not self._question_limit.take():
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"the limit is {QUESTIONS_A_SECOND} questions a second"
            )
        stacks = await self._stack_query.collect(self._core.job.outbox.assigned) if question.stacks else []
        overview = self._core.describe(self._epoch, question.most_ranks)
        overview.stacks.extend(stacks)
        return overview

    def serve_metrics(self, address: str, port: int) -> None:
        """Raises UsageError if it cannot."""
        from rankguard.supervisor.service.metrics import serve_metrics  # slow to load, and most jobs have no use for it

        serve_metrics(address, port, self._recent_overview)

    def _recent_overview(self) -> pb.Overview:
        """Made at most once a tick, however many ask."""
        self._overview = self._overview or self._core.describe(self._epoch)
        return self._overview

    async def _check_token(self, context: Context) -> None:
        offered = {name: str(value).encode() for name, value in context.invocation_metadata() or ()}
        if not any(hmac.compare_digest(offered.get(name, b""), value.encode()) for name, value in self._accepted):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

    async def _read(self, agent: str, stream: _Stream, messages: AsyncIterator[pb.AgentMessage]) -> None:
        limit = _RateLimit(MESSAGES_A_SECOND)
        try:
            async for message in messages:
                if not limit.take():
                    reason = f"the controller refused this host: the limit is {MESSAGES_A_SECOND} messages a second"
                    stream.orders.put(pb.Order(refusal=pb.Refusal(reason=reason, exit_code=1)))
                    return
                if (body := message.WhichOneof("body")) == "stacks":
                    self._stack_query.note(agent, message.stacks)
                elif self._streams.get(agent) is stream and body not in ("hello", "command"):
                    self._inbox.put_nowait((agent, message))
        finally:
            stream.orders.close()

    def _drop(self, agent: str) -> None:
        if stream := self._streams.pop(agent, None):
            stream.orders.close()
            self._inbox.put_nowait((agent, pb.AgentMessage(left=pb.Left(reason="has closed its connection"))))

    def _tick(self, count: int) -> None:
        self._inbox.put_nowait(None)
        if count % _TICKS_PER_HEARTBEAT == 0:
            for stream in self._streams.values():
                stream.orders.put_heartbeat()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, count + 1)

    def _route(self, orders: Iterable[pb.Order]) -> None:
        for order in orders:
            self._on_order(order)
            if order.HasField("answer"):
                if (answer := self._answers.get(order.answer.id)) and not answer.done():
                    answer.set_result(order.answer)
                continue
            for agents, share in self._core.deliveries(order):
                self._deliver(agents, share)

    def _deliver(self, agents: Sequence[str], order: pb.Order) -> None:
        is_refusal = order.HasField("refusal")
        for agent in agents or list(self._streams):
            if (stream := self._streams.get(agent)) and stream.admitted:
                stream.orders.put(order)
                if is_refusal:
                    self._streams.pop(agent).orders.close()
