"""All that the script's variables lead to, as a tree of nodes. A capture brings their entries up to date."""

from collections.abc import Callable, Iterable, Set
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayLost
from rankguard.worker.discovery.values.construction import NotRestorable
from rankguard.worker.discovery.values.paths import prefixes_of
from rankguard.worker.discovery.values.variables import FrameVariables, Variables
from rankguard.worker.discovery.watch.arrays import ArrayNode
from rankguard.worker.discovery.watch.context import Context, Origin, Place, Problem
from rankguard.worker.discovery.watch.factory import NodeFactory
from rankguard.worker.discovery.watch.holder import Holder
from rankguard.worker.discovery.watch.node import Node, NodeTable
from rankguard.worker.frameworks.inspection import Kind


class Tree(NodeTable):
    def __init__(self, context: Context, roots: Iterable[Variables], saved: LocalState, homes: dict[int, str]) -> None:
        """`saved` are the entries that the values go on from, by path. `homes` has those values' paths, by id."""
        super().__init__(context)
        self.roots: dict[str, Holder] = {}  # by prefix
        self._factory = NodeFactory(self)
        self.saved = saved
        self.saved_prefixes = prefixes_of(saved)
        self.saved_homes = {key: path for key, path in homes.items() if path in saved or path in self.saved_prefixes}
        for variables in roots:
            if isinstance(variables, FrameVariables):  # a global is a better home than a local, since it lasts
                self._watch_new_globals()
            names = variables.names
            variables.names = []
            variables.assignable = None
            self._add_root(variables).watch_too(names)
        self._settle(thorough=False)
        self.saved = {}
        self.saved_prefixes = set()
        self.saved_homes = {}
        self.written.clear()

    def node_for(self, parent: Node, key: Any, place: Place, value: Any, origin: Origin) -> Node | None:
        return self._factory.node_for(parent, key, place, value, origin)

    def long_node_for(self, node: Node, made_as: tuple[str, Any] | None) -> Node:
        assert node.parent
        return self._factory.long_node((self, node.parent, node.key, node.place, node.value), made_as, is_changed=True)

    def set_roots(self, roots: Iterable[Variables]) -> None:
        """As a later loop starts, perhaps in other frames."""
        by_prefix = {variables.prefix: variables for variables in roots}
        for prefix, root in list(self.roots.items()):
            if by_prefix.get(prefix) is not root.value:
                self.roots.pop(prefix).drop()
        for prefix, variables in by_prefix.items():
            self.activate(self.roots.get(prefix) or self._add_root(variables))
            variables.assignable = None

    def expect_writes(self, assigned: frozenset[str], mutated: frozenset[str]) -> None:
        """What the loop's code can write is looked at closely from the start."""
        self.mutated = mutated
        for node in list(self.quiet.views):
            if isinstance(node, Holder) and node.kind is Kind.OBJECT and not assigned.isdisjoint(node.members):
                self.activate(node)
        for group in self._factory.groups.values():
            group.is_stale = True

    def expect_variables(self, assigned: Set[str], attributes: Set[str]) -> None:
        """Until the loop ends, a variable that no code assigns is not read, unless it is a global."""
        for root in self.roots.values():
            variables = root.value
            variables.assignable = None
            self.activate(root)
            self._try(root, root.poll)
            if variables.is_of_module:
                if assigned.isdisjoint(variables.names) and attributes.isdisjoint(variables.names):
                    self.stop_polling(root)
                    self.quiet.add(root, [variables.values.values()])
            elif isinstance(variables, FrameVariables):
                free = variables.code.co_freevars
                variables.assignable = [name for name in variables.names if name in assigned or name in free]
                if not variables.assignable:
                    self.stop_polling(root)
            else:
                self.stop_polling(root)

    def capture(self, thorough: bool) -> None:
        """Unless it is `thorough`, it looks only at what has changed before."""
        if thorough:
            for node in self.quiet.changed():
                self.activate(node)
        if not (self.active or self.idle or self._factory.groups):
            return
        for node in self._in_order_of_polling():
            if node in self.active:
                self._try(node, node.poll)
        for node in list(self.idle) if thorough else ():
            if node in self.idle:
                self._try(node, node.poll)
                if node.is_changed and node in self.idle:
                    self.activate(node)
        while self.new_iterators:  # or their positions would seem to come from the code before the next capture
            if (node := self.new_iterators.pop()) in self.active:
                self._try(node, node.poll)
        self._settle(thorough)

    def recheck(self) -> None:
        for node in [*self.active, *self.idle]:
            self._try(node, node.recheck)
        for group in self._factory.groups.values():
            self._write(group.recheck())
        self._settle(thorough=False)

    def nodes(self) -> list[Node]:
        return [node for root in self.roots.values() for node in root.subtree()]

    def _in_order_of_polling(self) -> list[Node]:
        """The first read of a device brings all that is expected by then, so nodes that read at once come last."""
        nodes = list(self.active)
        if self.inspector.batches_reads:
            nodes.sort(key=lambda node: node.reads_in_poll)
            for node in nodes:
                node.expect()
        return nodes

    def _add_root(self, variables: Variables) -> Holder:
        root = Holder(self, None, None, Place(variables.prefix, "", ()), variables, Kind.VARIABLES)
        self.roots[variables.prefix] = root
        self.activate(root)
        return root

    def _watch_new_globals(self) -> None:
        for namespace, names in iter(self.context.reach.take_globals, None):
            prefix = f"{namespace.get('__name__')}:"
            root = self.roots.get(prefix) or self._add_root(Variables(prefix, namespace))
            root.watch_too(sorted(names))
            self.activate(root)

    def _try(self, node: Node, look: Callable[[], None]) -> None:
        try:
            look()
        except NotRestorable as error:
            self.context.problems.append(Problem(node.place, f"it holds {error}"))
            self.stop_polling(node)
        except ArrayLost:  # it was donated, so the script is done with it
            pass

    def _write(self, nodes: list[ArrayNode]) -> None:
        for node in nodes:
            try:
                node.write()
            except NotRestorable as error:
                self.context.problems.append(Problem(node.place, f"it is {error}"))

    def _settle(self, thorough: bool) -> None:
        groups = self._factory.groups
        while self.orphans:
            alias, was_changed = self.orphans.popitem()
            if alias in self.aliases.get(id(alias.value), ()) and self.path_of(alias.value) != alias.target:
                alias.start_again(self.origin_at(alias.place) if was_changed or alias.is_changed else Origin.SETUP)
        if self.context.reach.has_news:
            self._watch_new_globals()
        for group in groups.values():
            if thorough or group.is_active or group.is_stale:
                self._write(group.changed())
            if group.is_stale:
                group.renew(self.mutated)
        if self.unwritten and not self.inspector.may_put_off_reads:
            for node, write in list(self.unwritten.items()):
                write()
                del self.unwritten[node]
        self.quiet.settle()
