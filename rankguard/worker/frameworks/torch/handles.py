"""Process groups as handles: the script keeps its group objects, and each generation puts new backends into them.

They are torch's own objects, so a collective costs what it always does, and has all the features of its backend.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
import xxhash
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout

from rankguard.common.redirection import Redirection
from rankguard.worker.comm import gloo_threads
from rankguard.worker.comm.exchange import as_int64
from rankguard.worker.frameworks.torch import nccl, private
from rankguard.worker.frameworks.torch.nccl_groups import NcclGroups


class GroupHandles:
    """A process has one. It sees each group that is made, and remembers how."""

    def __init__(
        self, backend: str, size: int, timeout: timedelta, lock: threading.Lock, nccl_groups: NcclGroups
    ) -> None:
        """Makes the world group, with no peer and no rank. `lock` is held while a group is between two backends."""
        nccl.check_backend(backend)
        self._nccl = nccl_groups
        self._lock = lock
        self._timeout = timeout
        self._destructor: threading.Thread | None = None  # of the last generation's backends
        self._arguments: dict[dist.ProcessGroup, dict[str, Any]] = {}  # of make_group, in the order of making
        self._first_store: dist.Store | None = None
        self._make: Callable[..., Any] = private.make_group
        self._redirection = Redirection(private.make_group, self._note)
        self._redirection.__enter__()
        with private.making_unconnected_groups():
            dist.init_process_group(_on_gloo(backend), store=dist.HashStore(), rank=0, world_size=size, timeout=timeout)
        (self._world,) = self._arguments
        self._arguments[self._world]["backend"] = dist.Backend(backend)
        self._first_store = private.world_store()
        private.show_backend_as(self._world, backend)

    def set_rank(self, rank: int) -> None:
        private.set_rank(self._world, rank)
        self._arguments[self._world]["group_rank"] = rank

    def connect_world(self, store: dist.Store) -> None:
        self._connect(self._world, store)

    def connect_sub_groups(self, store: dist.Store) -> None:
        for group in self._sub_groups():
            self._connect(group, store)

    def disconnect(self) -> None:
        """A backend's destructor waits for its threads, which only the monitor thread's aborts may free."""
        with self._lock:
            backends = [private.take_backends(group) for group in (self._world, *self._sub_groups())]
        if self._destructor:
            self._destructor.join()
        if any(nccl.device_type_in(arguments["backend"]) for arguments in self._arguments.values()):
            backends.clear()
            return
        # Once its collectives have ended, gloo still waits twice for an event loop that wakes every 10 ms.
        self._destructor = threading.Thread(target=backends.clear, name="rankguard-disconnect")
        self._destructor.start()
        gloo_threads.wait_until_ended(self._destructor)

    def close(self) -> None:
        """The groups are the script's alone from now on."""
        self._redirection.__exit__()
        self._arguments = {}

    def destroy_sub_groups(self) -> None:
        """They must be disconnected."""
        with self._lock:
            for group in self._sub_groups():
                private.forget_group(group)
            private.reset_group_names(1)
        self._forget_destroyed()

    def describe(self) -> list[int]:
        """How many groups were named, and then a digest and the size of each sub-group that this rank is in."""
        numbers = [private.groups_named()]
        for group in self._sub_groups():
            arguments = self._arguments[group]
            identity = repr([arguments["group_name"], arguments["global_ranks_in_group"]])
            numbers += [as_int64(xxhash.xxh3_64_intdigest(identity.encode())), group.size()]
        return numbers

    def _sub_groups(self) -> list[dist.ProcessGroup]:
        self._forget_destroyed()
        return [group for group in self._arguments if group is not self._world]

    def _forget_destroyed(self) -> None:
        self._arguments = {group: self._arguments[group] for group in private.all_groups() if group in self._arguments}

    def _connect(self, group: dist.ProcessGroup, store: dist.Store) -> None:
        arguments = self._arguments[group] | {"store": store, "pg_tag": None, "device_id": None}
        with private.name_set_aside(group):
            with self._nccl.creating():
                connected, _ = self._make(**arguments)
            try:
                self._nccl.connect(connected, is_world=group is self._world)
            except BaseException:
                private.forget_group(connected)
                raise
            with self._lock:
                private.move_backends(connected, group)

    def _note(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._make = make
        self._forget_destroyed()
        call = inspect.signature(make).bind(*args, **kwargs)
        if call.arguments["store"] is self._first_store:  # a standby has got its rank inside new_group()
            call.arguments["store"] = private.world_store()
        if call.arguments.get("timeout") in (default_pg_timeout, default_pg_nccl_timeout):
            call.arguments["timeout"] = self._timeout  # a peer may be at a breakpoint, and the controller finds hangs
        if nccl.device_type_in(call.arguments["backend"]):
            return self._make_with_nccl(call.arguments)
        group, store = make(*call.args, **call.kwargs)
        self._remember(group, call.arguments)
        return group, store

    def _make_with_nccl(self, arguments: dict[str, Any]) -> Any:
        """NCCL waits for its peers where no stop can reach it, so the group is made without it, and then connected."""
        nccl.check_backend(arguments["backend"])
        without_nccl = {"backend": _on_gloo(arguments["backend"]), "backend_options": None, "device_id": None}
        dist.get_rank()  # a standby waits here, and may have peers afterwards
        with private.making_unconnected_groups():
            group, store = self._make(**arguments | without_nccl)
        if self._remember(group, arguments):
            private.show_backend_as(group, arguments["backend"])
            if not private.is_making_unconnected_groups():
                self._connect(group, arguments["store"])
        return group, store

    def _remember(self, group: object, arguments: dict[str, Any]) -> bool:
        """False if this rank is not in it, or torch has found one with the same tag."""
        if not isinstance(group, dist.ProcessGroup) or group in self._arguments:
            return False
        self._arguments[group] = {name: value for name, value in arguments.items() if name != "store"}
        return True


def _on_gloo(backend: str) -> str:
    return ",".join(f"{device}:gloo" for device in private.backends_by_device(backend))


def are_alike(descriptions: Iterable[list[int]]) -> bool:
    """Whether each sub-group is on all of its ranks, by what `describe` has given on each."""
    counts = set()
    members: Counter[tuple[int, int]] = Counter()
    for named, *groups in descriptions:
        counts.add(named)
        members.update(zip(groups[::2], groups[1::2], strict=True))
    return len(counts) == 1 and all(count == size for (_, size), count in members.items())
