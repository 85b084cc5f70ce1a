"""The NCCL side of a process's groups, from one generation to the next."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from rankguard.worker.comm.exchange import Exchange
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.communicators import Communicators

_NAME_BITS = 63


class NcclGroups:
    """With no group that uses NCCL, it does nothing. A gloo job's script may make one."""

    def __init__(self, device: Callable[[], torch.device], lock: threading.Lock) -> None:
        """`lock` is held while a group is between two backends."""
        self._device = device
        self._lock = lock
        self._communicators = Communicators(device)
        self._used = 0  # a bit for the name of each group that has had a communicator, on any rank

    def agree_on_used_groups(self, exchange: Exchange) -> None:
        """A communicator takes device memory, so a sub-group gets one ahead only if the script has needed it before."""
        self._used = functools.reduce(operator.or_, (bits for (bits,) in exchange([self._used])))

    def open(self) -> None:
        """Before the world group is connected. Earlier aborts do not apply to what follows."""
        self._communicators = Communicators(self._device)

    def creating(self) -> contextlib.AbstractContextManager[None]:
        """Groups are to be made in this block."""
        return private.creating_nccl_through(self._communicators.create)

    def connect(self, group: dist.ProcessGroup, is_world: bool) -> None:
        """All of its ranks call this. Raises if a stop comes first."""
        if (backend := private.nccl_backend(group)) and (is_world or self._used & _bit_of(group)):
            self._communicators.connect(backend)

    def abort(self) -> None:
        """Returns at once."""
        with self._lock:
            self._communicators.abort(_backends().values())

    def close(self) -> None:
        """Aborts all, and waits for that. A backend that is dropped without an abort warns."""
        private.end_open_batches()
        for group, backend in _backends().items():
            if private.was_used(backend):
                self._used |= _bit_of(group)
        self.abort()
        self._communicators.wait_until_aborted()

    def noted_error(self) -> str | None:
        with self._lock:
            return next(filter(None, map(private.backend_error, _backends().values())), None)


def _backends() -> dict[dist.ProcessGroup, Any]:
    return {group: backend for group in private.all_groups() if (backend := private.nccl_backend(group))}


def _bit_of(group: dist.ProcessGroup) -> int:
    return 1 << xxhash.xxh3_64_intdigest(group.group_name.encode()) % _NAME_BITS
