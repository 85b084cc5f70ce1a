"""Chooses the node for a value, and how often it is polled."""

from typing import Any

from rankguard.state.format.tree import ArrayLost
from rankguard.worker.discovery.values.clocks import clock_of
from rankguard.worker.discovery.values.construction import NotRestorable
from rankguard.worker.discovery.values.coverage import DATA, PROTECTED
from rankguard.worker.discovery.values.encoding import CLOCK, HANDLE, LONG, REFERENCE
from rankguard.worker.discovery.values.handles import needs_stand_in
from rankguard.worker.discovery.values.kinds import CONTAINERS
from rankguard.worker.discovery.values.paths import POSITION
from rankguard.worker.discovery.watch.arrays import ArrayGroup, ArrayNode
from rankguard.worker.discovery.watch.context import Origin, Place, Problem
from rankguard.worker.discovery.watch.holder import Holder
from rankguard.worker.discovery.watch.leaves import Alias, AsyncHandleNode, GeneratorNode, IteratorNode
from rankguard.worker.discovery.watch.lengths import is_long
from rankguard.worker.discovery.watch.long_containers import LongContainer
from rankguard.worker.discovery.watch.node import Node, NodeTable
from rankguard.worker.frameworks.inspection import Kind

MOST_DEPTH = 64
MOST_NODES = 200_000  # under one variable

_Slot = tuple[NodeTable, Node, Any, Place, Any]  # the arguments of a node: its table, parent, key, place and value


