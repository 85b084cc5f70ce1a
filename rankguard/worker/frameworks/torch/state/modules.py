"""What is rank-local in a module: its buffers, and its train or eval mode."""

import operator
from collections.abc import Iterator

import torch
from torch import nn

from rankguard.errors import UsageError
from rankguard.state.format.local_state import BUFFER, MODES, LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.flag_lists import FlagLists
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor, local
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, copy_into


class Buffers:
    """Batch-norm statistics differ between ranks, and DDP hands rank 0's to all, so no peer's would do."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._tensors = tensors
        self._paths: dict[nn.Module, list[str]] = {}  # under each key that has the module; the first is for saving
        self._modules = FlagLists[nn.Module](MODES + "modules")
        self._wrappers = FlagLists[nn.Module](MODES + "wrappers")  # apart, because another launch may have none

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


def _can_take_data(buffer: torch.Tensor, saved: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and not (buffer.is_inference() or buffer.is_sparse or saved.is_sparse)
    return is_plain and (buffer.dtype, buffer.device) == (saved.dtype, saved.device) and buffer.shape != saved.shape
