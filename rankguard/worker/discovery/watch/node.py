"""A node watches the value in one variable, attribute or item. The table has all nodes, and their entries."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from rankguard.state.format.local_state import FOUND, LocalState
from rankguard.worker.discovery.values.paths import ATTRIBUTES
from rankguard.worker.discovery.watch.context import Context, Origin, Place, Problem
from rankguard.worker.discovery.watch.quiet import QuietNodes

MOST_BYTES = 2 << 30  # of all entries


class Node:
    """This base class is for a value that cannot change: one that is immutable, or that is left alone."""

    is_number = False  # that is stored as it is, unlike a reading of a clock
    reads_in_poll = False  # it may read a device's memory there
    target: str | None = None  # of a second name: the path at which the value is kept

    def __init__(self, table: "NodeTable", parent: "Node | None", key: Any, place: Place, value: Any) -> None:
        self.table = table
        self.parent = parent
        self.key = key
        self.place = place
        self.value = value
        self.children: dict[Any, Node] = {}
        self.is_changed = False  # it has an entry, or something under it has

    def poll(self) -> None:
        """Looks for changes inside the value."""

    def expect(self) -> None:
        """Tells the framework what the coming poll is likely to read."""

    def recheck(self) -> None:
        """Looks for the changes that `poll` is too quick to see."""

    def subtree(self) -> list["Node"]:
        nodes = [self]
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def store(self, data: bytes, suffix: str = "") -> None:
        self.table.put(self.place, suffix, data)
        self.note_change()

    def note_change(self) -> None:
        node: Node | None = self
        while node and not node.is_changed:
            node.is_changed = True
            node = node.parent

    def take_saved(self, suffix: str = "") -> bytes:
        """After a restore: goes on with the entry that the value was restored from, if there is one."""
        data = self.table.saved.get(self.place.path + suffix, b"")
        if data:
            self.store(data, suffix)
        return data

    def set_child(self, key: Any, make: Callable[[], "Node | None"] = lambda: None) -> None:
        """The old child goes first, since the new one has its path."""
        if old := self.children.pop(key, None):
            old.drop()
        if child := make():
            self.children[key] = child

    def start_again(self, origin: Origin) -> None:
        """Has the value get another node."""
        if parent := self.parent:
            parent.set_child(self.key, lambda: self.table.node_for(parent, self.key, self.place, self.value, origin))

    def substitute(self, key: Any, member: object) -> None:
        """Puts a stand-in in a member's place. Raises TypeError if that cannot be assigned."""
        raise TypeError

    def drop(self) -> None:
        """Its place has another value now, or is gone."""
        for child in self.children.values():
            child.drop()
        self.children = {}
        self.table.remove(self.place.path)
        self.table.stop_polling(self)
        self.table.unregister(self)


class NodeTable:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.codec = context.codec
        self.kinds = context.codec.kinds
        self.inspector = self.kinds.inspector
        self.entries: LocalState = {}
        self.written: Counter[str] = Counter()  # bytes, by variable
        self.sizes: Counter[str] = Counter()  # nodes, by variable
        self.homes: dict[int, str] = {}  # by id: the path of the node of each value that has one
        self.aliases: defaultdict[int, dict[Node, None]] = defaultdict(dict)  # by id: the value's second names
        self.orphans: dict[Node, bool] = {}  # those whose value has lost its node; with whether it had changed
        # How often a node is polled.
        self.active: dict[Node, None] = {}  # in each capture
        self.new_iterators: list[Node] = []  # made by a step, and not polled yet
        self.idle: dict[Node, None] = {}  # once a step, until it changes
        self.quiet = QuietNodes[Node]()  # when a pass over all their members shows a change
        self.unwritten: dict[Node, Callable[[], None]] = {}  # arrays that await a device's copy, with their writes
        # While the tree is built.
        self.saved: LocalState = {}
        self.saved_prefixes: set[str] = set()
        self.saved_homes: dict[int, str] = {}
        # Names, to compare with those that the script's code can write.
        self.attributes: set[str] = set()
        self.mutable: set[str] = set()
        self.changed_by_use: set[str] = set()  # generators and the like
        self.changed: set[str] = set()
        self.mutated: frozenset[str] = frozenset()  # whose contents the loop's code changes
        # Of the running capture.
        self.at_vote = False
        self.at_step_start = False
        self.replayed: Callable[[str], bool] | None = None  # unless the changes are a step's
        self._bytes = 0

    def node_for(self, parent: Node, key: Any, place: Place, value: Any, origin: Origin) -> Node | None:
        """None if there is nothing to watch."""
        raise NotImplementedError

    def long_node_for(self, node: Node, made_as: tuple[str, Any] | None) -> Node:
        """For a container that has grown."""
        raise NotImplementedError

    def watch_attributes(self, node: Node, origin: Origin) -> None:
        """Gives a container of the script's own class a child for its attributes."""
        if (attributes := self.kinds.container_attributes(node.value, self.kinds.of(node.value))) is not None:
            place = node.place._replace(path=node.place.path + ATTRIBUTES, depth=node.place.depth + 1)
            node.set_child(ATTRIBUTES, lambda: self.node_for(node, ATTRIBUTES, place, attributes, origin))

    def path_of(self, value: object) -> str | None:
        """A number is taken for the id of a value."""
        if type(value) is int:
            return self.context.coverage.path_of_id(value) or self.homes.get(value)
        return self.context.coverage.path_of(value, self.kinds.of(value)) or self.homes.get(id(value))

    def find_home_as_given(self, value: object) -> None:
        """If an unchanged value has lost its node, a second name that the set-up has given it takes over."""
        for alias, was_changed in list(self.orphans.items()):
            is_as_given = alias.value is value and not (was_changed or alias.is_changed)
            if is_as_given and alias in self.aliases.get(id(value), ()) and id(value) not in self.homes:
                alias.start_again(Origin.SETUP)

    def origin_at(self, place: Place) -> Origin:
        if self.replayed is None:
            return Origin.STEP
        return Origin.REPLAYED if self.replayed(place.root) else Origin.SKIPPED

    def put(self, place: Place, suffix: str, data: bytes) -> None:
        name = FOUND + place.path + suffix
        old = self.entries.get(name, b"")
        if data == old:
            return
        self.entries[name] = data
        self.changed.update(place.names)
        self.written[place.root] += len(data)
        self._bytes += len(data) - len(old)
        if self._bytes > MOST_BYTES and len(data) > len(old):
            why = f"with it, the state that the script has not named is over {MOST_BYTES >> 30} GiB"
            self.context.problems.append(Problem(place, why))

    def remove(self, path: str) -> None:
        self._bytes -= len(self.entries.pop(FOUND + path, b""))

    def activate(self, node: Node) -> None:
        self.stop_polling(node)
        self.active[node] = None

    def stop_polling(self, node: Node) -> None:
        self.active.pop(node, None)
        self.idle.pop(node, None)
        self.quiet.remove(node)

    def register(self, node: Node) -> None:
        if node.target is not None:
            self.aliases[id(node.value)][node] = None
        elif not node.place.in_state_dict:
            self.homes[id(node.value)] = node.place.path
            self.sizes[node.place.root] += 1

    def unregister(self, node: Node) -> None:
        key = id(node.value)
        if node.target is not None:
            self.aliases[key].pop(node, None)
            if not self.aliases[key]:
                del self.aliases[key]
        elif self.homes.get(key) == node.place.path:
            del self.homes[key]
            self.sizes[node.place.root] -= 1
            self.orphans |= dict.fromkeys(self.aliases.get(key, ()), node.is_changed)
