"""Makes a container or an object again from its class's name and its members.

Nothing is imported, and no constructor of the script's runs. A class must be loaded already, must have no finalizer,
and must not be the standard library's, apart from a few containers.
"""

import argparse
import array
import random
import sys
import types
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from rankguard.worker.discovery.values.kinds import FIELD, Kinds, has_stable_keys, is_field, is_standard
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.interpreter.frames import UNBOUND

_STANDARD = (
    *(dict, list, set, tuple, bytearray, array.array),
    *(ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque),
    *(argparse.Namespace, types.SimpleNamespace, random.Random),
)
_FACTORIES = {factory.__name__: factory for factory in (int, float, str, list, set, dict, deque, Counter)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class NotRestorable(Exception):
    """The message says what the value is, as in "a new optimizer"."""


def name_of(named: Any) -> str:
    """Of a class or a function."""
    return f"{named.__module__}:{named.__qualname__}"


def look_up(name: str) -> object:
    """What `name_of` has named, if it is loaded and is not local to a function. Otherwise None."""
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


class Builder:
    def __init__(self, kinds: Kinds) -> None:
        self._kinds = kinds
        self._classes: dict[str, type] = {}

    def describe(self, value: Any, kind: Kind) -> tuple[str, Any]:
        """The arguments of `blank`. Raises NotRestorable if that could not make such a value."""
        cls = type(value)
        can_make = kind not in (Kind.STATEFUL, Kind.FUNCTION) and not isinstance(value, type)
        if not (can_make and _is_harmless(cls) and self._kinds.inspector.can_make(value)):
            raise NotRestorable(f"a new {cls.__name__}")
        return name_of(cls), self._option_of(value)

    def class_named(self, name: str, like: object = None) -> type:
        if name_of(type(like)) == name:
            return type(like)
        if name not in self._classes:
            found = look_up(name)
            if not isinstance(found, type):  # a class that each attempt defines anew is the last of its name
                found = next((cls for cls in reversed(list(_subclasses(object))) if name_of(cls) == name), None)
            if found is None:
                raise NotRestorable(f"a {name.partition(':')[2]}, which the script does not define")
            self._classes[name] = found
        return self._classes[name]

    def blank(self, name: str, option: Any, like: object = None) -> Any:
        """An empty value. `like` is what it replaces."""
        cls: Any = self.class_named(name, like)
        if not _is_harmless(cls):
            raise NotRestorable(f"a {cls.__name__}")
        if cls is np.random.Generator and option in _BIT_GENERATORS:
            return cls(getattr(np.random, option)())
        if cls in (random.Random, np.random.RandomState, types.SimpleNamespace, OrderedDict):
            return cls()
        if cls is array.array:
            return cls(option)
        if cls is np.ndarray:
            return np.empty(option, object)
        if issubclass(cls, deque):
            made = deque.__new__(cls)
            deque.__init__(made, maxlen=option)
            return made
        for base in (defaultdict, OrderedDict, dict, list, set, tuple, bytearray):
            if issubclass(cls, base):
                blank: Any = base.__new__(cls)
                if base is defaultdict:
                    blank.default_factory = _FACTORIES.get(option, getattr(like, "default_factory", None))
                return blank
        return self._kinds.inspector.make(cls, option)

    def fill(self, target: Any, kind: Kind, members: dict[Any, Any]) -> Any:
        """Gives it these members, in place if it is no tuple. An object keeps the fields that are not among them."""
        if kind is Kind.TUPLE:
            return tuple.__new__(type(target), members.values())
        if kind is Kind.STATEFUL:
            state = {key: member for key, member in members.items() if not is_field(key)}
            self._kinds.inspector.load_state(target, state.get(None, state))
            for key in filter(is_field, members):
                self._kinds.inspector.set_field(target, key.removeprefix(FIELD), members[key])
        elif kind is Kind.SEQUENCE:
            replace_elements(target, list(members.values()))
        elif kind is Kind.MAPPING and has_stable_keys(target):
            replace_elements(target, list(members.items()))
        else:
            current = self._kinds.members(target, kind)
            for key, member in members.items():
                if key not in current or member is not current[key]:
                    self._kinds.assign(target, kind, key, member)
            self._kinds.inspector.finish(target)
        return target

    def _option_of(self, value: Any) -> Any:
        if isinstance(value, deque):
            return value.maxlen
        if isinstance(value, array.array):
            return value.typecode
        if isinstance(value, np.ndarray):
            return len(value)
        if isinstance(value, defaultdict):
            return getattr(value.default_factory, "__name__", None)
        if isinstance(value, np.random.Generator):
            return type(value.bit_generator).__name__
        return self._kinds.inspector.option_of(value)


def replace_elements(container: Any, elements: list[Any]) -> None:
    """A mapping's elements are its items. One that has not come back is left out."""
    if isinstance(container, np.ndarray):
        container[:] = np.fromiter((None if item is UNBOUND else item for item in elements), object, len(elements))
        return
    elements = [element for element in elements if element is not UNBOUND]
    if isinstance(container, array.array):
        del container[:]
    else:
        container.clear()
    if isinstance(container, dict):
        for key, member in elements:
            if key is not UNBOUND and member is not UNBOUND:
                container[key] = member
    elif isinstance(container, set):
        container.update(elements)
    else:
        container.extend(elements)


def _is_harmless(cls: type) -> bool:
    return not hasattr(cls, "__del__") and (cls in _STANDARD or not is_standard(cls))


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        if subclass is not type:
            yield from _subclasses(subclass)
