"""Cheap signs that tensors were written to: their version counters, their addresses, and a sample of their bytes.

No counter moves for `p.data = ...`, which changes the address, or for `p.data.copy_()`, which only the sample shows.
"""

import ctypes
import io
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
import xxhash
from torch import nn

from rankguard.state.format.tree import SMALL_BYTES
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.host_memory import host_view
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor, local
from rankguard.worker.frameworks.torch.state.readback import is_on_device

_SAMPLE_BYTES = 64
_SAMPLED_PLACES = 64  # of a large buffer
_SAMPLED_TENSORS = 8  # of one value
_PLAIN = (torch.Tensor, nn.Parameter)

T = TypeVar("T")


class Fingerprints:
    """Tells which of these tensors are written to. All of them are sampled, or read whole by `digest`."""

    def __init__(self, tensors: Iterable[torch.Tensor], digest: Callable[[torch.Tensor], object] | None = None) -> None:
        self._tensors = list(tensors)
        self._digest = digest
        self._sampler = _Sampler()
        self._last = self._read()

    def changed(self) -> tuple[list[int], bool]:
        """The indices of those changed since the last call, and whether one has changed without its counter."""
        before = self._last
        self._last = self._read()
        if self._last == before:
            return [], False
        indices = [index for index, now in enumerate(self._last) if now != before[index]]
        return indices, any(self._last[index][0] == before[index][0] for index in indices)

    def _read(self) -> list[tuple[int, int, bool, object]]:
        tensors = self._tensors
        contents = map(self._digest, tensors) if self._digest else self._sampler.read(tensors)
        trains = [tensor.requires_grad for tensor in tensors]
        return list(zip(private.version_counters(tensors), _addresses(tensors), trains, contents, strict=True))


