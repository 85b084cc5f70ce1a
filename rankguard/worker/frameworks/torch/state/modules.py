"""What is rank-local in a module and its parameters: buffers, modes and gradients."""

from collections.abc import Container, Iterable

import torch
from torch import nn

from rankguard.errors import UsageError
from rankguard.state.format.local_state import BUFFER, FOLLOWS_DONOR, MODES, LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor, local
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, copy_into

_FLAGS = FOLLOWS_DONOR + "parameters"
_TRAINS = 1
_HAS_GRADIENT = 2


class Buffers:
    """Batch-norm statistics differ between ranks, and DDP hands rank 0's to all, so no peer's would do."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._tensors = tensors
        self._modules: dict[nn.Module, str] = {}
        self._kinds: list[tuple[str, list[nn.Module]]] = []

    def watch(self, key: str, root: nn.Module) -> None:
        """A buffer's entry has the same name in any wrapper, so that it carries over to another."""
        prefix = private.wrapper_prefix(root)
        for path, module in root.named_modules():
            self._modules.setdefault(module, f"{BUFFER}{key}/" + f"{path}.".lstrip(".").removeprefix(prefix))

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._modules

    def entry_names_by_id(self) -> dict[int, str]:
        return {
            id(buffer): path + name
            for module, path in self._modules.items()
            for name, buffer in private.own_buffers(module).items()
            if buffer is not None
        }

    def save(self, local_state: LocalState) -> None:
        for entry, modules in self._by_kind():
            local_state[entry] = bytes(module.training for module in modules)
        for module, path in self._modules.items():
            for name, buffer in private.own_buffers(module).items():
                local_state[path + name] = self._tensors.to_entry(buffer if buffer is None else local(buffer))

    def load(self, local_state: LocalState) -> None:
        for entry, modules in self._by_kind():
            for module, training in zip(modules, local_state.get(entry, b""), strict=False):
                module.training = bool(training)
        for module, path in self._modules.items():
            buffers = private.own_buffers(module)
            for name, buffer in buffers.items():
                if (data := local_state.get(path + name)) is not None:
                    saved = self._tensors.from_entry(data)
                    if buffer is None or saved is None or not copy_into(local(buffer), saved):
                        if is_dtensor(buffer):
                            raise UsageError(f"cannot load {path}{name}: a sharded buffer fits only its own layout")
                        buffers[name] = saved

    def _by_kind(self) -> list[tuple[str, list[nn.Module]]]:
        """Wrappers apart, because another launch may have none."""
        if sum(len(modules) for _, modules in self._kinds) != len(self._modules):
            self._kinds = [
                (MODES + name, [module for module in self._modules if bool(private.wrapper_prefix(module)) == wraps])
                for name, wraps in (("modules", False), ("wrappers", True))
            ]
        return self._kinds


class Gradients:
    """Gradients are dropped at a fault, unless the script carries them from one step into the next."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._carried: set[int] = set()
        self._tensors = tensors
        self._parameters: dict[int, torch.Tensor] = {}

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters.update((id(parameter), parameter) for parameter in parameters)

    def save(self, local_state: LocalState) -> None:
        parameters = self._parameters.values()
        local_state[_FLAGS] = bytes(map(_flags_of, parameters))
        if not self._carried:
            return
        for index, parameter in enumerate(parameters):
            if index in self._carried:
                local_state[f"gradient {index}"] = self._tensors.to_entry(parameter.grad)

    def load(self, local_state: LocalState) -> None:
        self._carried = {index for index in range(len(self._parameters)) if f"gradient {index}" in local_state}
        for index, (parameter, flags) in enumerate(zip(self._parameters.values(), local_state[_FLAGS], strict=False)):
            parameter.requires_grad_(bool(flags & _TRAINS))
            if not flags & _HAS_GRADIENT:
                parameter.grad = None
            elif (saved := self._tensors.from_entry(local_state.get(f"gradient {index}", b""))) is not None:
                parameter.grad = saved
            else:  # an optimizer decays a parameter whose gradient is zero, and leaves one whose is None
                parameter.grad = torch.zeros_like(parameter)

    def note_step(self, stepped: Container[int] | None) -> None:
        """`stepped` has the ids of the parameters that an optimizer has just stepped; None stands for all."""
        if stepped is None:
            self._carried = set()
        else:
            parameters = enumerate(self._parameters.values())
            self._carried = {index for index, p in parameters if p.grad is not None and id(p) not in stepped}

    def drop(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None


def _flags_of(parameter: torch.Tensor) -> int:
    trains = _TRAINS if parameter.requires_grad else 0
    return trains if parameter.grad is None else trains | _HAS_GRADIENT
