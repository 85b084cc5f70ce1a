"""Tells which elements of a long container have changed inside, as after `stats[index].seen += 1`."""

import math
from collections import deque
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

from rankguard.worker.discovery.values.kinds import SCALARS, Kinds
from rankguard.worker.discovery.watch.quiet import QuietNodes

_DEPTH = 4


class ElementWatch:
    """It sees members that are added, removed or replaced, and no write to an array."""

    def __init__(self, kinds: Kinds, most_members: float = math.inf) -> None:
        self._owns_class = kinds.script.owns_class
        self._most_members = most_members
        self._elements: dict[int, object] = {}  # by id
        self._quiet = QuietNodes[int]()

    def follow(self, elements: Iterable[object]) -> None:
        """From now on, these and no others. New ones are left out once they have `most_members` in all."""
        before = self._elements
        self._elements = {id(element): element for element in list(elements) if type(element) not in SCALARS}
        for key in before.keys() - self._elements.keys():
            self._quiet.remove(key)
        room = self._most_members
        for key in self._elements.keys() - before.keys():
            if room > 0:
                views = self._views(self._elements[key], _DEPTH)
                self._quiet.add(key, views)
                room -= sum(map(len, views))

    def changed(self) -> set[int]:
        """The ids of those that have changed since the last call."""
        keys = self._quiet.changed()
        for key in keys:
            self._quiet.remove(key)
            self._quiet.add(key, self._views(self._elements[key], _DEPTH))
        return set(keys)

    def _views(self, value: Any, depth: int) -> list[Collection[Any]]:
        cls = type(value)
        members: Collection[Any]
        if issubclass(cls, dict):
            members = dict.values(value)
        elif cls in (list, deque, set) or issubclass(cls, tuple):
            members = value
        elif cls.__dictoffset__ and not issubclass(cls, type) and self._owns_class(cls):
            members = object.__getattribute__(value, "__dict__").values()
        else:
            return []
        below = list(members) if depth > 1 and not SCALARS.issuperset(map(type, members)) else []
        inner = (self._views(member, depth - 1) for member in below if type(member) not in SCALARS)
        own = [] if issubclass(cls, tuple) else [members]
        return [*own, *chain.from_iterable(inner)]
