"""The options of a parameter group, such as its rate, in a form that can be compared and stored as JSON."""

import operator
from typing import Any

import numpy as np
import torch

from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, copy_into

_AS_JSON = (type(None), bool, int, float, str)
_LONGEST = 8  # a longer list or tensor is state, as that of a parameter is
_NOT_OPTIONS = ("params", "param_names")

# By name. A value is itself if JSON keeps its type, and else a list of one string, which has it packed.
Options = dict[str, Any]
Group = dict[str, Any]


class OptionReader:
    """Follows one group. It encodes only what has changed, and gives the same dict while nothing has."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._tensors = tensors
        self._seen: Group = {}
        self._mutable: list[str] = []  # lists and tensors, which may change in place
        self._options: Options = {}

    def read(self, group: Group) -> Options:
        seen = self._seen
        if len(group) == len(seen) and all(map(operator.is_, group.values(), seen.values())) and not self._mutable:
            return self._options
        options = {}
        mutable = []
        for name, value in group.items():
            if name in self._options and value is seen[name] and name not in self._mutable:
                options[name] = self._options[name]
            elif name not in _NOT_OPTIONS and _is_small(value):
                options[name] = encode(value, self._tensors)
                if _is_mutable(value):
                    mutable.append(name)
        self._seen = dict(group)
        self._mutable = mutable
        self._options = options
        return options


def encode(value: object, tensors: TensorCodec) -> Any:
    return value if type(value) in _AS_JSON else [pack(value, tensors).to_bytes().hex()]


def decode(option: Any, tensors: TensorCodec) -> Any:
    return unpack(Packed.from_bytes(bytes.fromhex(option[0])), tensors) if isinstance(option, list) else option


def assign(group: Group, now: Options, wanted: Options, tensors: TensorCodec) -> None:
    for name in now.keys() - wanted.keys():
        del group[name]
    for name, option in wanted.items():
        if name not in now or now[name] != option:
            old = group.get(name)
            new = decode(option, tensors)
            if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and copy_into(old, new)):
                group[name] = new


def _is_small(value: Any) -> bool:
    if type(value) in (tuple, list):
        return len(value) <= _LONGEST and all(map(_is_small, value))
    if type(value) is torch.Tensor:
        return bool(value.numel() <= _LONGEST)
    return type(value) in _AS_JSON or isinstance(value, np.number | np.bool_)


def _is_mutable(value: Any) -> bool:
    return any(map(_is_mutable, value)) if type(value) is tuple else isinstance(value, list | torch.Tensor)
