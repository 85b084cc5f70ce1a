"""Makes shared items of the models, optimizers and other large state that the script has not named.

Rank-local state is copied whenever it changes, and shared state only at a fault or a snapshot.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from rankguard.errors import UsageError
from rankguard.state.format.local_state import FOUND
from rankguard.state.format.tree import Unpackable
from rankguard.worker.comm.exchange import as_int64
from rankguard.worker.discovery.search import Search
from rankguard.worker.discovery.values.kinds import SCALARS
from rankguard.worker.discovery.values.paths import is_under
from rankguard.worker.discovery.watch.arrays import ArrayNode
from rankguard.worker.discovery.watch.holder import Holder
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.discovery.watch.tree import Tree
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.interpreter.frames import UNBOUND
from rankguard.worker.local_state.stateful import is_object, is_stateful
from rankguard.worker.protected.item import Item
from rankguard.worker.protected.items import Protected

_SMALLEST_BYTES = 1 << 20
_MOST_STEPS_APART = 8  # on average, between two changes


def share(search: Search, path: str, value: object) -> None:
    item = search.protected.add_found(FOUND + path, value)
    if not is_object(value):
        search.context.shared[path] = item


def share_replicated(search: Search) -> bool:
    """Those that a wrapper or a mesh keeps equal. Returns whether there were any."""
    tree = search.tree
    found = [(node, parts) for node in tree.nodes() if (parts := _replicated_parts(tree, node))]
    taken = {id(item.value) for item in search.protected.items.values()}
    has_added = False
    for node, parts in sorted(found, key=lambda candidate: -len(candidate[1])):
        if not any(id(part) in taken or search.coverage.is_part(part) for part in parts):
            share(search, node.place.path, node.value)
            taken.update(map(id, parts))
            has_added = True
    return has_added


class Offers:
    """Found state that is large and changes often. Each vote carries the digest of one, until all have had a turn."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._waiting: list[str] = []
        self._offered = ""
        self._uncommitted: list[str] = []  # the keys of items that belong to no commit yet

    def renew(self, steps: int) -> None:
        """`steps` have run since the tree's count of written bytes was cleared."""
        tree = self._search.tree
        least = _SMALLEST_BYTES * steps / _MOST_STEPS_APART
        variables = (node for root in tree.roots.values() for node in root.children.values())
        busy = (node for node in variables if tree.written[node.place.root] >= least)
        paths = {node.place.path for node in _candidates(tree, busy)}
        self._waiting = self._waiting or sorted(paths.difference(self._search.item_paths))

    def clear(self) -> None:
        self._waiting = []

    def next_digest(self) -> int:
        """0 if there is none."""
        if not self._waiting:
            return 0
        self._offered = self._waiting.pop(0)
        return _digest(self._offered, self._search.value_at(self._offered), self._search.protected)

    def accept(self) -> None:
        share(self._search, self._offered, self._search.value_at(self._offered))
        self._uncommitted.append(FOUND + self._offered)

    def drop_entries_of_committed(self) -> None:
        if self._uncommitted and any(map(self._search.protected.is_committed, self._uncommitted)):
            self._uncommitted = []
            self._search.build_again()


def drop_replaced(search: Search) -> bool:
    """As a loop starts: the code before it may have made another optimizer, say. Returns whether it has."""
    dropped = False
    for path in search.item_paths:
        value = search.value_at(path)
        if value is UNBOUND or not (
            path in search.context.shared or value is search.protected.items[FOUND + path].value
        ):
            search.protected.drop_found(FOUND + path)
            search.context.shared.pop(path, None)
            dropped = True
    return dropped


def _replicated_parts(tree: Tree, node: Node) -> list[object]:
    if isinstance(node, Holder) and node.kind in (Kind.OBJECT, Kind.STATEFUL) and not node.made_as:
        return tree.inspector.replicated_parts(node.value)
    return []


def _candidates(tree: Tree, nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        path = FOUND + node.place.path
        entries = tree.entries.items() if node.is_changed else ()
        if sum(len(data) for name, data in entries if is_under(name, path)) < _SMALLEST_BYTES:
            continue
        if _can_be_item(tree, node):
            yield node
        elif not (is_stateful(node.value) and tree.inspector.kind_of(node.value)):
            yield from _candidates(tree, node.children.values())


def _can_be_item(tree: Tree, node: Node) -> bool:
    """A later attempt must have its like from the set-up. The whole of it is stored, so it must hold no text."""
    if is_object(node.value):
        is_framework_object = tree.inspector.kind_of(node.value) is not None
        return isinstance(node, Holder) and not node.made_as and is_framework_object and not _has_covered(tree, node)
    return _is_numeric(tree, node)


def _has_covered(tree: Tree, node: Holder) -> bool:
    holders = (child for child in node.children.values() if isinstance(child, Holder))
    aliases = any(child.target for child in node.children.values() if is_object(child.value))
    return aliases or id(node.value) in tree.kinds.saved_fields or any(_has_covered(tree, child) for child in holders)


def _is_numeric(tree: Tree, node: Node) -> bool:
    if not isinstance(node, Holder):
        return isinstance(node, ArrayNode) or (type(node) is Node and type(node.value) not in (str, bytes))
    if node.kind is Kind.FUNCTION:  # a static field of a pytree
        return not node.is_changed
    has_text = any(type(member) is str for member in node.members.values())
    children = (child for child in node.children.values() if type(child.value) not in SCALARS)
    return not has_text and all(_is_numeric(tree, child) for child in children)


def _digest(path: str, value: Any, protected: Protected) -> int:
    """0 if it cannot be a shared item."""
    try:
        if not is_object(value):
            protected.objects.adopt(FOUND + path, value, None)
        packed = Item(path, value, is_rank_local=False, generator=None).read(protected.objects)
    except (UsageError, Unpackable):
        return 0
    # A batch is split over the ranks too, and as a shared item with no replica it would cost steps at each death.
    if not is_object(value) and any(len(packed.replicas(index)) == 1 for index in packed.shards):
        return 0
    digests = packed.digests(replicated_only=True)
    return as_int64(xxhash.xxh3_64_intdigest(repr([path, digests]).encode()))
