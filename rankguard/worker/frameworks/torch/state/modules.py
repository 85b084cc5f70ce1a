"""What is rank-local in a module and its parameters: buffers, modes and gradients.

Entries go by the key of a protected item, since a later attempt may come across the items in another order.
"""

import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

import torch
from torch import nn

from rankguard.errors import UsageError
from rankguard.state.format.local_state import BUFFER, FOLLOWS_DONOR, FOUND, MODES, LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor, local
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, copy_into
from rankguard.worker.frameworks.torch.state.wrappers import WRAPPER

_FLAGS = FOLLOWS_DONOR + "parameters"
_TRAINS = 1
_HAS_GRADIENT = 2

T = TypeVar("T")


class _Lists(Generic[T]):
    """Lists by key, which may overlap. An entry has a byte for each member of one."""

    def __init__(self, entry: str) -> None:
        self._entry = entry
        self._lists: dict[str, list[T]] = {}
        self._may_grow: set[str] = set()
        self.members: dict[int, T] = {}  # by id
        self._covering: dict[str, list[T]] = {}  # by entry name; those that it takes to have every member

    def add(self, lists: Mapping[str, Iterable[T]], may_grow: bool = False) -> None:
        """Lists that may have another length in a later attempt are saved only for members that no other has."""
        self._may_grow.update(lists if may_grow else ())
        self._lists |= {key: list(members) for key, members in lists.items()}
        self.members = {}
        self._covering = {}
        for key, members in sorted(self._lists.items(), key=lambda pair: pair[0] in self._may_grow):
            if any(id(member) not in self.members for member in members):
                self._covering[f"{self._entry} of {key}"] = members
                self.members.update((id(member), member) for member in members)

    def save(self, local_state: LocalState, byte_of: Callable[[T], int]) -> None:
        for entry, members in self._covering.items():
            local_state[entry] = bytes(map(byte_of, members))

    def places(self) -> Iterator[tuple[str, T]]:
        """A name for each member's byte in what `save` writes."""
        for entry, members in self._covering.items():
            for index, member in enumerate(members):
                yield f"{index}{entry.removeprefix(self._entry)}", member

    def saved(self, local_state: LocalState) -> Iterator[tuple[str, T, int]]:
        """The members that it has a byte for, each between the name of that and its value."""
        for index, (member, byte) in enumerate(zip(self._named(), local_state.get(self._entry, b""), strict=False)):
            yield str(index), member, byte
        for key, members in self._lists.items():
            if len(data := local_state.get(f"{self._entry} of {key}", b"")) == len(members):
                for index, member in enumerate(members):
                    yield f"{index} of {key}", member, data[index]

    def _named(self) -> Iterable[T]:
        """The first release has one entry, for the items that the script named and then the models that it wrapped."""
        keys = [key for key in self._lists if not key.startswith(FOUND) and "." not in key]
        keys.sort(key=lambda key: key.startswith(WRAPPER))
        return {id(member): member for key in keys for member in self._lists[key]}.values()


