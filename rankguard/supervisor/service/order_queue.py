"""The orders that wait for one agent's stream. They go out together, since gRPC's cost is by the message."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from rankguard.proto import control_pb2 as pb

_BATCH_BYTES = 1 << 20


class OrderQueue:
    def __init__(self) -> None:
        self._orders: deque[pb.Order] = deque()
        self._changed = asyncio.Event()
        self._is_closed = False
        self._is_idle = True  # since the last heartbeat

    def put(self, order: pb.Order) -> None:
        if not self._is_closed:
            self._orders.append(order)
            self._is_idle = False
            self._changed.set()

    def put_heartbeat(self) -> None:
        """Unless other orders have done its work."""
        if self._is_idle and not self._orders:
            self.put(pb.Order())
        self._is_idle = True

    def close(self) -> None:
        """The orders that wait still go out."""
        self._is_closed = True
        self._changed.set()

    async def messages(self) -> AsyncIterator[pb.Order]:
        while self._orders or not self._is_closed:
            if self._orders:
                yield self._take()
            else:
                self._changed.clear()
                await self._changed.wait()

    def _take(self) -> pb.Order:
        waiting = self._orders
        taken = [waiting.popleft()]
        size = taken[0].ByteSize() if waiting else 0
        while waiting and not (waiting[0].HasField("refusal") or taken[0].HasField("refusal")):
            size += waiting[0].ByteSize()
            if size > _BATCH_BYTES:
                break
            taken.append(waiting.popleft())
        return pb.Order(batch=pb.OrderBatch(orders=taken)) if len(taken) > 1 else taken[0]
