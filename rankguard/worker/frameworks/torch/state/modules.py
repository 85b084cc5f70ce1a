"""Loads a module, and keeps what is rank-local in it: its buffers, and its train or eval mode."""

import operator
from collections.abc import Iterator

import torch
from torch import nn

from rankguard.errors import UsageError
from rankguard.state.format.local_state import BUFFER, MODES, LocalState, NoteInexact
from rankguard.state.format.tree import Packed, unpack
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.flag_lists import FlagLists
from rankguard.worker.frameworks.torch.state.large_buffers import LargeBuffers
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor, local
from rankguard.worker.frameworks.torch.state.small_buffers import SmallBuffers
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, copy_into

_Named = list[tuple[str, torch.Tensor]]

_SMALL_BYTES = 64 << 10
_PLAIN = (torch.Tensor, nn.Parameter)
_is_training = operator.attrgetter("training")
_FOUND_LATE = (
    "a part of this large buffer was written in a way that torch does not count, as through .data or numpy, and that "
    "was noticed only later. Write to the buffer itself, under torch.no_grad()"
)


class Buffers:
    """Batch-norm statistics differ between ranks, and DDP hands rank 0's to all, so no peer's would do."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._note_inexact: NoteInexact = lambda name, why: None
        self._tensors = tensors
        self._had_buffers = False  # at the last save
        self._small = SmallBuffers(tensors)
        self._large = LargeBuffers(tensors, self._note_found_late)
        # Each module, with its path under each key that has it; the first is for saving. By id, since the hash of
        # one of torchmetrics' modules changes with its state.
        self._paths: dict[int, tuple[nn.Module, list[str]]] = {}
        self._modules = FlagLists[nn.Module](MODES + "modules")
        self._wrappers = FlagLists[nn.Module](MODES + "wrappers")  # apart, because another launch may have none

    def watch(self, key: str, root: nn.Module) -> None:
        """A buffer's entry has the same name in any wrapper, so that it carries over to another."""
        prefix = private.wrapper_prefix(root)
        for path, module in root.named_modules():
            _, paths = self._paths.setdefault(id(module), (module, []))
            paths.append(f"{BUFFER}{key}/" + f"{path}.".lstrip(".").removeprefix(prefix))
        for modes, wraps in ((self._modules, False), (self._wrappers, True)):
            modes.add({key: [module for module in root.modules() if bool(private.wrapper_prefix(module)) == wraps]})

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._paths

    def entries(self) -> Iterator[tuple[str, torch.Tensor | None]]:
        for module, paths in self._paths.values():
            for name, buffer in private.own_buffers(module).items():
                yield paths[0] + name, buffer

    def save(self, local_state: LocalState) -> None:
        self._modules.save(local_state, _is_training)
        self._wrappers.save(local_state, _is_training)
        if not (self._had_buffers or any(private.own_buffers(module) for module, _ in self._paths.values())):
            return
        small, large, others = self._by_kind()
        self._had_buffers = bool(small or large)
        self._small.save(small, local_state)
        self._large.save(large, local_state)
        for entry, buffer in others:
            local_state[entry] = self._tensors.to_entry(buffer)

    def report_to(self, note_inexact: NoteInexact) -> None:
        self._note_inexact = note_inexact

    def check(self, local_state: LocalState) -> None:
        _, large, _ = self._by_kind()
        self._large.check(large, local_state)

    def load(self, local_state: LocalState) -> None:
        """A buffer that has the saved bytes is not written to."""
        for modes in (self._modules, self._wrappers):
            for _, module, training in modes.saved(local_state):
                module.training = bool(training)
        for module, paths in self._paths.values():
            names = list(private.own_buffers(module))
            paths.sort(key=lambda path: not any(path + name in local_state for name in names))
        small, large, _ = self._by_kind()
        now: LocalState = {}
        self._small.save(small, now)
        intact = {entry for entry, data in now.items() if local_state.get(entry) == data}
        for entry, buffer in large:
            if entry in local_state and self._large.holds(entry, buffer, local_state[entry]):
                intact.add(entry)
        for module, paths in self._paths.values():
            for name in list(private.own_buffers(module)):
                if (entry := paths[0] + name) in local_state and entry not in intact:
                    self._put_back(module, name, local_state[entry])

    def _by_kind(self) -> tuple[_Named, _Named, list[tuple[str, torch.Tensor | None]]]:
        """The small and the large among those that are plain and strided, and all others."""
        small = []
        large = []
        others = []
        for entry, buffer in self.entries():
            piece = buffer if buffer is None or type(buffer) in _PLAIN else local(buffer)
            if piece is None or type(piece) not in _PLAIN or piece.layout is not torch.strided or piece.is_nested:
                others.append((entry, piece))
            elif piece.nbytes <= _SMALL_BYTES:
                small.append((entry, piece))
            else:
                large.append((entry, piece))
        return small, large, others

    def _note_found_late(self, entry: str) -> None:
        self._note_inexact(entry.removeprefix(BUFFER).replace("/", ".", 1), _FOUND_LATE)

    def _put_back(self, module: nn.Module, name: str, data: bytes) -> None:
        buffers = private.own_buffers(module)
        buffer = buffers[name]
        saved = self._tensors.from_entry(data)
        if buffer is not None and saved is not None and copy_into(local(buffer), saved):
            return
        if is_dtensor(buffer):
            _, paths = self._paths[id(module)]
            raise UsageError(f"cannot load {paths[0]}{name}: a sharded buffer fits only its own layout")
        if buffer is not None and saved is not None and _can_take_data(buffer, saved):
            buffer.data = saved  # it has another shape; DDP and the script keep the tensor that they know
        else:
            buffers[name] = saved


def load_module(module: nn.Module, state: Packed, tensors: TensorCodec) -> None:
    whole = module.state_dict()  # has the buffers, and the version numbers that loading consults
    extra_state = any(key.endswith("_extra_state") for key in whole)  # which the module would keep
    loaded = unpack(state, tensors, share=not extra_state)
    # torch skips the copy of a tensor into itself only if it knows both as one storage.
    whole.update({key: value for key, value in loaded.items() if not _is_same_memory(whole.get(key), value)})
    if getattr(module.load_state_dict, "__func__", None) is nn.Module.load_state_dict:
        private.load_module(module, whole)
    else:
        module.load_state_dict(whole)


def _is_same_memory(one: object, other: object) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return False
    pieces = [local(one), local(other)]
    if any(type(piece) not in _PLAIN or piece.layout is not torch.strided for piece in pieces):
        return False
    first, second = ((piece.data_ptr(), piece.dtype, piece.shape, piece.stride()) for piece in pieces)
    return first == second


def _can_take_data(buffer: torch.Tensor, saved: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and not (buffer.is_inference() or buffer.is_sparse or saved.is_sparse)
    return is_plain and (buffer.dtype, buffer.device) == (saved.dtype, saved.device) and buffer.shape != saved.shape
