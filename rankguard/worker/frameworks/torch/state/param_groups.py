"""Parameter groups that a script adds or extends as it trains: they are recorded by name, and made again."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from rankguard.errors import UsageError
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state import schedules
from rankguard.worker.frameworks.torch.state.replica_groups import is_zero_optimizer

# Checkpoints have these keys, so the strings must never change.
_RECORD = "rankguard_added"  # in a group of the optimizer's state_dict
_NAMES = "names"
_FUNCTION = "function"

# For each group: its size if the set-up gives it, or else a record of what it has.
Layout = list[int | dict[str, Any]]
NamedParameters = Callable[[], Mapping[str, torch.Tensor]]


class ParamGroups:
    """Those of one optimizer."""

    def __init__(self, key: str, optimizer: Optimizer, named: NamedParameters, warn: Callable[[str], None]) -> None:
        self._key = key
        self._optimizer = optimizer
        self._named = named
        self._warn = warn
        self.take_as_given()

    def take_as_given(self) -> None:
        """The groups that are there now need no record."""
        self._remember([len(group["params"]) for group in self._optimizer.param_groups])

    def layout(self) -> Layout:
        groups = self._optimizer.param_groups
        if [(id(group["params"]), len(group["params"])) for group in groups] != self._signature:
            self._remember(list(self._describe()))
        return self._layout

    def has_records(self) -> bool:
        return any(isinstance(entry, dict) for entry in self.layout())

    def write_records(self, _: Optimizer, state: dict[str, Any]) -> None:
        """A hook for after state_dict()."""
        for group, entry in zip(state["param_groups"], self.layout(), strict=False):
            if isinstance(entry, dict):
                group[_RECORD] = entry

    def read_records(self, _: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """A hook for before load_state_dict(). It gives the optimizer the groups that the state has."""
        groups = state["param_groups"]
        self.fit([group.get(_RECORD, len(group["params"])) for group in groups])
        plain = [{name: value for name, value in group.items() if name != _RECORD} for group in groups]
        return state | {"param_groups": plain}

    def fit(self, layout: Layout) -> None:
        """Where the set-up's own groups differ they are left as they are, so that the load fails."""
        groups = self._optimizer.param_groups
        live = self.layout()
        if layout == live:
            return
        # Code that ran again may have added a group too early, since that which added the one before was left out.
        for index, (now, entry) in enumerate(zip(live, layout, strict=False)):
            if _names(now) != _names(entry) and _names(now) and _names(now) in map(_names, layout[index:]):
                self.cut(index)
                live = self.layout()
                break
        for index, entry in enumerate(layout):
            if isinstance(entry, dict) and index <= len(groups):
                self._fill(index, entry[_NAMES])
            elif isinstance(entry, int) and index < len(live) and isinstance(live[index], dict):
                del groups[index]["params"][entry:]
        if all(isinstance(entry, dict) for entry in live[len(layout) :]):
            self.cut(len(layout))
        if [len(group["params"]) for group in groups] == list(map(_size, layout)):
            self._extend_schedules(layout)
            self._remember(layout)

    def cut(self, count: int) -> None:
        """Keeps that many groups, and the state of their parameters."""
        optimizer = self._optimizer
        dropped = optimizer.param_groups[count:]
        if not dropped:
            return
        del optimizer.param_groups[count:]
        for parameter in (parameter for group in dropped for parameter in group["params"]):
            optimizer.state.pop(parameter, None)
        if is_zero_optimizer(optimizer):
            private.forget_dropped_groups(optimizer)
        for schedule in schedules.schedules_of(optimizer):
            schedules.cut_lists(schedule, count)

    def _remember(self, layout: Layout) -> None:
        self._layout = layout
        self._lists = [group["params"] for group in self._optimizer.param_groups]  # held, so that no id is used again
        self._signature = [(id(parameters), len(parameters)) for parameters in self._lists]
        self._parameters = list(map(tuple, self._lists))

    def _describe(self) -> Iterator[int | dict[str, Any]]:
        for index, group in enumerate(self._optimizer.param_groups):
            if index < len(self._parameters) and _are_same(group["params"], self._parameters[index]):
                yield self._layout[index]
            else:
                yield self._record(index, group["params"])

    def _record(self, index: int, parameters: Sequence[torch.Tensor]) -> dict[str, Any]:
        by_id = {id(parameter): name for name, parameter in reversed(list(self._named().items()))}
        names = [by_id.get(id(parameter)) for parameter in parameters]
        lists = [found for found in self._functions() if index < len(found)]
        function = schedules.refer_to_function(lists, index) if lists and index else None
        if None in names:
            self._warn(self._unnamed_parameter(index))
        if lists and index >= len(self._layout) and function is None:
            self._warn(self._unnamed_function(index))
        return {_NAMES: names, _FUNCTION: function} if lists else {_NAMES: names}

    def _fill(self, index: int, names: list[str | None]) -> None:
        """The script may have added the group again itself. Then it supplies the parameters that have no name."""
        groups = self._optimizer.param_groups
        named = self._named()
        own = dict(enumerate(groups[index]["params"])) if index < len(groups) else {}
        parameters: list[Any] = [named.get(name or "", own.get(position)) for position, name in enumerate(names)]
        for name, parameter in zip(names, parameters, strict=True):
            if parameter is None:
                gone = f"group {index} of {self._key!r} had the parameter {name!r}, which is gone"
                raise UsageError(gone if name else self._unnamed_parameter(index))
        if index < len(groups):
            groups[index]["params"][:] = parameters
        else:  # the options are loaded next, but some have no default
            required = [name for name in groups[0] if name in self._optimizer.defaults or name == "param_names"]
            self._optimizer.add_param_group({name: groups[0][name] for name in required} | {"params": parameters})

    def _extend_schedules(self, layout: Layout) -> None:
        """Their other lists come with their own state."""
        records = {i: entry for i, entry in enumerate(layout) if isinstance(entry, dict) and _FUNCTION in entry}
        for functions in self._functions() if records else ():
            while (index := len(functions)) in records:
                if (function := schedules.find_function(functions, records[index][_FUNCTION])) is None:
                    raise UsageError(self._unnamed_function(index))
                functions.append(function)

    def _functions(self) -> list[list[Any]]:
        return schedules.functions_of(schedules.schedules_of(self._optimizer))

    def _unnamed_parameter(self, index: int) -> str:
        return (
            f"group {index} of {self._key!r} was given a parameter that is in no protected model, so it comes back "
            "only if the set-up adds it again; make it in the set-up, and pass it to job.protect()"
        )

    def _unnamed_function(self, index: int) -> str:
        return (
            f"the function that the schedule was given for group {index} of {self._key!r} comes back only if the "
            "set-up adds it again; use that of an earlier group, or one that reads no local variable"
        )


def _size(entry: int | dict[str, Any]) -> int:
    return entry if isinstance(entry, int) else len(entry[_NAMES])


def _names(entry: int | dict[str, Any]) -> list[str | None]:
    return [] if isinstance(entry, int) else list(entry[_NAMES])


def _are_same(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
