"""Writes entries back into the script's variables, and into the objects that they hold."""

import json
from collections.abc import Mapping
from typing import Any

from rankguard.errors import CannotRestore, CheckpointError, UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.worker.discovery.iterators.following import Iterators, is_placed_by_set_up
from rankguard.worker.discovery.values import encoding
from rankguard.worker.discovery.values.clocks import CLOCKS
from rankguard.worker.discovery.values.construction import NotRestorable, name_of, replace_elements
from rankguard.worker.discovery.values.coverage import DATA, Coverage
from rankguard.worker.discovery.values.encoding import Codec, LongShape, Shape
from rankguard.worker.discovery.values.handles import EndedCollective, MissingHandle
from rankguard.worker.discovery.values.kinds import path_segment
from rankguard.worker.discovery.values.paths import ATTRIBUTES, POSITION, is_under, prefixes_of, root_of, split_path
from rankguard.worker.discovery.values.variables import Variables
from rankguard.worker.discovery.watch.long_containers import chunk_suffix, split_chunk
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.interpreter.frames import UNBOUND

_OPENED = (Kind.MAPPING, Kind.SEQUENCE, Kind.TUPLE, Kind.OBJECT, Kind.FUNCTION, Kind.STATEFUL)
_FAILURES = (
    NotRestorable,
    CannotRestore,
    CheckpointError,
    UsageError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
)


