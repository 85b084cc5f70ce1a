"""Finds the modules and optimizers whose state a protected object saves: a wrapper's inner optimizer, say."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.replica_groups import is_zero_optimizer

_DEPTH = 4
_MEMBERS = 256  # of one object or container
_OBJECTS = 10_000

Part = nn.Module | Optimizer


def saved_parts(key: str, value: Any) -> dict[str, Part]:
    """By path. An object may refer to an optimizer and not save it, so this sees which its state_dict() reaches."""
    parts: dict[str, Part] = {key: value} if isinstance(value, Part) else {}
    kinds = Optimizer if isinstance(value, nn.Module) else Part
    inner = {path: part for path, part in _members(key, value) if isinstance(part, kinds) and _has_hooks(part)}
    if not inner:
        return parts
    reached = set()
    with contextlib.ExitStack() as hooks:
        for part in inner.values():
            hooks.enter_context(part.register_state_dict_pre_hook(lambda part, *_: reached.add(id(part))))
        value.state_dict()
    return parts | {path: part for path, part in inner.items() if id(part) in reached}


def _has_hooks(part: Part) -> bool:
    return private.has_load_hooks(part) if isinstance(part, Optimizer) else not isinstance(part, torch.jit.ScriptModule)


def _members(key: str, root: object) -> Iterator[tuple[str, Any]]:
    """Breadth first, so each has its shortest path."""
    seen = {id(root)}
    queue = deque([(key, root, 0)])
    while queue and len(seen) < _OBJECTS:
        path, value, depth = queue.popleft()
        for name, member in islice(_children(value), _MEMBERS):
            if id(member) not in seen:
                seen.add(id(member))
                yield f"{path}.{name}", member
                if depth < _DEPTH and not isinstance(member, nn.Module):
                    queue.append((f"{path}.{name}", member, depth + 1))


def _children(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, type | ModuleType | FunctionType | torch.Tensor | LRScheduler) or is_zero_optimizer(value):
        return ()
    if isinstance(value, dict):
        return ((name, member) for name, member in islice(value.items(), _MEMBERS) if isinstance(name, str | int))
    return enumerate(value) if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).items()
