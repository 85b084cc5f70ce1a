"""torch's objects in one entry of the function."""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankguard.checkpoint.leaves import Leaves, Part
from rankguard.checkpoint.tree import Packed, Unpackable, unpack
from rankguard.worker.torch import private
from rankguard.worker.torch.ddp import Wrapper
from rankguard.worker.torch.modules import Buffers, Gradients
from rankguard.worker.torch.tensors import Tensors

# Looked up only if the script has imported them.
_SHARDING = {
    "torch.distributed.optim": ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer"),
    "torch.distributed.fsdp": ("FullyShardedDataParallel", "FSDPModule"),
}
_NOT_REPLICATED = "and only state that every rank holds whole can be repaired"


class TorchObjects(Tensors):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._buffers = Buffers(self)
        self._gradients = Gradients(self)
        self._adopted: list[object] = []
        self._new_wrappers: list[DistributedDataParallel] = []
        self._wrappers: list[Wrapper] = []
        self._optimizer_steps: Counter[int] = Counter()
        self._stepped: set[int] = set()  # ids of parameters, since the last step's end
        self._oversights: list[str] = []
        self._grad_enabled = torch.is_grad_enabled()
        self._hooks = [
            # DDP registers its `module`, so this sees wrappers that the script does not pass to protect().
            register_module_module_registration_hook(self._module_registered),
            register_optimizer_step_post_hook(self._optimizer_stepped),
        ]

    # Shared state

    def adopt(self, key: str, value: object, replicated: bool) -> None:
        for part in value.modules() if isinstance(value, nn.Module) else [value]:
            _refuse_sharded(part, replicated)
        self._adopted.append(value)
        if isinstance(value, nn.Module):
            self._watch(key, value)
        elif isinstance(value, Optimizer):
            self._gradients.watch(p for group in value.param_groups for p in group["params"])

    def read(self, value: Any) -> object:
        if not isinstance(value, nn.Module):
            return value.state_dict()
        buffers = {id(buffer) for buffer in value.buffers()}
        return {key: item for key, item in value.state_dict(keep_vars=True).items() if id(item) not in buffers}

    def export(self, value: Any) -> dict[str, tuple[str, str | None]] | None:
        if not isinstance(value, nn.Module):
            return None
        leaves, prefix = self._buffers.leaves_by_id(), private.wrapper_prefix(value)
        state = value.state_dict(keep_vars=True)
        return {key: (key.removeprefix(prefix), leaves.get(id(item))) for key, item in state.items()}

    def write(self, value: Any, state: Packed) -> None:
        if isinstance(value, nn.Module):
            whole = value.state_dict()  # has the buffers, and the version marks that loading consults
            extra_state = any(key.endswith("_extra_state") for key in whole)  # which the module would keep
            whole.update(unpack(state, self, share=not extra_state))
            value.load_state_dict(whole)
            return
        loaded = unpack(state, self)
        value.load_state_dict(loaded)
        if isinstance(value, Optimizer):
            _undo_casts(value, loaded)

    def version(self, value: object) -> object:
        if isinstance(value, Optimizer):
            return self._optimizer_steps[id(value)]
        return value.last_epoch if isinstance(value, torch.optim.lr_scheduler.LRScheduler) else None

    # Rank-local state

    def save(self, leaves: Leaves) -> None:
        for part in self._parts():
            part.save(leaves)

    def load(self, leaves: Leaves) -> None:
        self._find_wrappers()
        for part in self._parts():
            part.load(leaves)

    def before_save(self) -> None:
        self._find_wrappers()
        for wrapper in self._wrappers:
            wrapper.note_layout()
            if (module := wrapper.ddp.module) not in self._buffers:
                # It may be part of an item that has a state_dict of its own, and its buffers are still ours.
                self._watch(f"{wrapper.leaf} module", module)
                if not (self._is_protected(module) or self._is_protected(wrapper.ddp)):
                    self._overlook(f"a model ({type(module).__name__})")

    def note_step(self, updated: bool) -> None:
        has_optimizer = any(isinstance(value, Optimizer) for value in self._adopted)
        self._gradients.note_step(None if updated and not has_optimizer else self._stepped)
        self._stepped = set()

    def oversights(self) -> Iterator[str]:
        while self._oversights:
            yield self._oversights.pop()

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

    def _parts(self) -> list[Part]:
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
                self._wrappers.append(Wrapper(ddp, f"wrapper {len(self._wrappers)}"))

    def _optimizer_stepped(self, optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            self._stepped.update(map(id, group["params"]))
        self._optimizer_steps[id(optimizer)] += 1
        if self._optimizer_steps[id(optimizer)] == 1 and optimizer.state and not self._is_protected(optimizer):
            self._overlook(f"an optimizer ({type(optimizer).__name__})")

    def _is_protected(self, thing: object) -> bool:
        """Itself, or as an attribute of an item. A schedule refers to its optimizer, but does not save it."""
        holders = (v for v in self._adopted if not isinstance(v, torch.optim.lr_scheduler.LRScheduler))
        return any(thing is member for value in holders for member in (value, *getattr(value, "__dict__", {}).values()))

    def _overlook(self, what: str) -> None:
        self._oversights.append(f"{what} was not passed to job.protect(), so a fault would reset it")


def _refuse_sharded(value: object, replicated: bool) -> None:
    for module, names in _SHARDING.items():
        for name in names if module in sys.modules else ():
            if isinstance(value, getattr(sys.modules[module], name)):
                raise Unpackable(f"sharded or differs by rank ({name}), {_NOT_REPLICATED}")
    if replicated and isinstance(value, DistributedDataParallel) and value.process_group.size() < dist.get_world_size():
        raise Unpackable(f"replicated over a sub-group only, {_NOT_REPLICATED}")


def _undo_casts(optimizer: Optimizer, loaded: dict[str, Any]) -> None:
    """Loading casts an optimizer's tensors to their parameter's dtype, which would round fp32 moments."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    for index, parameter in enumerate(parameters):
        for name, saved in loaded.get("state", {}).get(index, {}).items():
            if (
                isinstance(saved, torch.Tensor)
                and getattr(optimizer.state[parameter].get(name), "dtype", None) != saved.dtype
            ):
                optimizer.state[parameter][name] = saved
