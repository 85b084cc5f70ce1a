"""The group that a script gets before the resilient function, in a process that replaces a rank of a running job."""

import inspect
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.own_calls import needs_peers

_BACKEND = "rankguard_stand_in"


def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    asked = inspect.signature(original).bind(*args, **kwargs).arguments.get("backend")
    if _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, _make_group, devices=["cpu", "cuda"])
    original(_BACKEND, store=dist.HashStore(), rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    private.show_backend_as(private.all_groups()[0], asked or dist.Backend.UNDEFINED)


def _make_group(store: dist.Store, rank: int, size: int, timeout: object) -> dist.ProcessGroup:
    return _StandIn(rank, size)  # type: ignore[call-arg]


class _StandIn(dist.ProcessGroup):
    def barrier(self, *args: object, **kwargs: object) -> Any:
        """The other ranks have passed it long ago."""
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return private.work_of(done)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise needs_peers("runs a collective")

    allreduce = allgather = alltoall = broadcast = gather = scatter = reduce = reduce_scatter = send = recv = _refuse