class Versions:
    """Gives a value that changes when a module's parameters, or the tensors of some data, are written to."""

    def __init__(self) -> None:
        self._modules: dict[nn.Module, _Parameters] = {}

    def of(self, value: object) -> object:
        """None for data that has no tensors."""
        if isinstance(value, nn.Module):
            if value not in self._modules:
                self._modules[value] = _Parameters(value)
            return self._modules[value].version()
        tensors = [leaf for leaf in private.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
        if not tensors:
            return None
        # No addresses, and no views that are kept: a state_dict() may make its tensors anew in each call.
        return private.version_counters(tensors), _Sampler().read(_spread(tensors))


class _Parameters:
    """Those of one module. Its buffers are rank-local, and DDP writes to them in each forward pass."""

    def __init__(self, root: nn.Module) -> None:
        # With max_norm, a forward pass cuts rows down to that norm, and doing so again does no harm.
        embeddings = (module for module in root.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        renormed = {id(module.weight) for module in embeddings if module.max_norm is not None}
        self._places = []  # looked up each time, since a script may put another tensor in a parameter's place
        self._shards = []  # held, since fully_shard puts the gathered ones in their place
        for parameters in map(private.own_parameters, root.modules()):
            for name, parameter in parameters.items():
                if is_dtensor(parameter):
                    self._shards.append(parameter)
                elif parameter is not None and id(parameter) not in renormed:
                    self._places.append((parameters, name))
        tensors = self._plain() + self._shards
        trained = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
        self._sampled = _spread(trained or range(len(tensors)))
        self._sampler = _Sampler()
        self._addresses: list[int] = []

    def version(self) -> object:
        plain = self._plain()
        addresses = _addresses(plain)
        if addresses == self._addresses and not self._shards:
            return private.version_counters(plain), addresses, self._sampler.read_again()
        self._addresses = addresses
        tensors = plain + self._shards
        samples = self._sampler.read([tensors[index] for index in self._sampled if index < len(tensors)])
        return private.version_counters(tensors), addresses, samples

    def _plain(self) -> list[torch.Tensor]:
        return [tensor for parameters, name in self._places if (tensor := parameters.get(name)) is not None]


class _Sampler:
    """Reads a few bytes of each tensor: from host memory as they lie, and from each device with one copy."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[torch.Tensor | None] = []  # they keep the memory alive
        self._on_host: list[ctypes.Array[ctypes.c_char] | bytes] = []  # an operator of torch takes many times as long
        self._on_devices: dict[torch.device, dict[int, torch.Tensor]] = {}

    def read(self, tensors: Sequence[torch.Tensor]) -> list[bytes]:
        pieces = [tensor if type(tensor) in _PLAIN else local(tensor) for tensor in tensors]
        if (addresses := _addresses(pieces)) != self._addresses:
            self._addresses = addresses
            self._make_views(pieces)
        return self.read_again()

    def read_again(self) -> list[bytes]:
        """For tensors that are known to have the same addresses as before."""
        samples = list(map(bytes, self._on_host))
        for views in self._on_devices.values():
            data = io.BytesIO(torch.cat(list(views.values())).cpu().numpy().tobytes())
            for index, view in views.items():
                samples[index] = data.read(len(view))
        return samples

    def _make_views(self, pieces: Sequence[torch.Tensor]) -> None:
        self._views = [
            _middle_bytes(piece) if address and _is_plain(piece) else None
            for piece, address in zip(pieces, self._addresses, strict=True)
        ]
        self._on_host = [b""] * len(pieces)
        self._on_devices = {}
        for index, view in enumerate(self._views):
            if view is None:
                continue
            if is_on_device(view) or not view.is_cpu:
                self._on_devices.setdefault(view.device, {})[index] = view
            else:
                self._on_host[index] = (ctypes.c_char * len(view)).from_address(view.data_ptr())


def _addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    """0 for a tensor that has no memory of its own, as a DTensor, or a sparse or an empty one."""
    try:
        return list(map(torch.Tensor.data_ptr, tensors))
    except RuntimeError:
        return [tensor.data_ptr() if _is_plain(tensor) else 0 for tensor in tensors]


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_nested


def large_weights(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Parameters, each with the piece that this rank has of it."""
    for parameter in module.parameters():
        piece = parameter if type(parameter) in _PLAIN else local(parameter)
        if _is_plain(piece) and piece.nbytes > SMALL_BYTES:
            yield parameter, piece


def frozen_versions(module: nn.Module) -> dict[int, Hashable]:
    """Of its large parameters that do not train, by address. A teacher's average shows only in the sample."""
    return {
        piece.data_ptr(): (*private.version_counters([parameter]), piece.nbytes, _hash_of_sample(piece))
        for parameter, piece in large_weights(module)
        if not parameter.requires_grad
    }


def _hash_of_sample(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(host_view(spread_bytes(tensor).cpu()).tobytes())


def spread_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view with a row of bytes from each of many places, from the tensor's start to near its end."""
    whole = _all_bytes(tensor)
    size = min(_SAMPLE_BYTES, len(whole))
    return whole.as_strided((_SAMPLED_PLACES, size), ((len(whole) - size) // (_SAMPLED_PLACES - 1), 1))


def _middle_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view. The start of a tensor says less: an embedding's first row is often padding, which never changes."""
    whole = _all_bytes(tensor)
    start = max(0, len(whole) - _SAMPLE_BYTES) // 2
    return whole[start : start + _SAMPLE_BYTES]


def _all_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of its storage, from its first element to its last."""
    storage = tensor.untyped_storage()
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.element_size()
    extent = min(elements * tensor.element_size(), storage.nbytes() - start)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(storage, start, (extent,), (1,)) if extent > 0 else view


def _spread(tensors: Sequence[T]) -> Sequence[T]:
    """A few, with the first and the last, since a fault may cut a loop over them short."""
    if len(tensors) <= _SAMPLED_TENSORS:
        return tensors
    return [tensors[index * (len(tensors) - 1) // (_SAMPLED_TENSORS - 1)] for index in range(_SAMPLED_TENSORS)]
