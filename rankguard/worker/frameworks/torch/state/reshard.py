"""Cuts a saved item to the layout that its live object has. Each rank reads only what falls to it."""

from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rankguard.errors import CheckpointError
from rankguard.state.format.reader import SavedArray
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor
from rankguard.worker.frameworks.torch.state.optimizers import stepped_here
from rankguard.worker.frameworks.torch.state.replica_groups import parameters_of
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec


def reshard_module(
    module: nn.Module, live: Mapping[str, Any], whole: Any, keys: Mapping[str, Any], tensors: TensorCodec
) -> Any:
    """`keys` has the saved keys as they are without wrappers."""
    saved = {keys[key][0]: item for key, item in whole.items()}
    prefix = private.wrapper_prefix(module)
    if odd := saved.keys() ^ {key.removeprefix(prefix) for key in live}:
        raise CheckpointError(f"only the {'checkpoint' if min(odd) in saved else 'model'} has {min(odd)}")
    return {key: cut_like(item, saved[key.removeprefix(prefix)], tensors) for key, item in live.items()}


def reshard_optimizer(optimizer: Optimizer, whole: Any, tensors: TensorCodec) -> Any:
    parameters = parameters_of(optimizer)
    here = stepped_here(optimizer)
    saved_count = sum(len(group["params"]) for group in whole["param_groups"])
    if saved_count != len(parameters):
        raise ValueError(f"the saved optimizer has {saved_count} parameters, and this one {len(parameters)}")

    def cut(parameter: torch.Tensor, saved: Any) -> Any:
        is_counter = (
            isinstance(saved, SavedArray) and not saved.shape and (parameter.dim() or saved.name.endswith("/step"))
        )
        return cut_like(None if is_counter else parameter, saved, tensors)

    state = {
        index: {name: cut(parameters[index], saved) for name, saved in entries.items()}
        for index, entries in whole["state"].items()
        if id(parameters[index]) in here
    }
    return cut_like(None, whole | {"state": {}}, tensors) | {"state": state}


def cut_like(live: Any, saved: Any, tensors: TensorCodec) -> Any:
    """An array becomes a DTensor where `live` has one in its place, and is otherwise put together."""
    if isinstance(saved, SavedArray) and is_dtensor(live):
        if saved.shape != list(live.shape):
            raise CheckpointError(
                f"{saved.name} has the shape {saved.shape}, so it cannot be cut like {list(live.shape)}"
            )
        if "summed" in (description := tensors.meshes.describe(live)):
            raise CheckpointError(f"{saved.name} cannot be cut into the terms of a sum")
        piece = tensors.from_raw(*saved.cut(tensors.meshes.shard(live).spans), share=False)
        return tensors.meshes.make(description, piece)
    if isinstance(saved, SavedArray):
        return tensors.from_raw(*saved.whole(), share=False)
    if isinstance(saved, dict):
        live_items = live if isinstance(live, dict) else {}
        saved.update({key: cut_like(live_items.get(key), item, tensors) for key, item in saved.items()})
    elif isinstance(saved, list | tuple):
        padded = chain(live if isinstance(live, list | tuple) else (), repeat(None))
        return type(saved)(cut_like(model, item, tensors) for model, item in zip(padded, saved, strict=False))
    return saved