class Buffers:
    """Batch-norm statistics differ between ranks, and DDP hands rank 0's to all, so no peer's would do."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._tensors = tensors
        self._paths: dict[nn.Module, list[str]] = {}  # under each key that has the module; the first is for saving
        self._modules = _Lists[nn.Module](MODES + "modules")
        self._wrappers = _Lists[nn.Module](MODES + "wrappers")  # apart, because another launch may have none

    def watch(self, key: str, root: nn.Module) -> None:
        """A buffer's entry has the same name in any wrapper, so that it carries over to another."""
        prefix = private.wrapper_prefix(root)
        for path, module in root.named_modules():
            self._paths.setdefault(module, []).append(f"{BUFFER}{key}/" + f"{path}.".lstrip(".").removeprefix(prefix))
        for modes, wraps in ((self._modules, False), (self._wrappers, True)):
            modes.add({key: [module for module in root.modules() if bool(private.wrapper_prefix(module)) == wraps]})

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._paths

    def entries(self) -> Iterator[tuple[str, torch.Tensor | None]]:
        for module, paths in self._paths.items():
            for name, buffer in private.own_buffers(module).items():
                yield paths[0] + name, buffer

    def save(self, local_state: LocalState) -> None:
        for modes in (self._modules, self._wrappers):
            modes.save(local_state, operator.attrgetter("training"))
        for entry, buffer in self.entries():
            local_state[entry] = self._tensors.to_entry(buffer if buffer is None else local(buffer))

    def load(self, local_state: LocalState) -> None:
        for modes in (self._modules, self._wrappers):
            for _, module, training in modes.saved(local_state):
                module.training = bool(training)
        for module, paths in self._paths.items():
            names = list(private.own_buffers(module))
            paths.sort(key=lambda path: not any(path + name in local_state for name in names))
            for name in names:
                if (data := local_state.get(paths[0] + name)) is not None:
                    self._put_back(module, name, self._tensors.from_entry(data))

    def _put_back(self, module: nn.Module, name: str, saved: torch.Tensor | None) -> None:
        buffers = private.own_buffers(module)
        buffer = buffers[name]
        if buffer is not None and saved is not None and copy_into(local(buffer), saved):
            return
        if is_dtensor(buffer):
            raise UsageError(f"cannot load {self._paths[module][0]}{name}: a sharded buffer fits only its own layout")
        if buffer is not None and saved is not None and _can_take_data(buffer, saved):
            buffer.data = saved  # it has another shape; DDP and the script keep the tensor that they know
        else:
            buffers[name] = saved


class Gradients:
    """Gradients are dropped at a fault, unless the script carries them from one step into the next."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._carried: set[int] = set()  # ids of parameters
        self._tensors = tensors
        self._parameters = _Lists[torch.Tensor](_FLAGS)

    def watch(self, parameters_by_key: Mapping[str, Iterable[torch.Tensor]], may_grow: bool = False) -> None:
        self._parameters.add(parameters_by_key, may_grow)

    def save(self, local_state: LocalState) -> None:
        self._parameters.save(local_state, _flags_of)
        if not self._carried:
            return
        for place, parameter in self._parameters.places():
            if id(parameter) in self._carried:
                local_state[f"gradient {place}"] = self._tensors.to_entry(parameter.grad)

    def load(self, local_state: LocalState) -> None:
        self._carried = set()
        for place, parameter, flags in self._parameters.saved(local_state):
            parameter.requires_grad_(bool(flags & _TRAINS))
            if (entry := local_state.get(f"gradient {place}")) is not None:
                self._carried.add(id(parameter))
            if not flags & _HAS_GRADIENT:
                parameter.grad = None
            elif (saved := self._tensors.from_entry(entry or b"")) is not None:
                parameter.grad = saved
            else:  # an optimizer decays a parameter whose gradient is zero, and leaves one whose is None
                parameter.grad = torch.zeros_like(parameter)

    def note_step(self, stepped: Container[int] | None) -> None:
        """`stepped` has the ids of the parameters that an optimizer has just stepped; None stands for all."""
        if stepped is None:
            self._carried = set()
        else:
            parameters = self._parameters.members.items()
            self._carried = {key for key, parameter in parameters if parameter.grad is not None and key not in stepped}

    def drop(self) -> None:
        for parameter in self._parameters.members.values():
            parameter.grad = None


def _can_take_data(buffer: torch.Tensor, saved: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and not (buffer.is_inference() or buffer.is_sparse or saved.is_sparse)
    return is_plain and (buffer.dtype, buffer.device) == (saved.dtype, saved.device) and buffer.shape != saved.shape


def _flags_of(parameter: torch.Tensor) -> int:
    trains = _TRAINS if parameter.requires_grad else 0
    return trains if parameter.grad is None else trains | _HAS_GRADIENT
