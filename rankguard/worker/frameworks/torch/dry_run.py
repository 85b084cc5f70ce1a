"""What stands in for torch.distributed's functions in a dry run. Each gets the function that it replaces."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankguard.worker.frameworks.torch import private

_forward: Callable[..., Any] = DistributedDataParallel.forward


def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    rank = given["rank"] if given.get("rank", -1) >= 0 else int(os.environ["RANK"])
    size = given["world_size"] if given.get("world_size", -1) >= 0 else int(os.environ["WORLD_SIZE"])
    DistributedDataParallel.forward = _forward_with_a_hook  # type: ignore[method-assign]
    original(private.fake_backend(), store=dist.HashStore(), rank=rank, world_size=size)


def new_group(original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    for name in ("backend", "pg_options", "device_id"):  # a group takes the world's backend unless told otherwise
        given.pop(name, None)
    return original(**given)


def broadcast_object_list(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Leaves the list as it is. The real one would unpickle memory that no peer has filled."""


def _forward_with_a_hook(self: DistributedDataParallel, *inputs: Any, **kwargs: Any) -> Any:
    """DDP's own reduction fails on the fake group, whose futures hold no result."""
    if not private.has_comm_hook(self):
        self.register_comm_hook(None, _keep_gradients)
    return _forward(self, *inputs, **kwargs)


def _keep_gradients(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    gradients = bucket.buffer()
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
        devices=[gradients.device] if gradients.is_cuda else None
    )
    future.set_result(gradients)
    return future
