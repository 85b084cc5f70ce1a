"""The script's own calls of init_process_group() and destroy_process_group()."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from rankguard.common.redirection import Redirection
from rankguard.errors import UsageError
from rankguard.worker.frameworks.torch import private

R = TypeVar("R")

_MOST_PUT_OFF = 16  # a script may make and destroy a group in each step


class CallsInFunction:
    """Of one attempt. The last vote, the last checkpoint and a recovery still need the groups, so none is destroyed."""

    def __init__(self, destroy: Callable[[Callable[..., None], dist.ProcessGroup], None]) -> None:
        """`destroy` gets torch's function, and a sub-group to destroy with it."""
        self.destroys_world = False
        self.put_off: list[dist.ProcessGroup] = []
        self._destroy_now = destroy
        self._world = dist.group.WORLD

    def run(self, function: Callable[[], R]) -> R:
        init = Redirection(dist.init_process_group, self._init)
        destroy = Redirection(dist.destroy_process_group, self._destroy)
        try:
            with init, destroy:
                return function()
        finally:
            self.show_world()

    def show_world(self) -> None:
        if self.destroys_world and self._world in private.all_groups():
            dist.group.WORLD = self._world

    def _init(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        self.show_world()
        self.destroys_world = False
        rank = dist.get_rank() if "rank" in given else -1  # a standby need not wait for it
        check_place(given, rank, dist.get_world_size())
        check_backend(given.get("backend"), dist.get_backend_config())

    def _destroy(self, original: Callable[..., None], group: Any = None) -> None:
        if group is None or group is self._world:
            self.destroys_world = True
            dist.group.WORLD = None  # the script's further code may ask is_initialized()
        elif group in private.all_groups() and group not in self.put_off:
            self.put_off.append(group)
            if len(self.put_off) > _MOST_PUT_OFF:
                self._destroy_now(original, self.put_off.pop(0))


def allow_repeated_destroy() -> None:
    """For the rest of the process. Each attempt may have registered an exit handler that destroys the group."""

    def destroy(original: Callable[..., None], group: Any = None) -> None:
        if dist.is_initialized():
            original(group)

    Redirection(dist.destroy_process_group, destroy).__enter__()


def check_place(given: dict[str, Any], rank: int, world_size: int) -> None:
    for name, ours in (("rank", rank), ("world_size", world_size)):
        if given.get(name, -1) not in (-1, ours):
            raise UsageError(
                f"init_process_group() got {name}={given[name]!r}, but the launcher has given this process "
                f"{name}={ours}; remove that argument"
            )


def check_backend(asked: str | None, ours: str) -> None:
    if asked and not _backends_in(asked) <= _backends_in(ours):
        raise UsageError(
            f"init_process_group() got backend={asked!r}, but the job's is {'+'.join(sorted(_backends_in(ours)))}; "
            "give rankguard.resilient the same backend, or remove that argument"
        )


def backend_of_script() -> str | None:
    """Of the group that the script has formed before the function, if it has named one."""
    backend = dist.get_backend() if dist.is_initialized() else None
    return None if backend == dist.Backend.UNDEFINED else backend


def check_group_before_function(rank: int, world_size: int, backend: str) -> None:
    """The job's group is to take its place. A process that replaces a rank will run the script's start alone."""
    check_place({"rank": dist.get_rank(), "world_size": dist.get_world_size()}, rank, world_size)
    check_backend(backend_of_script(), backend)
    if len(private.all_groups()) > 1:
        raise needs_peers("makes a process group with new_group() or a device mesh")
    if others := [name for name in private.recorded_collectives() if "barrier" not in name]:
        raise needs_peers(f"runs a collective ({others[0]})")


def needs_peers(what: str) -> UsageError:
    return UsageError(
        f"the script {what} before it calls the resilient function, where a process that replaces a failed rank has no "
        "peers; move that, and any DDP or FSDP wrapper, into the function. Only barrier() may stay."
    )


def _backends_in(setting: str) -> set[str]:
    """As in "gloo" or "cpu:gloo,cuda:nccl"."""
    return set(re.sub(r"\w+:", "", setting.lower()).split(","))
