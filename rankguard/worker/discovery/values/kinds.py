"""Tells what kind of value something is, and reads and writes its members."""

import argparse
import array
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import os
import pathlib
import sys
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from rankguard.worker.discovery.values.library_classes import LibraryClasses
from rankguard.worker.discovery.values.variables import Variables
from rankguard.worker.frameworks.inspection import Inspector, Kind
from rankguard.worker.interpreter.script_code import ScriptCode

SCALARS = frozenset({type(None), bool, int, float, str})
_PLAIN = (
    *SCALARS,
    bytes,
    complex,
    range,
    slice,
    frozenset,
    enum.Enum,
    pathlib.PurePath,
    np.generic,
    datetime.date,
    datetime.timedelta,
    decimal.Decimal,
    fractions.Fraction,
)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, ChainMap, UserDict, UserList)
FIELD = "."
CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.TUPLE)
_ADDRESS_RANGES = (0x5, 0x7, 0xA, 0xF)  # the top digit of the heap and of mapped memory, on x86-64 and on ARM
_PROBED_MEMBERS = 32
_PROBED_DEPTH = 4


class Kinds:
    def __init__(
        self,
        script: ScriptCode,
        inspector: Inspector,
        is_generator: Callable[[object], object],
        classes: LibraryClasses | None = None,
    ) -> None:
        self._classes = classes or LibraryClasses()
        self.inspector = inspector
        self.script = script
        self.saved_fields: dict[int, Collection[str]] = {}  # by the id of a protected object: what its state_dict has
        self._is_generator = is_generator
        self._by_type: dict[type, Kind | None] = {}  # None if it depends on the value

    def of(self, value: object) -> Kind:
        cls = type(value)
        if cls not in self._by_type:
            self._by_type[cls] = self._of_type(value)
        kind = self._by_type[cls] or self._of_instance(value)
        if kind is Kind.STATEFUL and id(value) in self.saved_fields:
            return Kind.OBJECT if self.script.owns_class(cls) else Kind.OPAQUE
        return kind

    def of_blank(self, blank: object) -> Kind:
        """Of a value that was made to be filled, and so holds no arrays yet."""
        kind = self.of(blank)
        return Kind.OBJECT if kind is Kind.OPAQUE else kind

    def members(self, value: Any, kind: Kind) -> dict[Any, Any]:
        """By name, key or index. A mapping whose keys mean nothing in another process goes by position."""
        if kind is Kind.VARIABLES:
            return dict(value.read())
        if kind is Kind.OBJECT:
            return self._fields(value)
        if kind is Kind.FUNCTION:
            return self._captured(value)
        if kind is Kind.STATEFUL:
            state = self.inspector.read_state(value)
            return (dict(state) if isinstance(state, dict) else {None: state}) | self._unsaved_fields(value)
        if kind is Kind.MAPPING:
            return dict(value.items()) if has_stable_keys(value) else dict(enumerate(value.values()))
        return dict(enumerate(value))

    def views(self, value: Any, kind: Kind) -> list[Collection[Any]] | None:
        """Collections that change whenever the members do. None if there are none such."""
        if kind is Kind.MAPPING:
            base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            return [base.keys(value), base.values(value)]
        if kind in (Kind.SEQUENCE, Kind.TUPLE):
            return [] if kind is Kind.TUPLE else [value]
        if kind is Kind.OBJECT and not slots_of(type(value)) and hasattr(value, "__dict__"):
            return [namespace.values() for namespace in self.inspector.namespaces(value)]
        if kind is Kind.STATEFUL and self.inspector.keeps_state_in_attributes(value):
            return [vars(value).values()]
        if kind is Kind.FUNCTION and not self._cells(value):
            return [vars(value).values()] if isinstance(value, types.FunctionType) else []
        return None

    def assign(self, holder: Any, kind: Kind, key: Any, member: object) -> None:
        """Raises TypeError where a member cannot be assigned."""
        if kind is Kind.VARIABLES:
            holder.write(key, member)
        elif kind is Kind.OBJECT and isinstance(holder, type):
            setattr(holder, key, member)
        elif kind is Kind.OBJECT:
            self.inspector.set_field(holder, key, member)
        elif kind is Kind.FUNCTION and key in (cells := self._cells(holder)):
            cells[key].cell_contents = member
        elif kind is Kind.FUNCTION and isinstance(holder, types.FunctionType):
            vars(holder)[key] = member
        elif kind is Kind.MAPPING:
            holder[key if has_stable_keys(holder) else list(holder)[key]] = member
        else:
            holder[key] = member

    def delete(self, holder: Any, kind: Kind, name: str) -> None:
        """An attribute of an object, a class or a function."""
        if isinstance(holder, type):
            delattr(holder, name)
        elif kind is Kind.OBJECT:
            self.inspector.delete_field(holder, name)
        elif name in (cells := self._cells(holder)):
            del cells[name].cell_contents
        else:
            del vars(holder)[name]

    def container_attributes(self, value: object, kind: Kind) -> dict[str, Any] | None:
        """The `__dict__` of a container of the script's own class. None for any other value."""
        cls = type(value)
        return vars(value) if kind in CONTAINERS and cls.__dictoffset__ and self.script.owns_class(cls) else None

    def _of_type(self, value: object) -> Kind | None:
        # By its type alone: a proxy may do anything when it is asked for an attribute, even for __class__.
        cls = type(value)
        if issubclass(cls, Variables):
            return Kind.VARIABLES
        if issubclass(cls, type):
            return None
        if issubclass(cls, types.ModuleType) or any(map(_is_ours, cls.__mro__)):
            return Kind.ITERATOR if issubclass(cls, Iterator) else Kind.OPAQUE
        if kind := self.inspector.kind_of(value) or self._classes.kind_of(cls, self.script.owns_class(cls)):
            return kind
        if issubclass(cls, _PLAIN):
            return Kind.PLAIN
        if issubclass(cls, np.ndarray):
            return None
        if self._is_generator(value):
            return Kind.GENERATOR
        return self._of_container(cls)

    def _of_container(self, cls: type) -> Kind | None:
        if issubclass(cls, dict):
            return Kind.MAPPING
        if issubclass(cls, list | deque | set | bytearray | array.array):
            return Kind.SEQUENCE
        if issubclass(cls, tuple):
            return Kind.TUPLE
        if issubclass(cls, _FUNCTIONS):
            return Kind.FUNCTION
        if self.script.owns_class(cls) or issubclass(cls, _NAMESPACES):
            return Kind.OBJECT
        if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
            is_dataset = hasattr(cls, "__iter__") and not hasattr(cls, "__next__")
            return Kind.OPAQUE if is_dataset else Kind.STATEFUL
        if hasattr(cls, "__next__"):
            return Kind.ITERATOR
        return Kind.OPAQUE if is_standard(cls) else None

    def _of_instance(self, value: Any) -> Kind:
        if issubclass(type(value), type):
            is_opened = self.script.owns_class(value) and not issubclass(value, enum.Enum | tuple)
            return Kind.OBJECT if is_opened else Kind.OPAQUE
        if issubclass(type(value), np.ndarray):
            return _of_numpy_array(value)
        # Another library's object is state only if it holds arrays, as a batch or an average of weights does.
        return Kind.OBJECT if self._holds_arrays(attributes_of(value).values(), _PROBED_DEPTH) else Kind.OPAQUE

    def _holds_arrays(self, members: Collection[Any], depth: int) -> bool:
        for member in list(islice(members, _PROBED_MEMBERS)):
            cls = type(member)
            if cls in SCALARS:
                continue
            if (cls is np.ndarray and not member.dtype.hasobject) or self.inspector.kind_of(member) is Kind.ARRAY:
                return True
            if self.inspector.kind_of(member) is Kind.PLAIN and hasattr(cls, "nbytes"):
                return True
            if depth and issubclass(cls, dict | list | tuple | Mapping):
                inner = member if issubclass(cls, list | tuple) else _stored_values(member)
                if self._holds_arrays(inner, depth - 1):
                    return True
        return False

    def _fields(self, value: object) -> dict[str, Any]:
        if isinstance(value, type):
            return class_attributes(value)
        fields = self.inspector.fields(value, attributes_of(value))
        fields = self._classes.watched(type(value), fields)
        if saved := self.saved_fields.get(id(value)):
            return {name: member for name, member in fields.items() if name.lstrip("_") not in saved}
        return fields

    def _unsaved_fields(self, value: object) -> dict[str, Any]:
        """Such as a count of steps in the script's own optimizer, which its inherited state_dict lacks."""
        fields = self._fields(value) if self.script.owns_class(type(value)) else {}
        return {FIELD + name: member for name, member in fields.items() if self.of(member) in (Kind.PLAIN, Kind.ARRAY)}

    def _captured(self, function: Any) -> dict[str, Any]:
        if isinstance(function, types.MethodType):
            return {"self": function.__self__, "function": function.__func__}
        if isinstance(function, functools.partial):
            return {"func": function.func, "args": function.args, "keywords": function.keywords}
        if not self.script.owns_code(function.__code__):
            return {name: inner for name, inner in vars(function).items() if name == "__wrapped__"}
        members = {"defaults": function.__defaults__, "kwdefaults": function.__kwdefaults__, **vars(function)}
        for name, cell in self._cells(function).items():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                members[name] = cell.cell_contents
        return members

    def _cells(self, function: Any) -> dict[str, types.CellType]:
        if not (isinstance(function, types.FunctionType) and self.script.owns_code(function.__code__)):
            return {}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return {name: cell for name, cell in cells if name != "__class__"}


