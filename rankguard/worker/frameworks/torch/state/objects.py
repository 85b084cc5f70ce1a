"""The state of torch's objects in one attempt: what replicas share, and what is rank-local."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankguard.state.format.local_state import LocalState, LocalStateOwner
from rankguard.state.format.shards import Ranks
from rankguard.state.format.tree import Packed, unpack
from rankguard.worker.frameworks.interface import FIXED_LAYOUT
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.ddp import DdpBuckets
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor
from rankguard.worker.frameworks.torch.state.modules import Buffers, Gradients
from rankguard.worker.frameworks.torch.state.optimizers import read_optimizer, write_optimizer
from rankguard.worker.frameworks.torch.state.replica_groups import (
    ReplicaGroups,
    is_zero_optimizer,
    parameters_of,
    ranks_in,
    refuse_unknown_sharding,
)
from rankguard.worker.frameworks.torch.state.reshard import cut_like, reshard_module, reshard_optimizer
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec
from rankguard.worker.local_state.stateful import is_stateful


class TorchObjects(TensorCodec):
    warmup_steps = 1

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffers = Buffers(self)
        self._gradients = Gradients(self)
        self._adopted: list[object] = []
        self._replica_groups = ReplicaGroups()
        self._shards: dict[nn.Module, dict[str, Any]] = {}
        self._new_wrappers: list[DistributedDataParallel] = []
        self._wrappers: list[DdpBuckets] = []
        self._optimizer_steps: Counter[int] = Counter()
        self._stepped: set[int] = set()  # ids of parameters, since the last step's end
        self._warnings: list[str] = []
        self._grad_enabled = torch.is_grad_enabled()
        self._hooks = [
            # DDP registers its `module`, so this sees wrappers that the script does not pass to protect().
            register_module_module_registration_hook(self._module_registered),
            register_optimizer_step_post_hook(self._optimizer_stepped),
        ]

    # Shared state

    def ranks_in(self, group: object) -> Ranks:
        return ranks_in(group)

    def is_state(self, value: object) -> bool:
        return is_stateful(value)

    def pin(self, value: object) -> None:
        return None

    def adopt(self, key: str, value: object, declared: Ranks | None) -> None:
        refuse_unknown_sharding(value)
        self._adopted.append(value)
        if declared is not None:
            self._replica_groups.declare(value, declared)
        if isinstance(value, nn.Module):
            self._watch(key, value)
            self._shards[value] = {name: p for name, p in value.state_dict(keep_vars=True).items() if is_dtensor(p)}
        elif isinstance(value, Optimizer):
            self._gradients.watch(parameters_of(value))

    def holders(self, value: object) -> Ranks | None:
        wrappers = chain(filter(private.has_reducer, self._new_wrappers), (wrapper.ddp for wrapper in self._wrappers))
        return self._replica_groups.of(value, wrappers) if isinstance(value, nn.Module | Optimizer) else None

    def is_undeclared_model(self, value: object) -> bool:
        return isinstance(value, nn.Module) and self.holders(value) is None and bool(parameters_of(value))

    def is_partitioned(self, value: Any) -> bool:
        return is_zero_optimizer(value) and bool(value.process_group.size() == dist.get_world_size())

    def optimizer_communicates(self) -> bool:
        return any(map(is_zero_optimizer, self._adopted))

    def layout(self, value: Any) -> str:
        """Checkpoints store the result, so it must stay the same for the same layout."""
        if isinstance(value, nn.Module):
            wrapper = private.wrapper_prefix(value)
        elif is_zero_optimizer(value):
            wrapper = "ZeRO" if self.is_partitioned(value) else FIXED_LAYOUT + "ZeRO"
        else:
            wrapper = ""
        arrays = parameters_of(value) or private.tree_leaves(value)
        shardings = [(tuple(array.device_mesh.shape), array.placements) for array in arrays if is_dtensor(array)]
        return wrapper + xxhash.xxh3_64_hexdigest(repr(shardings).encode()) if shardings else wrapper

    def read(self, value: Any) -> Any:
        if isinstance(value, Optimizer):
            return read_optimizer(value)
        if not isinstance(value, nn.Module):
            return value.state_dict()
        buffers = {id(buffer) for buffer in value.buffers()}
        shards = self._shards.get(value, {})
        state = {key: item for key, item in value.state_dict(keep_vars=True).items() if id(item) not in buffers}
        # A stop may catch fully_shard while it swaps the gathered parameters in.
        return {key: item if is_dtensor(item) else shards.get(key, item) for key, item in state.items()}

    def reshard(self, value: Any, whole: Any, export: Mapping[str, Any]) -> object:
        if isinstance(value, nn.Module):
            return reshard_module(value, self.read(value), whole, export.get("keys", {}), self)
        if isinstance(value, Optimizer):
            return reshard_optimizer(value, whole, self)
        return cut_like(value.state_dict() if is_stateful(value) else value, whole, self)

    def export(self, value: Any) -> dict[str, tuple[str, str | None]] | None:
        if not isinstance(value, nn.Module):
            return None
        entries = self._buffers.entry_names_by_id()
        prefix = private.wrapper_prefix(value)
        state = value.state_dict(keep_vars=True)
        return {key: (key.removeprefix(prefix), entries.get(id(item))) for key, item in state.items()}

    def write(self, value: Any, state: Packed) -> None:
        if isinstance(value, nn.Module):
            whole = value.state_dict()  # has the buffers, and the version numbers that loading consults
            extra_state = any(key.endswith("_extra_state") for key in whole)  # which the module would keep
            whole.update(unpack(state, self, share=not extra_state))
            value.load_state_dict(whole)
        elif isinstance(value, Optimizer):
            write_optimizer(value, unpack(state, self))
        else:
            value.load_state_dict(unpack(state, self))

    def version(self, value: object) -> object:
        if isinstance(value, Optimizer):
            return self._optimizer_steps[id(value)]
        return value.last_epoch if isinstance(value, torch.optim.lr_scheduler.LRScheduler) else None

    # Rank-local state

    def save(self, local_state: LocalState) -> None:
        for owner in self._owners():
            owner.save(local_state)

    def load(self, local_state: LocalState) -> None:
        self._find_wrappers()
        for owner in self._owners():
            owner.load(local_state)

    def before_save(self) -> None:
        self._find_wrappers()
        for wrapper in self._wrappers:
            wrapper.note_layout()
            if (module := wrapper.ddp.module) not in self._buffers:
                # It may be part of an item that has a state_dict of its own, and its buffers are still ours.
                self._watch(f"{wrapper.key} module", module)
                if not (self._is_protected(module) or self._is_protected(wrapper.ddp)):
                    self._note_unprotected(f"a model ({type(module).__name__})")

    def note_step(self, updated: bool) -> None:
        has_optimizer = any(isinstance(value, Optimizer) for value in self._adopted)
        self._gradients.note_step(None if updated and not has_optimizer else self._stepped)
        self._stepped = set()

    def warnings(self) -> Iterator[str]:
        while self._warnings:
            yield self._warnings.pop()

    def resume(self) -> None:
        self._gradients.drop()
        for wrapper in self._wrappers:
            wrapper.resume()
        self.before_save()

    def unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for wrapper in self._wrappers:
            wrapper.unhook()

    def close(self) -> None:
        self.unhook()
        for ddp in chain(self._new_wrappers, (wrapper.ddp for wrapper in self._wrappers)):
            if private.has_reducer(ddp):
                private.detach_reducer(ddp)
        self._gradients.drop()
        for value in self._adopted:
            if isinstance(value, torch.amp.GradScaler):
                private.forget_unscaling(value)
        torch.set_grad_enabled(self._grad_enabled)

    def _owners(self) -> list[LocalStateOwner]:
        return [self._buffers, self._gradients, *self._wrappers]

    def _watch(self, key: str, module: nn.Module) -> None:
        self._buffers.watch(key, module)
        self._gradients.watch(module.parameters())

    def _module_registered(self, parent: nn.Module, name: str, _: object) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module":
            self._new_wrappers.append(parent)

    def _find_wrappers(self) -> None:
        while self._new_wrappers:
            ddp = self._new_wrappers.pop(0)
            if private.has_reducer(ddp):
                self._wrappers.append(DdpBuckets(ddp, f"wrapper {len(self._wrappers)}"))

    def _optimizer_stepped(self, optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            self._stepped.update(map(id, group["params"]))
        self._optimizer_steps[id(optimizer)] += 1
        if self._optimizer_steps[id(optimizer)] == 1 and optimizer.state and not self._is_protected(optimizer):
            self._note_unprotected(f"an optimizer ({type(optimizer).__name__})")

    def _is_protected(self, thing: object) -> bool:
        """Itself, or as an attribute of an item. A schedule refers to its optimizer, but does not save it."""
        holders = (v for v in self._adopted if not isinstance(v, torch.optim.lr_scheduler.LRScheduler))
        return any(thing is member for value in holders for member in (value, *getattr(value, "__dict__", {}).values()))

    def _note_unprotected(self, what: str) -> None:
        self._warnings.append(f"{what} was not passed to job.protect(), so a fault would reset it")
