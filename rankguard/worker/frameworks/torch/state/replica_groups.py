"""Which ranks hold a model or an optimizer together, by its wrappers, its meshes, and what the script has declared."""

import operator
import sys
from collections import ChainMap
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from rankguard.state.format.shards import EVERYONE, Ranks, common, ranks_of
from rankguard.state.format.tree import Unpackable
from rankguard.worker.frameworks.torch.accelerate import private as accelerate
from rankguard.worker.frameworks.torch.fabric import private as fabric
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor

# Looked up only if the script has imported them.
_REFUSED = {
    ("torch.distributed.optim", "PostLocalSGDOptimizer"): "whose ranks diverge between its averages",
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): "whose flat parameters hide their layout; use fully_shard",
    ("deepspeed", "DeepSpeedEngine"): "which keeps its state and its groups to itself; use fully_shard",
}


def is_zero_optimizer(value: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ()))


def zero_inside(value: Any) -> Any:
    """The ZeroRedundancyOptimizer in Accelerate's or Fabric's wrapper, whose state_dict() would gather all shards.

    Any other value is returned as it is.
    """
    is_wrapper = accelerate.is_prepared_optimizer(value) or fabric.is_fabric_optimizer(value)
    return value.optimizer if is_wrapper and is_zero_optimizer(value.optimizer) else value


def parameters_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Optimizer):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    return list(value.parameters()) if isinstance(value, nn.Module) else []


def refuse_unknown_sharding(value: object) -> None:
    for part in value.modules() if isinstance(value, nn.Module) else [value]:
        for (module, name), why in _REFUSED.items():
            if isinstance(part, getattr(sys.modules.get(module), name, ())):
                raise Unpackable(f"a {name}, {why}")


def ranks_in(group: Any) -> Ranks:
    rank = dist.get_rank()
    size = dist.get_world_size()
    if isinstance(group, DeviceMesh):
        group = group.mesh.flatten().tolist()
    elif isinstance(group, dist.ProcessGroup):
        group = dist.get_process_group_ranks(group)
    try:
        ranks = set(map(operator.index, group))
    except TypeError:
        raise Unpackable("given to per_group() without this rank's process group, mesh or list of ranks") from None
    if rank not in ranks or not ranks <= set(range(size)):
        raise Unpackable(
            f"given to per_group() with ranks {sorted(ranks)}, which must include {rank} and be below {size}"
        )
    return ranks_of(ranks, size)


class ReplicaGroups:
    def __init__(self) -> None:
        self._declared: dict[int, Ranks] = {}  # by parameter
        self._wrapped: dict[DistributedDataParallel, dict[int, Ranks]] = {}

    def declare(self, value: object, ranks: Ranks) -> None:
        if isinstance(value, nn.Module):
            self._declared.update(dict.fromkeys(map(id, value.parameters()), ranks))

    def forget_wrapped(self) -> None:
        """The script may have given a wrapped model other parameters."""
        self._wrapped = {}

    def of(self, value: object, wrappers: Iterable[DistributedDataParallel]) -> Ranks | None:
        """None if nothing says."""
        if is_zero_optimizer(zero_inside(value)):
            return ranks_of([dist.get_rank()], dist.get_world_size())
        known = ChainMap(self._declared, *reversed(list(map(self._kept_equal, wrappers))))
        meshes = {p.device_mesh for p in parameters_of(value) if is_dtensor(p) and id(p) not in self._declared}
        groups = [known[id(p)] for p in parameters_of(value) if id(p) in known] + list(map(ranks_in, meshes))
        if groups:
            return common(groups)
        return EVERYONE if isinstance(value, AveragedModel) else None

    def _kept_equal(self, wrapper: DistributedDataParallel) -> dict[int, Ranks]:
        """By parameter. It is remembered, since the search for state asks about each layer of a model."""
        if wrapper not in self._wrapped:
            named = wrapper.module.named_parameters()
            ids = (id(parameter) for name, parameter in named if name not in wrapper.parameters_to_ignore)
            self._wrapped[wrapper] = dict.fromkeys(ids, ranks_in(wrapper.process_group))
        return self._wrapped[wrapper]