class Restorer:
    """One restore. What has no entry stays as the set-up has made it."""

    def __init__(
        self,
        codec: Codec,
        coverage: Coverage,
        iterators: Iterators,
        roots: Mapping[str, Variables],
        entries: LocalState,
    ) -> None:
        """`roots` are by prefix, and `entries` by path."""
        self.failures: dict[str, str] = {}  # by path: why
        self.placed_by_set_up: list[str] = []  # iterators that start elsewhere than they did, and were left there
        self.missing_handles: list[str] = []
        self.homes: dict[int, str] = {}  # by id: the path under which a value's entries are
        self.refillable: set[int] = set()  # by id: values that are filled in place, even if the saved one was new
        self.drops_new_fields = False  # else an object keeps those that an edit of the script has given it
        self._codec = codec
        self._kinds = codec.kinds
        self._builder = codec.builder
        self._coverage = coverage
        self._iterators = iterators
        self._roots = roots
        self._entries = entries
        self._prefixes = prefixes_of(entries)
        self._unused = set(entries)
        self._restored: dict[str, object] = {}

    @property
    def unused(self) -> set[str]:
        """The entries for which the script has no place."""
        return {path for path in self._unused if not any(is_under(path, failed) for failed in self.failures)}

    def run(self) -> None:
        # Iterators come first, since one that is replayed may draw and count.
        for path, data in self._entries.items():
            if encoding.has_tag(path, data, encoding.ITERATOR):
                self._restore_iterator(path)
        for prefix, name in dict.fromkeys(map(split_path, self._entries)):
            if (variables := self._roots.get(prefix)) and variables.has(name):
                current = variables.get(name)
                if (value := self._restore(prefix + name, current)) is not current:
                    variables.write(name, value)

    def current_at(self, path: str) -> object:
        """The value that the script has at a path now, or UNBOUND."""
        prefix, name = split_path(path)
        value = variables.get(name) if (variables := self._roots.get(prefix)) else UNBOUND
        reached = root_of(path)
        while reached != path and (kind := self._kinds.of(value)) in _OPENED:
            members = self._kinds.members(value, kind).items()
            paths = [(reached + path_segment(kind, key), member) for key, member in members]
            if (attributes := self._kinds.container_attributes(value, kind)) is not None:
                paths.append((reached + ATTRIBUTES, attributes))
            reached, value = next((found for found in paths if is_under(path, found[0])), (path, UNBOUND))
        return value if reached == path else UNBOUND

    def _object_at(self, path: str) -> object:
        value = self._coverage.value_at(path) if path.startswith(DATA) else self._restore(path, self.current_at(path))
        if value is UNBOUND:
            raise NotRestorable(f"the same as {path!r}, which the script no longer has")
        return value

    def _restore_iterator(self, path: str) -> None:
        current = self.current_at(path.removesuffix(POSITION))
        if current is not UNBOUND or not path.endswith(POSITION):
            self._restore(path, current)

    def _restore(self, path: str, current: Any) -> object:
        """What is to stand at the path."""
        if path in self._restored:
            return self._restored[path]
        if path not in self._entries and path not in self._prefixes:
            return current
        self._restored[path] = current
        data = self._take(path)
        try:
            value = self._value_from(path, data, current)
        except _FAILURES as error:
            self.failures[path] = str(error.args[0] if isinstance(error, CannotRestore) else error)
            return current
        self._restored[path] = value
        is_home = not data.startswith(encoding.REFERENCE) and not path.endswith(POSITION)
        if is_home and value is not UNBOUND and self._kinds.of(value) is not Kind.PLAIN:
            self.homes.setdefault(id(value), path)
            self._restore_attributes(path, value)
        return value

    def _restore_attributes(self, path: str, value: object) -> None:
        attributes = self._kinds.container_attributes(value, self._kinds.of(value))
        if attributes is not None and (restored := self._restore(path + ATTRIBUTES, attributes)) is not attributes:
            object.__setattr__(value, "__dict__", restored)

    def _take(self, path: str) -> bytes:
        self._unused.discard(path)
        return self._entries.get(path, b"")

    def _value_from(self, path: str, data: bytes, current: Any) -> object:
        body = data[1:]
        match data[:1]:
            case b"":
                return self._with_members(path, None, current)
            case encoding.SHAPE:
                return self._with_members(path, Shape(*self._codec.decode(body)), current)
            case encoding.LONG:
                return self._with_elements(path, LongShape(*json.loads(body)), current)
            case encoding.REFERENCE:
                return self._object_at(body.decode())
            case encoding.ARRAY:
                array = self._codec.decode(body)
                return current if self._kinds.inspector.copy_into(current, array) else self._other_array(current, array)
            case encoding.GENERATOR:
                if not (generator := self._codec.generator(current)):
                    raise NotRestorable("it is no longer a random generator")
                generator.set(body)
                return current
            case encoding.ITERATOR:
                iterator = self._iterators.restore(None if current is UNBOUND else current, body, self._object_at)
                if is_placed_by_set_up(iterator):
                    self.placed_by_set_up.append(path)
                return iterator
            case encoding.HANDLE if data == encoding.ASYNC_HANDLE:
                return EndedCollective()
            case encoding.HANDLE if current is None or current is UNBOUND:
                self.missing_handles.append(path)
                return MissingHandle()
            case encoding.HANDLE:
                return current
            case encoding.CLOCK:
                is_reading = type(current) in (int, float) and current
                return current if is_reading else CLOCKS[body.decode()]()
        return self._codec.decode(data, self._object_at)

    def _other_array(self, current: object, array: Any) -> object:
        """An array may have been resized in place. A parameter cannot be replaced, since an optimizer has it."""
        if self._kinds.of(current) is not Kind.ARRAY or self._kinds.inspector.role_of(current):
            raise NotRestorable(f"it was an array of the shape {list(array.shape)}")
        return array

    def _blank(self, made_as: tuple[str, Any], current: object) -> Any:
        if id(current) in self.refillable and name_of(type(current)) == made_as[0]:
            self.refillable.remove(id(current))
            return current
        return self._builder.blank(*made_as, like=current)

    def _with_members(self, path: str, shape: Shape | None, current: Any) -> object:
        kind = self._kinds.of(current)
        if kind is Kind.OPAQUE and shape and shape.made_as and name_of(type(current)) == shape.made_as[0]:
            kind = Kind.OBJECT
        old = self._kinds.members(current, kind) if kind in _OPENED else {}
        target = current
        if shape and shape.made_as:
            target = self._blank(shape.made_as, current)
            kind = self._kinds.of_blank(target)
            self._restored[path] = target
            old = old if type(target) is type(current) else {}
        elif kind not in _OPENED:
            if shape:
                raise NotRestorable("it is of another type now")
            return current
        shape = shape or Shape(list(old), None)
        members = self._members_of(path, kind, shape, old)
        if shape.object_keys or (kind is Kind.MAPPING and not members):
            keys = self._codec.decode(shape.object_keys, self._object_at) if members else []
            replace_elements(target, list(zip(keys, _or_none(members).values(), strict=True)))
            return target
        if target is not current:
            return self._builder.fill(target, kind, _or_none(members))
        return self._changed_in_place(current, kind, shape, members, old)

    def _members_of(self, path: str, kind: Kind, shape: Shape, old: dict[Any, Any]) -> dict[Any, Any]:
        """With UNBOUND for one that has no entry and that the set-up has not made, such as a logger."""
        keys = shape.keys
        if kind is Kind.OBJECT and not self.drops_new_fields:
            keys = [key for key in dict.fromkeys([*keys, *old]) if key not in shape.deleted]
        return {key: self._restore(path + path_segment(kind, key), old.get(key, UNBOUND)) for key in keys}

    def _changed_in_place(
        self, value: object, kind: Kind, shape: Shape, members: dict[Any, Any], old: dict[Any, Any]
    ) -> object:
        """A tuple is made anew."""
        for name in reversed(old):  # from the last, since hooks go by number
            if name in shape.deleted or (self.drops_new_fields and kind is Kind.OBJECT and name not in members):
                self._kinds.delete(value, kind, name)
        if kind in (Kind.OBJECT, Kind.MAPPING):  # the script opens another logger where it finds none
            members = {key: member for key, member in members.items() if member is not UNBOUND}
        is_same = list(members) == list(old) and all(members[key] is member for key, member in old.items())
        if is_same and kind is not Kind.STATEFUL:
            return value
        return self._builder.fill(value, kind, _or_none(members))

    def _with_elements(self, path: str, shape: LongShape, current: Any) -> object:
        chunks = (self._take(path + chunk_suffix(number)) for number in shape.chunks())
        elements = [self._codec.decode(data, self._object_at) for chunk in chunks for data in split_chunk(chunk)]
        if len(elements) != shape.stop - shape.start:
            raise NotRestorable("some of its elements were not kept")
        target = self._blank(shape.made_as, current) if shape.made_as else current
        kind = self._kinds.of(target)
        if kind is Kind.TUPLE and shape.made_as:
            return tuple.__new__(type(target), (None if element is UNBOUND else element for element in elements))
        if kind not in (Kind.MAPPING, Kind.SEQUENCE):
            raise NotRestorable("it is of another type now")
        replace_elements(
            target, list(zip(elements[::2], elements[1::2], strict=True)) if kind is Kind.MAPPING else elements
        )
        return target


def _or_none(members: dict[Any, Any]) -> dict[Any, Any]:
    return {key: None if member is UNBOUND else member for key, member in members.items()}
