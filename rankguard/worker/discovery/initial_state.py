"""Puts what was made outside the resilient function back as it was, so that each set-up sees what the first one saw.

A replacement has it anew, and a survivor's has been trained. What cannot be put back costs the survivor its process.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import is_
from typing import Any, TypeVar

from rankguard.common.memory import available_memory
from rankguard.state.format.device_copies import device_copies
from rankguard.state.format.tree import Packed
from rankguard.worker.discovery.script.imports import ImportHook
from rankguard.worker.discovery.script.reach import Reach
from rankguard.worker.discovery.values.construction import NotRestorable, replace_elements
from rankguard.worker.discovery.values.encoding import Codec
from rankguard.worker.discovery.values.kinds import SCALARS, Kinds, attributes_of
from rankguard.worker.discovery.watch.lengths import MOST_MEMBERS
from rankguard.worker.frameworks.inspection import ArrayWatch, Kind
from rankguard.worker.interpreter.frames import UNBOUND

T = TypeVar("T")

_TRAINED_SHARE = 0.25  # of the host's free memory, for all of its ranks
_DEVICE_SHARE = 0.05  # of a device's free memory, of which training has yet to show how much it needs
_OTHER_BYTES = 64 << 20
_MOST_OBJECTS = 20_000  # under one variable
_MOST_ELEMENTS = 1 << 20


@dataclass
class _Noted:
    value: Any
    kind: Kind
    cls: type
    contents: Any  # its members, its elements, its encoded state, or a copy of an array


class InitialState:
    """A process has one. Each attempt gives it a codec, since that belongs to the attempt's groups."""

    def __init__(self, function: Callable[..., object], is_ignored_name: Callable[[str], bool]) -> None:
        self.written_in_loops: set[str] = set()
        self._function = function
        self._is_ignored_name = is_ignored_name
        self._noted: dict[int, _Noted] = {}
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], object]] = {}
        self._seen: dict[int, object] = {}
        self._names: dict[int, str] = {}  # by id: the variable or attribute in which a value was met
        self._watches: list[ArrayWatch] = []  # of the arrays that are not copied
        self._frozen: list[tuple[object, str]] = []  # parameters that are not copied, each with its role
        self._is_lost = False
        self._reach: Reach | None = None
        self._other_bytes = 0
        self._import_hook: ImportHook | None = None  # during an attempt

    def enter(self, codec: Codec, tracks: Callable[[object], bool]) -> None:
        """Before the function is called. `tracks` tells an iterator that has a position."""
        self._codec = codec
        self._tracks = tracks
        if self._reach:
            self._put_back()
        else:
            self._reach = Reach(codec.kinds.script)
            self._note([("", self._function)])
        self._import_hook = ImportHook(codec.kinds.script, self.call_once)

    def forget(self) -> None:
        """The function will not be entered again."""
        self.leave()
        self._noted.clear()
        self._globals.clear()
        self._seen.clear()

    def leave(self) -> None:
        if self._import_hook:
            self._import_hook.remove()
            self._import_hook = None
        vars(self).pop("_codec", None)
        vars(self).pop("_tracks", None)

    def can_put_back(self) -> bool:
        if self._reach and "_codec" in vars(self):
            role_of = self._kinds.inspector.role_of
            self._is_lost |= any(role_of(array) != role for array, role in self._frozen)
            self._is_lost |= any(watch()[0] for watch in self._watches)
        return not self._is_lost

    def call_once(self, function: Callable[[], T]) -> T:
        """What a job.once() function or an import does or returns outlasts the attempt too, and is not done again."""
        same = []
        used = []  # the attempt has changed these already, and each is noted here as it is now
        for noted in self._noted.values():
            if noted.kind is Kind.ARRAY:
                continue
            if self._is_same(noted):
                same.append(noted)
            elif (contents := self._contents(noted.value, noted.kind)) is not None:
                used.append(replace(noted, cls=type(noted.value), contents=contents))
        variables = {key: namespace.get(key[1], UNBOUND) for key, (namespace, _) in self._globals.items()}
        arrays = [noted for noted in self._noted.values() if noted.kind is Kind.ARRAY]
        watches = [self._kinds.inspector.watch([noted.value], thorough=True) for noted in arrays]
        result = function()
        self._is_lost |= not all(map(self._is_same, used))  # a reset would undo the function's part too
        changed = [noted for noted in same if not self._is_same(noted)]
        changed += [noted for noted, watch in zip(arrays, watches, strict=True) if watch()[0]]
        values: list[tuple[str, object]] = [("", result)]
        for noted in changed:
            del self._seen[id(noted.value)]
            values.append((self._names[id(noted.value)], noted.value))
        for key, before in variables.items():
            namespace, _ = self._globals[key]
            if (value := namespace.get(key[1], UNBOUND)) is not before:
                self._globals[key] = (namespace, value)
                values.append((key[1], value))
        self._note(values)
        return result

    @property
    def _kinds(self) -> Kinds:
        return self._codec.kinds

    # Taking note

    def _note(self, values: list[tuple[str, object]]) -> None:
        arrays: list[Any] = []
        while values:
            for name, value in values:
                self._note_all_under(name, value, arrays)
            values = list(self._new_globals())
        self._copy(arrays)

    def _note_all_under(self, name: str, root: object, arrays: list[Any]) -> None:
        """Nearest first. Past the limit it is taken for a dataset, though a model counts for nothing."""
        inspector = self._kinds.inspector
        count = 0
        waiting = deque([(name, root, False, False)])
        while waiting:
            name, value, in_data_source, in_model = waiting.popleft()
            if type(value) in SCALARS or id(value) in self._seen or (count > _MOST_OBJECTS and not in_model):
                continue
            in_data_source |= inspector.is_data_source(value)
            in_model |= not in_data_source and inspector.kind_of(value) is not None
            count += 0 if in_model else 1
            for key, member in self._note_value(name, value, [] if in_data_source else arrays):
                waiting.append((key if isinstance(key, str) else name, member, in_data_source, in_model))

    def _new_globals(self) -> Iterator[tuple[str, object]]:
        assert self._reach
        for namespace, names in iter(self._reach.take_globals, None):
            for name in sorted(names):
                if (id(namespace), name) not in self._globals:
                    self._globals[id(namespace), name] = (namespace, namespace.get(name, UNBOUND))
                    yield name, namespace.get(name)

    def _note_value(self, name: str, value: Any, arrays: list[Any]) -> Iterable[tuple[Any, object]]:
        assert self._reach
        kind = self._kinds.of(value)
        if kind is Kind.PLAIN:
            return ()
        self._seen[id(value)] = value
        self._names[id(value)] = name
        self._reach.add(name, value)
        if kind is Kind.ARRAY:
            arrays.append(value)
        elif kind is Kind.ITERATOR:
            self._is_lost |= self._tracks(value) and not hasattr(value, "set_state")
        elif kind is not Kind.OPAQUE and (contents := self._contents(value, kind)) is not None:
            self._noted[id(value)] = _Noted(value, kind, type(value), contents)
            if isinstance(contents, dict):
                return contents.items()
            attributes = [(name, self._kinds.container_attributes(value, kind))]
            if isinstance(contents, list) and len(contents) <= MOST_MEMBERS:
                return [*attributes, *(contents if kind is Kind.MAPPING else enumerate(contents))]
            return attributes
        return ()

    def _contents(self, value: Any, kind: Kind) -> Any:
        if kind is Kind.GENERATOR and (generator := self._codec.generator(value)):
            return generator.get()
        if kind is Kind.STATEFUL:
            with contextlib.suppress(NotRestorable):
                return self._codec.encode(self._kinds.members(value, kind))
            return None
        if kind is Kind.OBJECT and not isinstance(value, type):
            return attributes_of(value)
        if kind in (Kind.OBJECT, Kind.FUNCTION):
            return self._kinds.members(value, kind)
        if len(value) > _MOST_ELEMENTS:
            return None
        return list(value.items() if kind is Kind.MAPPING else value)

    def _copy(self, arrays: list[Any]) -> None:
        inspector = self._kinds.inspector
        trained = [array for array in arrays if inspector.is_trained(array)]
        ranks_on_host = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        fits = sum(array.nbytes for array in trained) * ranks_on_host < _TRAINED_SHARE * available_memory()
        self._is_lost |= not fits
        copies: list[Packed] = []
        for array in sorted(arrays, key=lambda array: array.nbytes):
            if not inspector.is_trained(array):
                self._other_bytes += array.nbytes
            if fits if inspector.is_trained(array) else self._other_bytes <= _OTHER_BYTES:
                with contextlib.suppress(NotRestorable):  # on the meta device, say, where it has no values to lose
                    copies.append(self._codec.view(array))
                    self._noted[id(array)] = _Noted(array, Kind.ARRAY, type(array), copies[-1])
            elif role := inspector.role_of(array):  # DDP and each restore write to a frozen parameter too
                self._frozen.append((array, role))
            else:
                self._watches.append(inspector.watch([array], thorough=False))
        device_copies.detach(copies, _DEVICE_SHARE)
        for copy in copies:
            copy.detach()

    # Putting back

    def _put_back(self) -> None:
        for (_, name), (namespace, initial) in self._globals.items():
            value = namespace.get(name, UNBOUND)
            if value is initial or self._stays(name, value, counts_attempts=self._kinds.of(value) is Kind.PLAIN):
                continue
            if initial is UNBOUND:
                del namespace[name]
            else:
                namespace[name] = initial
        global_values = {id(value) for _, value in self._globals.values()}
        for key, noted in self._noted.items():
            has_grown = type(noted.value) is list and _starts_with(noted.value, noted.contents)
            if self._stays(self._names[key], None, counts_attempts=has_grown and key in global_values):
                continue
            if noted.kind is Kind.ARRAY or not self._is_same(noted):
                self._write(noted)

    def _stays(self, name: str, value: object, counts_attempts: bool) -> bool:
        """A logger that the first set-up has made stays, and so does a count or a list that only set-ups add to."""
        if self._is_ignored_name(name) or (value is not UNBOUND and self._kinds.of(value) is Kind.OPAQUE):
            return True
        return counts_attempts and name not in self.written_in_loops

    def _is_same(self, noted: _Noted) -> bool:
        now = self._contents(noted.value, noted.kind)
        before = noted.contents
        if isinstance(before, bytes) or now is None:
            return bool(now == before)
        if len(now) != len(before) or type(noted.value) is not noted.cls:
            return False
        if isinstance(before, dict):
            return all(map(is_, now.values(), before.values()))
        if noted.kind is Kind.MAPPING:
            return all(a is c and b is d for (a, b), (c, d) in zip(now, before, strict=True))
        return all(map(is_, now, before))

    def _write(self, noted: _Noted) -> None:
        value = noted.value
        inspector = self._kinds.inspector
        if noted.kind is Kind.ARRAY:
            inspector.reset_array(value, self._codec.unpack(noted.contents))
        elif noted.kind is Kind.GENERATOR and (generator := self._codec.generator(value)):
            generator.set(noted.contents)
        elif noted.kind is Kind.STATEFUL:
            self._codec.builder.fill(value, noted.kind, self._codec.decode(noted.contents))
        elif isinstance(noted.contents, dict):
            self._write_fields(noted)
        elif noted.kind is Kind.MAPPING:
            items = dict(noted.contents)
            kept = {key: member for key, member in value.items() if self._is_handle(key, member, items.get(key))}
            replace_elements(value, list((items | kept).items()))
        else:
            replace_elements(value, noted.contents)

    def _write_fields(self, noted: _Noted) -> None:
        value = noted.value
        if type(value) is not noted.cls:  # fully_shard and parametrizations give a module another class
            value.__class__ = noted.cls
        now = self._contents(value, noted.kind)
        for name in [*noted.contents, *now.keys() - noted.contents.keys()]:
            initial = noted.contents.get(name, UNBOUND)
            if now.get(name, UNBOUND) is initial or self._is_handle(name, now.get(name), initial):
                continue
            if isinstance(value, type) and self._is_handle(name.lstrip("_"), now.get(name), initial):
                continue
            if noted.kind is Kind.FUNCTION or isinstance(value, type):
                if initial is UNBOUND:
                    self._kinds.delete(value, noted.kind, name)
                else:
                    self._kinds.assign(value, noted.kind, name, initial)
            elif initial is UNBOUND:
                object.__delattr__(value, name)
            else:
                object.__setattr__(value, name, initial)

    def _is_handle(self, key: object, value: object, initial: object) -> bool:
        """Such as a logger, which a script opens where it finds none."""
        if isinstance(key, str) and self._is_ignored_name(key):
            return True
        is_new = initial is None or initial is UNBOUND
        is_opaque = self._kinds.of(value) is Kind.OPAQUE and not callable(value)
        return is_new and is_opaque and isinstance(key, str) and not key.startswith("_")


def _starts_with(now: list[Any], before: list[Any]) -> bool:
    return len(now) >= len(before) and all(map(is_, now, before))
