"""The DistributedDataParallel wrappers that the script makes in one attempt, whether it protects them or not."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.arrivals import Arrivals
from rankguard.worker.frameworks.torch.state.ddp import DdpBuckets

WRAPPER = "wrapper "  # opens the key of a wrapper, and of its model

Trains = list[tuple[nn.Parameter, bool]]  # each parameter's requires_grad


class Wrappers:
    """As a LocalStateOwner, their bucket layouts."""

    def __init__(self) -> None:
        self._made: list[tuple[DistributedDataParallel, Trains, Arrivals]] = []
        self._seen = 0  # of those
        self._buckets: list[DdpBuckets] = []
        self._models: dict[nn.Module, str] = {}
        self._entries: LocalState = {}  # which model each wrapper has, and how many of its parameters
        self._in_dummy_pass = threading.Event()
        # DDP registers its `module`, so this sees wrappers that the script does not pass to protect().
        self._unhooks = [
            register_module_module_registration_hook(self._module_registered).remove,
            private.wrap_comm_hooks(partial(_unless, self._in_dummy_pass)),
        ]

    def __iter__(self) -> Iterator[DistributedDataParallel]:
        return (ddp for ddp, _, _ in self._made if private.has_reducer(ddp))

    def take_new_models(self) -> Iterator[tuple[str, nn.Module]]:
        """Starts to follow the wrappers that are new, and yields the models that had none before, with their keys."""
        new = self._made[self._seen :]
        self._seen = len(self._made)
        for ddp, trains, arrivals in new:
            if not private.has_reducer(ddp):
                arrivals.unhook()
                continue
            if ddp.module not in self._models:
                self._models[ddp.module] = f"{WRAPPER}{len(self._models)} module"
                yield self._models[ddp.module], ddp.module
            with _training_as(trains):  # it sums the gradients of what trained when it was made
                buckets = DdpBuckets(ddp, f"{WRAPPER}{len(self._buckets)}", arrivals)
            self._buckets.append(buckets)
            self._entries[f"{buckets.key}/model"] = json.dumps([self._models[ddp.module], buckets.size]).encode()

    def hook_states(self) -> dict[str, object]:
        return {
            f"{self._models[buckets.ddp.module]} hook": state
            for buckets in self._buckets
            for state in private.comm_hook_states(buckets.ddp)
            if state is not None
        }

    def save(self, local_state: LocalState) -> None:
        local_state.update(self._entries)
        for buckets in self._buckets:
            buckets.save(local_state)

    def load(self, local_state: LocalState) -> None:
        """A script wraps a model again when it unfreezes layers, and may skip some of that now. So the newest match."""
        saved: list[tuple[str, str, int]] = []
        while entry := local_state.get(f"{WRAPPER}{len(saved)}/model"):
            owner, size = json.loads(entry)
            saved.append((f"{WRAPPER}{len(saved)}", owner, size))
        for buckets in () if saved else self._buckets:  # the first release goes by their order
            buckets.load(local_state)
        for model, model_key in self._models.items():
            now = [buckets for buckets in reversed(self._buckets) if buckets.ddp.module is model]
            before = [(key, size) for key, owner, size in reversed(saved) if owner == model_key]
            for buckets, (key, size) in zip(now, before, strict=False):
                if buckets.size == size:
                    buckets.load(local_state, key)
                elif buckets is now[0] and buckets.size < size:
                    raise UsageError(
                        f"the DistributedDataParallel around {type(model).__name__} sums the gradients of "
                        f"{buckets.size} parameters, and the one in the saved state {size}. Wrap a model again only "
                        "between two loops, or wrap it once with find_unused_parameters=True and then freeze layers."
                    )

    def note_layouts(self) -> None:
        for buckets in self._buckets:
            buckets.note_layout()

    def can_rewind(self) -> bool:
        return all(map(private.can_renew_reducer, self))

    def resume(self, in_place: bool) -> None:
        with self._skipping_hooks():
            for buckets in self._buckets:
                if in_place:
                    buckets.rewind()
                buckets.resume()

    def finish_resuming(self, with_peers: bool) -> None:
        with self._skipping_hooks():
            for buckets in self._buckets:
                buckets.resume_with_peers(all_have_set_up=with_peers)
        for buckets in self._buckets:
            buckets.note_layout(with_peers or buckets.ddp.static_graph)

    def unhook(self) -> None:
        while self._unhooks:
            self._unhooks.pop()()
        for buckets in self._buckets:
            buckets.unhook()
        for _, _, arrivals in self._made:
            arrivals.unhook()

    def close(self) -> None:
        """A model that was built outside the function must be wrapped again as it was, and as a replacement does."""
        for ddp in self:
            private.detach_reducer(ddp)
        for _, trains, _ in reversed(self._made):
            _set(trains)

    @contextlib.contextmanager
    def _skipping_hooks(self) -> Iterator[None]:
        self._in_dummy_pass.set()
        try:
            yield
        finally:
            self._in_dummy_pass.clear()

    def _module_registered(self, parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module" and module is not None:
            trains = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
            self._made.append((parent, trains, Arrivals(parent, module.parameters())))


def _unless(in_dummy_pass: threading.Event, hook: Callable[[Any, dist.GradBucket], Any]) -> Callable[..., Any]:
    """A hook may have state, as PowerSGD's has, which a pass of zero gradients would advance.

    The result must not refer to a wrapper: the reducer holds it from C++, where the collector sees no cycle.
    """
    return lambda state, bucket: _keep(bucket) if in_dummy_pass.is_set() else hook(state, bucket)


def _keep(bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    gradients = bucket.buffer()
    devices: list[Any] | None = [gradients.device] if gradients.is_cuda else None
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
    done.set_result(gradients)
    return done


@contextlib.contextmanager
def _training_as(trains: Trains) -> Iterator[None]:
    now = [(parameter, parameter.requires_grad) for parameter, _ in trains]
    _set(trains)
    try:
        yield
    finally:
        _set(now)


def _set(trains: Trains) -> None:
    for parameter, requires_grad in trains:
        parameter.requires_grad = requires_grad