class NodeFactory:
    def __init__(self, table: NodeTable) -> None:
        self.groups: dict[tuple[str, bool, bool], ArrayGroup] = {}
        self._table = table
        self._context = table.context
        self._kinds = table.kinds
        self._too_large: set[str] = set()

    def node_for(self, parent: Node, key: Any, place: Place, value: Any, origin: Origin) -> Node | None:
        context = self._context
        if context.is_ignored(place):
            return None
        if item := context.shared.get(place.path):
            item.value = value
        try:
            return self._node_for(parent, key, place, value, origin)
        except ArrayLost:  # it was donated, so the script is done with it
            return None
        except NotRestorable as error:
            if origin is Origin.SKIPPED:
                context.note_made(place)
            else:
                cure = "make it before the loop, or between two loops"
                context.problems.append(Problem(place, f"a step makes it {error}", cure))
            return None if origin.is_given else self.node_for(parent, key, place, value, Origin.SETUP)

    def long_node(self, slot: _Slot, made_as: tuple[str, Any] | None, is_changed: bool) -> Node:
        node = LongContainer(*slot)
        self._table.register(node)
        try:
            node.open(made_as, is_changed)
            self._poll_often_if_changed(node)
        except NotRestorable as error:
            self._context.problems.append(Problem(node.place, f"it holds {error}"))
        return node

    def _node_for(self, parent: Node, key: Any, place: Place, value: Any, origin: Origin) -> Node | None:
        table = self._table
        slot = (table, parent, key, place, value)
        kind = self._kinds.of(value)
        if kind in (Kind.OBJECT, Kind.FUNCTION, Kind.OPAQUE):
            self._context.reach.add(place.names[-1], value)
        if (target := self._target_of(place, value, kind)) is not None:
            return self._alias(Alias(*slot), origin, target)
        if kind is Kind.PLAIN or (not origin.is_given and table.codec.has_name(value)):
            return self._plain(Node(*slot), origin)
        is_part = self._context.coverage.is_part(value) and id(value) not in self._kinds.saved_fields
        if is_part or self._is_past_limits(place):
            return None
        if kind is Kind.ARRAY:
            return self._array(ArrayNode(*slot), origin)
        if kind is Kind.GENERATOR and (generator := table.codec.generator(value)):
            generator_node = GeneratorNode(*slot)
            generator_node.open(origin, generator)
            return self._changed_by_use(generator_node)
        if kind is Kind.OPAQUE and origin is Origin.STEP and table.inspector.is_async_handle(value):
            async_handle = AsyncHandleNode(*slot)
            async_handle.open()
            return async_handle
        if kind in (Kind.OPAQUE, Kind.ITERATOR) and origin is Origin.STEP and self._needs_stand_in(place, value):
            handle = Node(*slot)
            handle.store(HANDLE)
            table.register(handle)
            return handle
        if kind in (Kind.OPAQUE, Kind.ITERATOR):
            return self._other(slot, origin if kind is Kind.ITERATOR else Origin.SETUP)
        table.mutable.add(place.names[-1])
        if kind in CONTAINERS and self._is_long(value, place):
            made_as = None if origin.is_given else table.codec.builder.describe(value, kind)
            node = self.long_node(slot, made_as, is_changed=not origin.is_given)
        else:
            node = self._holder(Holder(*slot, kind), origin)
        table.watch_attributes(node, origin)
        return node

    def _target_of(self, place: Place, value: Any, kind: Kind) -> str | None:
        table = self._table
        if (place.in_state_dict and kind is not Kind.ARRAY) or (place.depth == 1 and place.path.startswith(PROTECTED)):
            return None
        if kind is Kind.PLAIN:
            return self._context.coverage.path_of(value, kind) if hasattr(type(value), "shape") else None
        if (saved := table.saved.get(place.path, b"")).startswith(REFERENCE):
            return saved[1:].decode()
        table.find_home_as_given(value)
        target = table.path_of(value) or table.saved_homes.get(id(value))
        return None if target == place.path else target

    def _is_past_limits(self, place: Place) -> bool:
        if place.depth <= MOST_DEPTH and self._table.sizes[place.root] <= MOST_NODES:
            return False
        if place.root not in self._too_large:
            self._too_large.add(place.root)
            limit = f"{MOST_DEPTH} levels" if place.depth > MOST_DEPTH else f"{MOST_NODES:,} objects"
            variable = Place(place.root, place.root, place.names[:1])
            self._context.problems.append(Problem(variable, f"it has more than {limit}, which is too many to watch"))
        return True

    def _alias(self, node: Alias, origin: Origin, target: str) -> Node:
        node.open(Origin.STEP if node.place.path in self._context.shared else origin, target)
        self._table.register(node)
        if not target.startswith(DATA):
            self._table.mutable.add(node.place.names[-1])
        elif node.is_changed:  # the item may move on without it
            self._table.activate(node)
        return node

    def _plain(self, node: Node, origin: Origin) -> Node | None:
        if origin.is_given:
            return node if node.take_saved() else None
        may_be_clock = node.place.names[-1] in self._context.reach.clocks
        node.is_number = type(node.value) in (int, float) and not may_be_clock
        clock = clock_of(node.value) if may_be_clock else None
        node.store(CLOCK + clock.encode() if clock else self._table.codec.encode_member(node.key, node.value))
        return node

    def _array(self, node: ArrayNode, origin: Origin) -> Node | None:
        table = self._table
        is_attribute = isinstance(node.parent, Holder) and node.parent.kind is Kind.OBJECT
        if is_attribute and node.key not in self._context.reach.read and table.inspector.is_activation(node.value):
            return None
        node.open(Origin.SETUP if origin.is_given and node.place.in_data_source else origin)
        table.register(node)
        table.mutable.add(node.place.names[-1])
        is_numpys = table.inspector.kind_of(node.value) is None
        key = (node.place.root, node.is_new, is_numpys)
        if key not in self.groups:
            self.groups[key] = ArrayGroup(table.inspector)
        self.groups[key].add(node)
        return node

    def _other(self, slot: _Slot, origin: Origin) -> Node:
        """An iterator, a loader that keeps a position, or something that is left alone."""
        value = slot[-1]
        if hasattr(type(value), "__iter__" if origin is Origin.SETUP else "__next__") and self._is_followed(value):
            iterator = IteratorNode(*slot)
            iterator.open(origin)
            self._changed_by_use(iterator)
            self._table.activate(iterator)
            if origin is Origin.STEP:
                self._table.new_iterators.append(iterator)
            return iterator
        node = Node(*slot)
        node.take_saved()
        self._table.register(node)
        return node

    def _holder(self, node: Holder, origin: Origin) -> Node:
        table = self._table
        node.open(origin)
        if node.kind is Kind.STATEFUL and not table.inspector.is_constant(node.value):
            table.inspector.note_stateful(node.value)
            table.changed_by_use.add(node.place.names[-1])
        views = None if node.place.in_state_dict or node.is_changed else self._kinds.views(node.value, node.kind)
        if views is None:
            self._poll_often_if_changed(node)
        else:
            table.quiet.add(node, views)
        if node.kind is Kind.OBJECT and table.inspector.is_data_source(node.value):
            table.changed_by_use.add(node.place.names[-1])
            if self._is_followed(node.value):
                place = node.place._replace(path=node.place.path + POSITION)
                position = IteratorNode(table, node, POSITION, place, node.value)
                position.open(Origin.SETUP)
                node.children[POSITION] = position
                table.activate(position)
        return node

    def _changed_by_use(self, node: Node) -> Node:
        self._table.register(node)
        self._table.changed_by_use.add(node.place.names[-1])
        self._poll_often_if_changed(node)
        return node

    def _poll_often_if_changed(self, node: Node) -> None:
        (self._table.active if node.is_changed else self._table.idle)[node] = None

    def _needs_stand_in(self, place: Place, value: object) -> bool:
        if not hasattr(type(value), "close") or (hasattr(type(value), "__next__") and self._is_followed(value)):
            return False
        return needs_stand_in(value, self._context.reach.tests(place.names[-1]))

    def _is_followed(self, value: object) -> bool:
        return value is not self._context.loader and self._context.iterators.tracks(value)

    def _is_long(self, container: Any, place: Place) -> bool:
        if place.path in self._table.saved or place.path in self._table.saved_prefixes:
            return self._table.saved.get(place.path, b"").startswith(LONG)
        return is_long(container, self._kinds, place.in_data_source)
