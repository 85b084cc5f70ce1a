"""What a script sees of its protected items: `State`, `per_rank` and `per_group`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankguard.errors import UsageError
from rankguard.worker.protected.item import Item


@dataclass(frozen=True)
class PerRank:
    value: object


def per_rank(value: object) -> Any:
    """Marks an item of `job.protect()` as one that differs between ranks."""
    return PerRank(value)


@dataclass(frozen=True)
class PerGroup:
    value: object
    group: object


def per_group(value: object, group: object) -> Any:
    """Marks an item of `job.protect()` as one that only the ranks of `group` share: a pipeline stage, or experts.

    `group` is a process group, a device mesh or a list of ranks, and has this rank in it. Other ranks name theirs.
    """
    return PerGroup(value, group)


class State:
    """The protected items, as attributes that can be read and assigned."""

    _items: dict[str, Item]
    _assign: Callable[[Item, object], None]

    def __init__(self, items: dict[str, Item], assign: Callable[[Item, object], None]) -> None:
        vars(self).update(_items=items, _assign=assign)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_items", ()):
            raise AttributeError(f"{name!r} was not passed to job.protect()")
        self._items[name].was_read = True
        return self._items[name].value

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._items:
            raise UsageError(f"cannot assign state.{name}: pass {name}=... to job.protect() first")
        self._assign(self._items[name], value)

    def __repr__(self) -> str:
        return f"State({', '.join(self._items)})"