def _of_numpy_array(array: Any) -> Kind:
    if type(array) is not np.ndarray:
        return Kind.OPAQUE
    if array.dtype == object and array.ndim == 1:
        return Kind.SEQUENCE
    return Kind.OPAQUE if array.dtype.hasobject else Kind.ARRAY


def is_field(key: object) -> bool:
    """For a member of a stateful value: whether it is an attribute, and no part of the state_dict."""
    return isinstance(key, str) and key.startswith(FIELD)


def path_segment(kind: Kind, key: Any) -> str:
    """What a member adds to its holder's path."""
    if kind is Kind.VARIABLES:
        return str(key)
    if kind in (Kind.OBJECT, Kind.FUNCTION):
        return f".{key}"
    if kind is Kind.STATEFUL and is_field(key):
        return str(key)
    return f"[{key!r}]"


def has_stable_keys(mapping: Mapping[Any, Any]) -> bool:
    """Whether they mean the same in another process, as objects and their ids do not."""
    return all(type(key) is str or is_stable_key(key) for key in list(mapping))  # a thread may add to it


def is_stable_key(key: object) -> bool:
    if type(key) is tuple:
        return all(map(is_stable_key, key))
    return isinstance(key, _PLAIN) and not is_address(key)


def is_address(value: object) -> bool:
    """Whether it looks like the result of id()."""
    return type(value) is int and value % 16 == 0 and value >> 44 in _ADDRESS_RANGES


def class_attributes(cls: type) -> dict[str, Any]:
    """Its own data, without methods, properties and what Python has put there."""
    attributes = (pair for pair in vars(cls).items() if not pair[0].endswith("__") and pair[0] != "_abc_impl")
    return {name: member for name, member in attributes if not hasattr(type(member), "__get__")}


def attributes_of(value: object) -> dict[str, Any]:
    """Without running any code of the object's."""
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for name, slot in slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def slots_of(cls: type) -> dict[str, types.MemberDescriptorType]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType}


def is_standard(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in sys.stdlib_module_names


def _is_ours(cls: type) -> bool:
    return str(cls.__module__).startswith("rankguard.")


def _stored_values(mapping: Any) -> Collection[Any]:
    if isinstance(mapping, dict):
        return dict.values(mapping)
    return () if mapping is os.environ else attributes_of(mapping).values()
