"""Reads and loads an optimizer's state. Its parameters are numbered in one way, however it is sharded."""

from typing import Any

import torch
from torch.optim import Optimizer

from rankguard.worker.frameworks.torch.state.replica_groups import is_zero_optimizer, parameters_of


def read_optimizer(optimizer: Any) -> Any:
    if not is_zero_optimizer(optimizer):
        return optimizer.state_dict()
    # Its own state_dict() wants all shards gathered on one rank first.
    own = optimizer.optim.state
    state = {index: own[parameter] for index, parameter in enumerate(parameters_of(optimizer)) if own.get(parameter)}
    return Optimizer.state_dict(optimizer) | {"state": state}


def write_optimizer(optimizer: Any, loaded: dict[str, Any]) -> None:
    if is_zero_optimizer(optimizer):  # each of its steps hands the groups' settings down to the local optimizer
        Optimizer.load_state_dict(optimizer, loaded | {"state": {}})
        optimizer.optim.state.clear()
        parameters = parameters_of(optimizer)
        optimizer.optim.state.update({parameters[index]: state for index, state in loaded["state"].items()})
        return
    optimizer.load_state_dict(loaded)
    # Loading casts the tensors to their parameter's dtype, which would round fp32 moments.
    for index, parameter in enumerate(parameters_of(optimizer)):
        for name, saved in loaded.get("state", {}).get(index, {}).items():
            if not isinstance(saved, torch.Tensor):
                continue
            cast = optimizer.state[parameter].get(name)
            if getattr(cast, "dtype", None) != saved.dtype:
                optimizer.state[parameter][name] = saved


def stepped_here(optimizer: Any) -> set[int]:
    """The ids of the parameters whose state this rank keeps."""
    return set(map(id, parameters_of(optimizer.optim if is_zero_optimizer(optimizer) else optimizer)))
