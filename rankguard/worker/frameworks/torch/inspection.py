"""Torch's types, for the discovery of unnamed state."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.hooks import RemovableHandle

from rankguard.state.format.tree import Unpackable, pack
from rankguard.worker.frameworks.inspection import ArrayWatch, Inspector, Kind
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.accelerate import private as accelerate
from rankguard.worker.frameworks.torch.fabric import private as fabric
from rankguard.worker.frameworks.torch.state import small_reads
from rankguard.worker.frameworks.torch.state.device_reads import device_reads
from rankguard.worker.frameworks.torch.state.fingerprint import Fingerprints
from rankguard.worker.frameworks.torch.state.meshes import local
from rankguard.worker.frameworks.torch.state.objects import TorchObjects
from rankguard.worker.frameworks.torch.state.replica_groups import parameters_of
from rankguard.worker.frameworks.torch.state.tensors import copy_into

_OPENED = (nn.Module, DataLoader, Dataset, Sampler, PowerSGDState, PostLocalSGDState, RemovableHandle)
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)  # a copy of a module has copies of these
_LOADER_FIELDS = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator")
_OPTIMIZER_FIELDS = ("state", "param_groups", "defaults", "step")  # a schedule wraps `step`
_PARAMETER = "parameter"
_TRAINS = " that trains"


class TorchInspector(Inspector):
    def __init__(self, objects: TorchObjects) -> None:
        self._objects = objects

    def kind_of(self, value: object) -> Kind | None:
        if isinstance(value, torch.Tensor):
            return Kind.ARRAY
        if isinstance(value, torch.dtype | torch.device | torch.Size):
            return Kind.PLAIN
        if isinstance(value, Optimizer | torch.jit.ScriptModule):
            return Kind.STATEFUL
        if isinstance(value, DeviceMesh):  # it holds a tensor, but only its caches change
            return Kind.OPAQUE
        if _wrapper_fields(value) is not None:
            return Kind.OBJECT
        # Another library's dataset has caches and handles of its own.
        if isinstance(value, Dataset) and not type(value).__module__.startswith("torch."):
            return None
        return Kind.OBJECT if isinstance(value, _OPENED + _WEIGHT_HOOKS) else None

    def fields(self, value: object, attributes: dict[str, Any]) -> dict[str, Any]:
        if isinstance(value, DistributedDataParallel):
            return {"module": value.module}
        if isinstance(value, nn.Module):
            return private.module_fields(value, with_tensors=not self._objects.watches(value))
        if (fields := _wrapper_fields(value)) is not None:
            return fields
        if isinstance(value, DataLoader):
            return {name: attributes.get(name) for name in _LOADER_FIELDS}
        if isinstance(value, Optimizer):
            own = (name for name in attributes if name not in _OPTIMIZER_FIELDS and not name.startswith("_"))
            return {name: attributes[name] for name in own}
        return attributes

    def namespaces(self, value: object) -> list[Mapping[Any, Any]]:
        if issubclass(type(value), DistributedDataParallel | DataLoader):
            return []
        return private.module_namespaces(value) if isinstance(value, nn.Module) else [vars(value)]

    def keeps_state_in_attributes(self, value: object) -> bool:
        return isinstance(value, LRScheduler)

    def set_field(self, value: object, name: str, member: object) -> None:
        if isinstance(value, nn.Module):
            private.set_module_field(value, name, member)
        else:
            super().set_field(value, name, member)

    def delete_field(self, value: object, name: str) -> None:
        if isinstance(value, nn.Module):
            private.delete_module_field(value, name)
        else:
            super().delete_field(value, name)

    def can_make(self, value: object) -> bool:
        is_bound = isinstance(value, DistributedDataParallel | DataLoader | Optimizer | RemovableHandle)
        return not (is_bound or _wrapper_fields(value) is not None or private.is_compiled_wrapper(value))

    def option_of(self, value: object) -> str | None:
        return str(value.device.type) if isinstance(value, torch.Generator) else None

    def make(self, cls: type, option: Any) -> object:
        if cls is torch.Generator:
            return torch.Generator(option)
        made = super().make(cls, option)
        if isinstance(made, nn.Module):
            nn.Module.__init__(made)
        return made

    def finish(self, value: object) -> None:
        if isinstance(value, nn.RNNBase):
            private.list_rnn_weights(value)

    def read_state(self, value: Any) -> Any:
        return small_reads.state_dict_of(value)

    def load_state(self, value: Any, state: object) -> None:
        if isinstance(value, Optimizer):
            self._objects.write(value, pack(state, self._objects))
        else:
            value.load_state_dict(state)

    def note_stateful(self, value: object) -> None:
        if isinstance(value, torch.amp.GradScaler):
            self._objects.found_scalers.add(value)

    def is_constant(self, value: object) -> bool:
        return isinstance(value, torch.amp.GradScaler) and not value.is_enabled()

    def is_async_handle(self, value: object) -> bool:
        return issubclass(type(value), torch.distributed.Work)

    def is_data_source(self, value: object) -> bool:
        return isinstance(value, DataLoader | Dataset) or fabric.is_fabric_loader(value)

    def replicated_parts(self, value: object) -> list[object]:
        # An averaged model may be on one rank only, so it has to show that it is equal on all.
        if isinstance(value, DistributedDataParallel | AveragedModel) or not isinstance(value, nn.Module | Optimizer):
            return []
        parameters = parameters_of(value)
        if not any(parameter.requires_grad for parameter in parameters) or self._objects.holders(value) is None:
            return []
        return [value] if isinstance(value, Optimizer) else list(parameters)

    def watch_gradients(self, path: str, value: object) -> None:
        # Not each parameter: a network that only gives a loss often piles up gradients that nothing reads.
        if isinstance(value, Optimizer) and not self.replicated_parts(value):
            self._objects.watch_gradients(path, parameters_of(value))
        elif isinstance(value, torch.Tensor) and self.role_of(value) == _TRAINS:
            self._objects.watch_gradients(path, [value])

    def covered(self) -> Iterable[object]:
        return self._objects.covered()

    def roots(self) -> dict[str, object]:
        return self._objects.hook_states()

    @property
    def batches_reads(self) -> bool:
        return device_reads.is_in_use and device_reads.reading is not None

    @property
    def may_put_off_reads(self) -> bool:
        return device_reads.may_be_stale

    def expect(self, values: Sequence[object]) -> bool:
        return device_reads.is_in_use and small_reads.expect(values)

    def watch(self, arrays: Sequence[Any], thorough: bool) -> ArrayWatch:
        if isinstance(arrays[0], torch.Tensor):
            return Fingerprints(arrays, self._digest if thorough else None).changed
        return super().watch(arrays, thorough)

    def can_hide_write(self, array: Any) -> bool:
        return array.layout == torch.strided if isinstance(array, torch.Tensor) else super().can_hide_write(array)

    def is_hidden_write(self, array: Any, mutated: frozenset[str]) -> bool:
        """A tensor counts the writes to it, but for those through `.data` and through a numpy view."""
        return "data" in mutated or not isinstance(array, torch.Tensor)

    def _digest(self, tensor: torch.Tensor) -> object:
        try:
            return pack(tensor, self._objects, fetch=False).digests()
        except Unpackable:  # on the meta device, say
            return None

    def address(self, array: Any) -> Hashable:
        if not isinstance(array, torch.Tensor):
            return super().address(array)
        piece = local(array)
        if type(piece) not in (torch.Tensor, nn.Parameter) or piece.layout != torch.strided or not piece.data_ptr():
            return id(array)
        return piece.data_ptr(), piece.shape, piece.stride(), piece.dtype

    def role_of(self, array: object) -> str:
        role = _PARAMETER if isinstance(array, nn.Parameter) else ""
        trains = isinstance(array, torch.Tensor) and array.requires_grad and array.is_leaf
        return role + _TRAINS if trains else role

    def with_role(self, array: Any, role: str) -> object:
        if not isinstance(array, torch.Tensor):
            return array
        array = nn.Parameter(array, requires_grad=False) if role.startswith(_PARAMETER) else array.detach()
        return array.requires_grad_(role.endswith(_TRAINS))

    def is_trained(self, array: object) -> bool:
        return isinstance(array, torch.Tensor) and array.requires_grad

    def reset_array(self, target: Any, source: Any) -> None:
        if not self.copy_into(target, source) and isinstance(target, nn.Parameter):
            target.data = source.data
            target.requires_grad_(source.requires_grad)
        if isinstance(target, torch.Tensor) and target.is_leaf:
            target.grad = None

    def is_activation(self, array: object) -> bool:
        return isinstance(array, torch.Tensor) and array.grad_fn is not None

    def copy_into(self, target: Any, source: Any) -> bool:
        if not (isinstance(target, torch.Tensor) and isinstance(source, torch.Tensor)):
            return super().copy_into(target, source)
        if not copy_into(target, source):
            return False
        if target.is_leaf:
            target.requires_grad_(source.requires_grad)
        return True


def _wrapper_fields(value: object) -> dict[str, Any] | None:
    """What can change in one of Accelerate's or Fabric's objects."""
    return accelerate.changing_fields(value) or fabric.changing_fields(value)
