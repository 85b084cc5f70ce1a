"""Most of what a script can reach never changes. One pass in C over all those members shows that none has."""

from collections.abc import Collection
from itertools import chain
from operator import is_
from typing import Any, Generic, TypeVar

N = TypeVar("N")


class QuietNodes(Generic[N]):
    def __init__(self) -> None:
        self.views: dict[N, list[Collection[Any]]] = {}  # live views of each node's members
        self._members: dict[N, list[Any]] = {}
        self._all_views: list[Collection[Any]] = []
        self._all_members: list[Any] = []
        self._is_stale = False

    def add(self, node: N, views: list[Collection[Any]]) -> None:
        if views:
            self.views[node] = views
            self._members[node] = list(chain.from_iterable(views))
            self._is_stale = True

    def remove(self, node: N) -> None:
        if self.views.pop(node, None):
            del self._members[node]
            self._is_stale = True

    def settle(self) -> None:
        """Lets go of the members of nodes that were removed."""
        if self._is_stale:
            self._all_views = list(chain.from_iterable(self.views.values()))
            self._all_members = list(chain.from_iterable(self._members.values()))
            self._is_stale = False

    def changed(self) -> list[N]:
        self.settle()
        if hold(self._all_views, self._all_members):
            return []
        return [node for node, views in self.views.items() if not hold(views, self._members[node])]


def hold(views: list[Collection[Any]], members: list[Any]) -> bool:
    return sum(map(len, views)) == len(members) and all(map(is_, chain.from_iterable(views), members))
