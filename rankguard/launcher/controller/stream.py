"""One gRPC stream to the controller. Threads serve it, so that a busy agent still shows that its host is alive."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

import grpc

from rankguard.proto import control_pb2 as pb
from rankguard.proto.control_pb2_grpc import ControllerStub
from rankguard.proto.security.token import authorization

_HEARTBEAT_AFTER = 1.2  # times the interval between two reports
_FLUSH_SECONDS = 1.0


class HostLeaving(Exception):
    """This host leaves the job, without the controller's order to end."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


class StreamDown(Exception):
    def __init__(self, why: str, code: grpc.StatusCode | None = None) -> None:
        super().__init__(why)
        self.code = code


def orders_in(message: pb.Order) -> Sequence[pb.Order]:
    return message.batch.orders or [message]


class ControllerStream:
    def __init__(
        self, channel: grpc.Channel, call_key: str, greeting: list[pb.AgentMessage], report_seconds: Callable[[], float]
    ) -> None:
        self._report_seconds = report_seconds
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[pb.Order | StreamDown] = asyncio.Queue()
        self._outbox: queue.SimpleQueue[pb.AgentMessage | None] = queue.SimpleQueue()
        self._closed = asyncio.Event()
        self._call = ControllerStub(channel).Attach(self._messages(greeting), metadata=[authorization(call_key)])
        threading.Thread(target=self._listen, name="rankguard-stream", daemon=True).start()

    def send(self, message: pb.AgentMessage) -> None:
        self._outbox.put(message)

    async def receive(self, seconds: int) -> pb.Order:
        """Seconds are counted one by one, so that a suspended job does not take its own sleep for silence."""
        for _ in range(seconds):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    if isinstance(order := await self._inbox.get(), StreamDown):
                        raise order
                    return order
        raise StreamDown(f"no word for {seconds} s", grpc.StatusCode.DEADLINE_EXCEEDED)

    async def flush(self) -> None:
        """Nothing can be sent after it."""
        self._outbox.put(None)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), _FLUSH_SECONDS)

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()

    def _messages(self, greeting: list[pb.AgentMessage]) -> Iterator[pb.AgentMessage]:
        yield from greeting
        while True:
            try:
                if (message := self._outbox.get(timeout=_HEARTBEAT_AFTER * self._report_seconds())) is None:
                    return
            except queue.Empty:
                message = pb.AgentMessage()
            yield message

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            try:
                for message in self._call:
                    for order in orders_in(message):
                        self._loop.call_soon_threadsafe(self._inbox.put_nowait, order)
                down = StreamDown("it closed the connection")
            except grpc.RpcError as error:
                down = StreamDown(error.details() or "", error.code())
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, down)
            self._loop.call_soon_threadsafe(self._closed.set)
