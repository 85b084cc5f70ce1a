"""Reads an optimizer's state, and loads it into the objects that are there. Parameters are numbered as if unsharded."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from rankguard.worker.frameworks.torch.state.replica_groups import is_zero_optimizer, parameters_of
from rankguard.worker.frameworks.torch.state.small_reads import state_dict_of
from rankguard.worker.frameworks.torch.state.tensors import copy_into


def read_optimizer(optimizer: Any) -> Any:
    """Or any other object with a state_dict, which may have an optimizer inside."""
    if not is_zero_optimizer(optimizer):
        return state_dict_of(optimizer)
    # Its own state_dict() wants all shards gathered on one rank first.
    own = optimizer.optim.state
    state = {index: own[parameter] for index, parameter in enumerate(parameters_of(optimizer)) if own.get(parameter)}
    return Optimizer.state_dict(optimizer) | {"state": state}


def write_optimizer(optimizer: Any, loaded: dict[str, Any]) -> None:
    if not is_zero_optimizer(optimizer):
        optimizer.load_state_dict(loaded)
        return
    # Each of its steps hands the groups' settings down to the local optimizer.
    Optimizer.load_state_dict(optimizer, loaded | {"state": {}})
    optimizer.optim.state.clear()
    parameters = parameters_of(optimizer)
    optimizer.optim.state.update({parameters[index]: state for index, state in loaded["state"].items()})


def stepped_here(optimizer: Any) -> set[int]:
    """The ids of the parameters whose state this rank keeps."""
    return set(map(id, parameters_of(optimizer.optim if is_zero_optimizer(optimizer) else optimizer)))


def objects_of(optimizer: Any) -> list[object]:
    """The optimizer, and the containers that hold its state."""
    groups = optimizer.param_groups
    local = objects_of(optimizer.optim) if is_zero_optimizer(optimizer) else []
    return [optimizer, optimizer.state, groups, *groups, *(group["params"] for group in groups), *local]


@contextlib.contextmanager
def loading_in_place(optimizer: Optimizer, keeps_tensors: bool) -> Iterator[None]:
    """torch's load makes new groups and a new state dict, which would cut off the script's names for the old ones.

    Hooks undo that before the load returns, so it works inside a wrapper's own load_state_dict() too. With
    `keeps_tensors`, the state is copied into the tensors that are there.
    """
    load = _Load(keeps_tensors)
    with (
        optimizer.register_load_state_dict_pre_hook(load.before),
        optimizer.register_load_state_dict_post_hook(load.after, prepend=True),
    ):
        yield


class _Load:
    def __init__(self, keeps_tensors: bool) -> None:
        self._keeps_tensors = keeps_tensors

    def before(self, optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
        self._groups = optimizer.param_groups
        self._state = optimizer.state
        self._defaults = dict(optimizer.defaults)  # loading adds one, which a later group would get
        return loaded | {"state": _by_parameter(optimizer, loaded)}

    def after(self, optimizer: Optimizer) -> None:
        tensors = _fill_tensors(self._groups, optimizer.param_groups)
        for old, new in zip(self._groups, optimizer.param_groups, strict=True):
            _refill(old, {name: tensors.get(id(value), value) for name, value in new.items()})
        if self._keeps_tensors:
            for key, new in optimizer.state.items():
                _keep_tensors(self._state.get(key), new)
        _refill(self._state, {key: _refill(self._state.get(key), new) for key, new in optimizer.state.items()})
        _refill(optimizer.defaults, self._defaults)
        optimizer.param_groups = self._groups
        optimizer.state = self._state


def _by_parameter(optimizer: Optimizer, loaded: dict[str, Any]) -> dict[Any, Any]:
    """torch takes state under any other key than a parameter's number as it is.

    Under the number, it would round fp32 moments to their parameter's dtype, and search all groups for each tensor.
    """
    places = {
        index: (parameter, bool(saved.get("fused") or saved.get("capturable")))
        for saved, group in zip(loaded["param_groups"], optimizer.param_groups, strict=False)
        for index, parameter in zip(saved["params"], group["params"], strict=False)
    }
    state = {}
    for key, value in loaded["state"].items():
        if key in places:
            parameter, counts_on_device = places[key]
            state[parameter] = _moved(value, parameter.device, counts_on_device)
        else:
            state[key] = value
    return state


def _moved(value: Any, device: torch.device, with_step: bool) -> Any:
    """A checkpoint may come from another kind of device. Most optimizers count their steps on the host."""
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.to(device)
    if isinstance(value, dict):
        return {
            name: _moved(member, device, with_step) if with_step or name != "step" else member
            for name, member in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_moved(member, device, with_step) for member in value)
    return value


def _fill_tensors(old_groups: list[dict[str, Any]], new_groups: list[dict[str, Any]]) -> dict[int, torch.Tensor]:
    """Copies tensor options into the old ones, and returns those by the ids of the new. Groups may share one."""
    filled: dict[int, torch.Tensor] = {}
    taken: set[int] = set()
    for old, new in zip(old_groups, new_groups, strict=True):
        for name, value in new.items():
            target = old.get(name)
            if not (isinstance(value, torch.Tensor) and isinstance(target, torch.Tensor)):
                continue
            is_free = id(value) not in filled and id(target) not in taken
            if is_free and copy_into(target, value):
                filled[id(value)] = target
                taken.add(id(target))
    return filled


def _keep_tensors(old: object, new: object) -> None:
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in new.items():
            target = old.get(name)
            if isinstance(value, torch.Tensor) and isinstance(target, torch.Tensor) and copy_into(target, value):
                new[name] = target


def _refill(old: object, new: Any) -> Any:
    if old is new or not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    old.clear()
    old.update(new)
    return old
