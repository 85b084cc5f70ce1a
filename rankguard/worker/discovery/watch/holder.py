"""The node of a value with members: the variables of a frame, an object, or a container that is not long."""

from collections.abc import Collection
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

from rankguard.worker.discovery.values.construction import NotRestorable
from rankguard.worker.discovery.values.coverage import DATA
from rankguard.worker.discovery.values.encoding import SHAPE, Shape
from rankguard.worker.discovery.values.kinds import CONTAINERS, SCALARS, has_stable_keys, path_segment
from rankguard.worker.discovery.values.paths import ATTRIBUTES
from rankguard.worker.discovery.values.secrets import is_secret
from rankguard.worker.discovery.values.variables import FrameVariables
from rankguard.worker.discovery.watch.context import Context, Origin, Place
from rankguard.worker.discovery.watch.lengths import MOST_MEMBERS, has_become_long
from rankguard.worker.discovery.watch.node import Node, NodeTable
from rankguard.worker.discovery.watch.quiet import hold
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.interpreter.frames import UNBOUND

_NAMED = (Kind.VARIABLES, Kind.OBJECT, Kind.FUNCTION)


class Holder(Node):
    """A member that is a scalar gets a node only once it has changed."""

    def __init__(self, table: NodeTable, parent: Node | None, key: Any, place: Place, value: Any, kind: Kind) -> None:
        super().__init__(table, parent, key, place, value)
        self.kind = kind
        self.reads_in_poll = kind is Kind.STATEFUL
        self.members: dict[Any, Any] = {}
        self.made_as: tuple[str, Any] | None = None  # unless it is the value that the set-up has made
        self._views: list[Collection[Any]] | None = None  # once it is polled: a quick way to see that all is the same
        self._viewed: list[Any] = []
        self._first_length = 0
        self._deleted: set[str] = set()  # attributes
        self._stored_shape: Shape | None = None

    def open(self, origin: Origin) -> None:
        """Raises NotRestorable before it has changed anything."""
        if not origin.is_given:
            self.made_as = self.table.codec.builder.describe(self.value, self.kind)
        self.members = self._read()
        self._first_length = len(self.members)
        if self.made_as:
            self._store_shape()
        elif (saved := self.take_saved()).startswith(SHAPE):
            shape = Shape(*self.table.codec.decode(saved[1:]))
            self.made_as = shape.made_as
            self._deleted = set(shape.deleted)
        self.table.register(self)
        self._adopt(list(self.members), origin)

    def watch_too(self, names: list[str]) -> None:
        """For variables: these have been there all along."""
        new = [name for name in names if name not in self.value.names]
        self.value.names += new
        self.members |= {name: member for name in new if (member := self.value.get(name)) is not UNBOUND}
        self._adopt([name for name in new if name in self.members], Origin.SETUP)

    def poll(self) -> None:
        if self._views and hold(self._views, self._viewed):
            return
        seen = self.members
        now = self._read()
        self._views = self.table.kinds.views(self.value, self.kind)
        self._viewed = list(chain.from_iterable(self._views or ()))
        has_same_keys = list(now) == list(seen)
        if has_same_keys and all(map(is_, now.values(), seen.values())):
            return
        if not has_same_keys and self.parent and self._has_become_long():
            self._become_long(self.parent)
            return
        self.members = now
        if not has_same_keys:
            for key in seen.keys() - now.keys():
                self.set_child(key)
            if self.kind in (Kind.OBJECT, Kind.FUNCTION):
                self._deleted = self._deleted.union(seen).difference(now)
            if self.kind is not Kind.VARIABLES:
                self._store_shape()
        for key, member in now.items():
            old = seen.get(key, UNBOUND)
            if member is not old and not _are_equal_scalars(member, old):
                self._assigned(key, old)

    def substitute(self, key: Any, member: object) -> None:
        self.table.kinds.assign(self.value, self.kind, key, member)
        self.members[key] = member

    def _read(self) -> dict[Any, Any]:
        return watched_members(self.table.context, self.value, self.kind)

    def place_of(self, key: Any) -> Place:
        place = self.place
        path = place.path + path_segment(self.kind, key)
        return Place(
            path,
            path if self.kind is Kind.VARIABLES else place.root,
            (*place.names, key) if self.kind in _NAMED else place.names,
            place.depth + 1,
            place.in_data_source or self.table.inspector.is_data_source(self.value),
            place.in_state_dict or self.kind is Kind.STATEFUL,
        )

    def _adopt(self, keys: list[Any], origin: Origin) -> None:
        table = self.table
        may_have_entries = self.kind is Kind.VARIABLES or self.place.path in table.saved_prefixes
        if self.kind is Kind.OBJECT:
            table.attributes.update(keys)
            if origin.is_given and "[" not in self.place.path and table.kinds.script.owns_class(type(self.value)):
                self._note_types(keys)
        for key in keys:
            member = self.members[key]
            if origin.is_given and type(member) is str and is_secret(key, member):
                table.codec.secrets.add(self.place_of(key).path, member)
            if may_have_entries or not origin.is_given or type(member) not in SCALARS:
                self.set_child(key, partial(table.node_for, self, key, self.place_of(key), member, origin))

    def _note_types(self, names: list[str]) -> None:
        """So that a later launch can tell that an attribute was edited."""
        for name in self.table.context.reach.read.intersection(names):
            if self.table.kinds.of(self.members[name]) is not Kind.OBJECT:
                self.table.context.note_type(f"{self.place.path}.{name}", self.members[name])

    def _assigned(self, key: Any, old: object) -> None:
        table = self.table
        context = table.context
        member = self.members[key]
        child = self.children.get(key)
        if child and child.target and child.target.startswith(DATA) and table.at_vote:
            # In `params = step(params)` the new value becomes the item's in the block, so it needs no copy now.
            self.members[key] = old
            self._views = None
            return
        if child and child.is_number and type(member) is type(old) and not table.replayed:
            child.value = member
            child.store(table.codec.encode(member))
            return
        if child:
            _poll_what_has_second_names(child)
            child = self.children.get(key)
        place = child.place if child else self.place_of(key)
        origin = table.origin_at(place)
        if origin is Origin.REPLAYED and self._is_change(key, old):
            origin = Origin.STEP
        if table.kinds.of(member) is not Kind.OPAQUE:
            context.made_between_loops.pop(place.path, None)
        elif origin is Origin.SKIPPED and old is UNBOUND:
            context.note_made(place)  # such as a logger that the first epoch opens
        if self.kind is Kind.VARIABLES and type(member) is not type(old):
            context.note_type(place.path, member)
        may_take_over = not origin.is_given and place.path not in context.shared
        if may_take_over and isinstance(child, Holder) and child._take_over(member):
            return
        self.set_child(key, partial(table.node_for, self, key, place, member, origin))

    def _is_change(self, key: Any, old: object) -> bool:
        """Whether code that runs again has changed a plain value, which may then have come from the weights."""
        is_argument = isinstance(self.value, FrameVariables) and self.value.is_parameter(key)
        return old is not UNBOUND and not is_argument and self.table.kinds.of(self.members[key]) is Kind.PLAIN

    def _take_over(self, value: Any) -> bool:
        """A new value of the same type is compared with the old one, so that equal fields are still not stored."""
        table = self.table
        table.find_home_as_given(value)
        if type(value) is not type(self.value) or table.path_of(value) or table.context.coverage.is_part(value):
            return False
        if self.kind in CONTAINERS and len(value) > MOST_MEMBERS:
            return False
        if self.kind is Kind.SEQUENCE and len(value) != len(self.members):
            return False
        if self.kind is Kind.MAPPING and not has_stable_keys(value):
            return False
        if self.place.in_state_dict:
            self.value = value
        else:
            try:
                self.made_as = table.codec.builder.describe(value, self.kind)
            except NotRestorable:
                return False
            table.unregister(self)
            self.value = value
            table.register(self)
            table.activate(self)
            table.watch_attributes(self, Origin.STEP)
            self._store_shape()
        self._views = None
        self.poll()
        return True

    def _has_become_long(self) -> bool:
        if self.kind is Kind.MAPPING:
            return has_become_long(self.value, self._first_length)
        return self.kind is Kind.SEQUENCE

    def _become_long(self, parent: Node) -> None:
        attributes = self.children.pop(ATTRIBUTES, None)
        parent.set_child(self.key, partial(self.table.long_node_for, self, self.made_as))
        if attributes:
            attributes.parent = parent.children[self.key]
            attributes.parent.children[ATTRIBUTES] = attributes

    def _store_shape(self) -> None:
        shape = Shape(list(self.members), self.made_as, sorted(self._deleted))
        if self.kind is Kind.MAPPING and not has_stable_keys(self.value):
            shape = shape._replace(object_keys=self.table.codec.encode_keys(self.value, self.table.path_of))
        if shape != self._stored_shape:
            self._stored_shape = shape
            self.store(SHAPE + self.table.codec.encode(tuple(shape)))


def watched_members(context: Context, value: Any, kind: Kind) -> dict[Any, Any]:
    """A function's captured variable is left out if it is watched in its own frame."""
    members = context.codec.kinds.members(value, kind)
    if kind is Kind.FUNCTION:
        return {name: member for name, member in members.items() if not context.is_shadowed(value, name)}
    return members


def _poll_what_has_second_names(leaving: Node) -> None:
    """Such a value lives on under its other name, and has to be stored there if it has changed."""
    table = leaving.table
    for node in leaving.subtree():
        if id(node.value) in table.aliases and node.target is None and not node.is_changed:
            for inner in reversed(node.subtree()):
                inner.poll()


def _are_equal_scalars(first: object, second: object) -> bool:
    kind = type(first)
    if kind is not type(second) or kind not in SCALARS:
        return False
    return first == second and (kind is not float or repr(first) == repr(second))  # 0.0 is not -0.0
