"""DTensors: the piece that this rank has of one, who else has it, and making one again on a new generation's mesh."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
import torch.distributed as dist

from rankguard.state.format.shards import Shard, Spans, extent, ranks_of
from rankguard.state.format.tree import Unpackable
from rankguard.worker.frameworks.torch import private

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to load, and no script has one without it
    return isinstance(value, getattr(module, "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    return private.local_tensor(tensor) if is_dtensor(tensor) else tensor


class Meshes:
    """A description names its mesh by the order in which meshes were met, which each attempt and replica repeats."""

    def __init__(self) -> None:
        self._met: dict[DeviceMesh, int] = {}
        self._shards: dict[tuple[Any, ...], Shard] = {}

    def describe(self, tensor: "DTensor") -> dict[str, Any]:
        """It is the same on all ranks of the mesh."""
        if tensor.device_mesh.get_coordinate() is None:
            raise Unpackable("a DTensor on a mesh that this rank is not part of")
        description = {
            "shape": list(tensor.shape),
            "mesh": self._met.setdefault(tensor.device_mesh, len(self._met)),
            "placements": list(map(private.describe_placement, tensor.placements)),
            "strides": list(tensor.stride()),
        }
        if any(placement.is_partial() for placement in tensor.placements):
            description["summed"] = True
        return description

    def shard(self, tensor: "DTensor") -> Shard:
        shard = self._shard(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))
        if list(local(tensor).shape) != extent(shard.spans):
            raise Unpackable("a DTensor whose local piece is not of the shape that its placements give")
        return shard

    def local_shape(self, description: Any) -> list[int]:
        return extent(self._shard(*self._place(description), tuple(description["shape"])).spans)

    def make(self, description: Any, piece: torch.Tensor) -> "DTensor":
        from torch.distributed.tensor import DTensor

        shape = torch.Size(description["shape"])
        strides = tuple(description["strides"])
        return DTensor.from_local(piece, *self._place(description), run_check=False, shape=shape, stride=strides)

    def _place(self, description: Any) -> tuple["DeviceMesh", tuple[Any, ...]]:
        if description["mesh"] >= len(self._met):
            raise RuntimeError("the saved state has a DTensor on a mesh that no protected item is on")
        return list(self._met)[description["mesh"]], tuple(map(private.make_placement, description["placements"]))

    def _shard(self, mesh: "DeviceMesh", placements: tuple[Any, ...], shape: tuple[int, ...]) -> Shard:
        if (key := (mesh, placements, shape)) not in self._shards:
            here = mesh.get_coordinate() or ()
            size = dist.get_world_size()
            same = tuple(slice(None) if p.is_replicate() else at for p, at in zip(placements, here, strict=True))
            ranks = ranks_of(mesh.mesh.flatten().tolist(), size)
            replicas = ranks_of(mesh.mesh[same].flatten().tolist(), size)
            self._shards[key] = Shard(ranks, replicas, _spans(mesh, placements, shape))
        return self._shards[key]


def _spans(mesh: "DeviceMesh", placements: Sequence[Any], shape: Sequence[int]) -> Spans:
    """Splits each dimension's indices as torch splits the tensor."""
    indices = [torch.arange(size, device="cpu") for size in shape]
    for placement, at, pieces in zip(placements, mesh.get_coordinate() or (), mesh.shape, strict=True):
        if not (placement.is_replicate() or placement.is_partial()):
            indices[placement.dim] = private.split_indices(placement, indices[placement.dim], pieces)[at]
    runs = (np.split(along.numpy(), np.flatnonzero(np.diff(along.numpy()) != 1) + 1) for along in indices)
    return [[[int(run[0]), int(run[-1]) + 1] for run in of_dimension if len(run)] for of_dimension in runs]
