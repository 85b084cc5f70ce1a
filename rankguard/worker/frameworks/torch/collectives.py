"""Shows the collectives of the set-up to a record, which notes their results or supplies them."""

import contextlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankguard.common.redirection import Redirection
from rankguard.common.replacing import replacing
from rankguard.state.format.device_buffer import Raw
from rankguard.worker.frameworks.interface import CollectiveHandler, Effect
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.tensors import host_tensors

_EFFECTS = {
    "barrier": Effect.NONE,
    "monitored_barrier_": Effect.NONE,
    "send": Effect.NONE,
    "broadcast_": Effect.OFTEN_UNCHANGED,
    "recv_": Effect.UNRECORDABLE,
    "recv_any_source_": Effect.UNRECORDABLE,
}
_WRAPPING = DistributedDataParallel.__init__.__code__


class TorchCollective:
    def __init__(self, call: private.Collective) -> None:
        self.name = call.name
        self.effect = _EFFECTS.get(call.name, Effect.WRITES)
        self.result: Any = None
        self._call = call
        self._outputs: list[torch.Tensor] = private.tree_leaves(call.arguments[0])
        if self.effect is Effect.OFTEN_UNCHANGED and self._outputs[0].dtype == torch.uint8:  # as of pickled objects
            self.effect = Effect.WRITES
        if any(tensor.layout != torch.strided for tensor in self._outputs):
            self.effect = Effect.UNRECORDABLE

    def run(self) -> None:
        self.result = self._call.run()

    def wait(self) -> None:
        self._call.work_in(self.result).wait()

    def skip(self) -> None:
        self.result = self._call.skip()

    def sizes(self) -> list[int]:
        return [tensor.nbytes for tensor in self._outputs]

    def read(self) -> list[Raw]:
        converted = (host_tensors().to_raw(tensor.detach().contiguous()) for tensor in self._outputs)
        return [cast(Raw, data) for _, data in filter(None, converted)]

    def write(self, index: int, data: Raw) -> None:
        tensor = self._outputs[index]
        if len(data):
            tensor.detach().copy_(torch.from_numpy(data).view(tensor.dtype).view(tensor.shape))

    def guess(self) -> bool:
        """DDP's constructor compares the ranks' models, and hands out rank 0's. Most often they are all the same."""
        if not any(frame.f_code is _WRAPPING for frame, _ in traceback.walk_stack(sys._getframe())):
            return False
        if self.name == "allgather_":
            (own,) = self._call.arguments[1]
            for tensor in self._outputs:
                tensor.copy_(own)
        return True


class Interceptor:
    """A process has one. Only what it intercepts costs anything."""

    def __init__(self, is_capturing: Callable[[], bool]) -> None:
        self.sends_and_receives = 0
        self.waits = 0  # an update may wait for a collective that began before its vote, and that is aborted
        self._is_capturing = is_capturing
        self._handler: CollectiveHandler | None = None
        self._counted: tuple[str, ...] = ()

    def counting_sends_and_receives(self) -> contextlib.AbstractContextManager[None]:
        self._counted = private.SENDS_AND_RECEIVES
        return private.intercepting_collectives(self._counted, self._count)

    def counting_waits(self) -> contextlib.AbstractContextManager[None]:
        wait = dist.Work.wait

        def count_and_wait(*args: Any, **kwargs: Any) -> Any:
            self.waits += 1
            return wait(*args, **kwargs)

        return replacing(dist.Work, wait=count_and_wait)

    @contextlib.contextmanager
    def intercepting(self, handler: CollectiveHandler) -> Iterator[None]:
        names = [name for name in private.COLLECTIVES + private.SENDS_AND_RECEIVES if name not in self._counted]
        with replacing(self, _handler=handler), private.intercepting_collectives(names, self._handle):
            yield

    def _count(self, call: private.Collective) -> Any:
        self.sends_and_receives += 1
        return self._handle(call)

    def _handle(self, call: private.Collective) -> Any:
        if not self._handler:
            return call.run()
        collective = TorchCollective(call)
        if self._is_capturing():  # it has no result yet, and must be in the graph
            collective.effect = Effect.UNRECORDABLE
        self._handler(collective)
        return collective.result


@contextlib.contextmanager
def receiving_own_objects() -> Iterator[None]:
    """torch leaves the objects of a broadcast's source as they are. Here it gets the recorded ones too."""
    is_on = True

    def receive(broadcast: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(broadcast).bind(*args, **kwargs).arguments
        group = call.get("group")
        own = dist.get_rank(group)  # a standby waits here, and this block ends meanwhile
        if not is_on:
            inspect.unwrap(dist.broadcast_object_list)(**call)
        elif own >= 0:
            broadcast(**call | {"src": None, "group_src": (own + 1) % dist.get_world_size(group)})

    try:
        with Redirection(dist.broadcast_object_list, receive):
            yield
    finally:
        is_on = False
