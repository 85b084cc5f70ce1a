"""Cheap signs that tensors were written to: their version counters, their addresses, and a sample of their bytes.

No counter moves for `p.data = ...`, which changes the address, or for `p.data.copy_()`, which only the sample shows.
A sample of a tensor on a device costs no copy of its own: see `device_reads`.
"""

import ctypes
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import nn

from rankguard.state.format.hashing import hashes_of
from rankguard.state.format.tree import SMALL_BYTES
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state import reductions
from rankguard.worker.frameworks.torch.state.device_reads import Sample, Watch, device_reads
from rankguard.worker.frameworks.torch.state.host_memory import host_view
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor, local
from rankguard.worker.frameworks.torch.state.readback import is_on_device
from rankguard.worker.frameworks.torch.state.staging import DeviceBytes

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
        self._sampler = _Sampler(is_thorough=digest is not None)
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
        contents = self._sampler.read(tensors)
        if self._digest:
            pairs = zip(tensors, contents, strict=True)
            contents = [sample if isinstance(sample, Sample) else self._digest(tensor) for tensor, sample in pairs]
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
        return private.version_counters(tensors), _Sampler(is_of_item=True).read(_spread(tensors))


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
        self._sampler = _Sampler(is_of_item=True)
        self._addresses: list[int] = []

    def version(self) -> object:
        plain = self._plain()
        addresses = _addresses(plain)
        if addresses == self._addresses and not (self._shards or self._sampler.watches):
            return private.version_counters(plain), addresses, self._sampler.read_again()
        self._addresses = addresses
        tensors = plain + self._shards
        samples = self._sampler.read([tensors[index] for index in self._sampled if index < len(tensors)])
        return private.version_counters(tensors), addresses, samples

    def _plain(self) -> list[torch.Tensor]:
        return [tensor for parameters, name in self._places if (tensor := parameters.get(name)) is not None]


class _Sampler:
    """Reads a few bytes of each tensor. If it `is_thorough`, a sample on a device covers all of the tensor."""

    def __init__(self, is_of_item: bool = False, is_thorough: bool = False) -> None:
        self.watches: dict[int, Watch] = {}  # of those on a device
        self._is_of_item = is_of_item
        self._is_thorough = is_thorough
        self._addresses: list[int] = []
        self._views: list[torch.Tensor] = []  # they keep the memory alive
        self._on_host: list[ctypes.Array[ctypes.c_char] | bytes] = []  # an operator of torch takes many times as long

    def read(self, tensors: Sequence[torch.Tensor]) -> list[object]:
        pieces = [tensor if type(tensor) in _PLAIN else local(tensor) for tensor in tensors]
        if (addresses := _addresses(pieces)) != self._addresses:
            self._make_views(pieces, addresses)
        samples = self.read_again()
        if watches := self.watches:
            versions = private.version_counters([tensors[index] for index in watches])
            for index, sample in zip(watches, device_reads.sample(list(watches.values()), versions), strict=True):
                samples[index] = sample
        return samples

    def read_again(self) -> list[object]:
        """For tensors in host memory that are known to have the same addresses as before."""
        return list(map(bytes, self._on_host))

    def _make_views(self, pieces: Sequence[torch.Tensor], addresses: list[int]) -> None:
        self._addresses = []
        self._views = []
        self._on_host = [b""] * len(pieces)
        self.watches = {}
        for index, piece in enumerate(pieces):
            if not (addresses[index] and _is_plain(piece)):
                continue
            view = _middle_bytes(piece)
            self._views.append(view)
            if piece.is_cpu and not is_on_device(piece):
                self._on_host[index] = (ctypes.c_char * len(view)).from_address(view.data_ptr())
            elif self._is_thorough and piece.nbytes > _SAMPLE_BYTES:
                self.watches[index] = watch_digest(piece)
            else:
                self.watches[index] = device_reads.watch(view, _as_sample, self._is_of_item)
        self._addresses = addresses


def watch_digest(tensor: torch.Tensor) -> Watch:
    return device_reads.watch(_all_bytes(tensor), _sums)


def watch_spread(tensor: torch.Tensor) -> Watch:
    return device_reads.watch(_all_bytes(tensor), _flat_spread)


def _as_sample(flat: torch.Tensor) -> torch.Tensor:
    """It sets the watch apart from one that reads a tiny tensor's value."""
    return flat


def _sums(flat: torch.Tensor) -> torch.Tensor:
    return reductions.row_sums([flat])[0]


def _flat_spread(flat: torch.Tensor) -> torch.Tensor:
    return _spread_over(flat).reshape(-1)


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
    frozen = [(parameter, piece) for parameter, piece in large_weights(module) if not parameter.requires_grad]
    samples = [_flat_spread(_all_bytes(piece)) for _, piece in frozen]
    hashes = hashes_of([DeviceBytes(flat) if is_on_device(flat) else host_view(flat.cpu()) for flat in samples])
    return {
        piece.data_ptr(): (*private.version_counters([parameter]), piece.nbytes, of_sample)
        for (parameter, piece), of_sample in zip(frozen, hashes, strict=True)
    }


def spread_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view with a row of bytes from each of many places, from the tensor's start to near its end."""
    return _spread_over(_all_bytes(tensor))


def _spread_over(whole: torch.Tensor) -> torch.Tensor:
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
