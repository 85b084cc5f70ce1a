"""The script's code that a loop can run, as far as the search for state has met it, and the names that it uses."""

import dis
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rankguard.worker.discovery.values.kinds import class_attributes
from rankguard.worker.interpreter.bytecode import Uses, line_of, uses_of
from rankguard.worker.interpreter.script_code import ScriptCode

_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__setstate__")


class Reach:
    def __init__(self, script: ScriptCode) -> None:
        self.read: set[str] = set()
        self.clocks: set[str] = set()
        self.assigned_attributes: set[str] = set()
        self.assigned_outside: set[str] = set()  # variables that are assigned as global or nonlocal ones
        self.implicit: list[CodeType] = []  # methods that run with no mention of their name, such as forward()
        self.methods: list[CodeType] = []  # all but the constructors
        self._script = script
        self._codes: dict[CodeType, None] = {}
        self._by_name: defaultdict[str, set[CodeType]] = defaultdict(set)
        self._classes: set[type] = set()
        self._modules: dict[str, dict[str, Any]] = {}  # whose globals other modules use as attributes
        self._wanted: dict[str, tuple[dict[str, Any], set[str]]] = {}
        self._attributes: set[str] = set()
        self.has_news = False

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if code in self._codes:
            return
        self._codes[code] = None
        uses = uses_of(code)
        self.read |= uses.read
        self.clocks |= uses.clocks
        self.assigned_attributes |= uses.assigned_attributes
        for part in (code, *_nested(code)):
            self.assigned_outside |= uses_of(part).assigned_variables & (uses.globals | set(part.co_freevars))
        self._attributes |= uses.read | uses.assigned
        self._want(namespace, uses.globals)
        for nested in _nested(code):
            self._by_name[nested.co_name].add(nested)

    def add(self, name: str, value: object) -> None:
        """A value that the search has met in a variable or an attribute of this name."""
        cls = type(value)
        if cls is FunctionType:
            self._add_function(name, value)
        elif cls is MethodType:
            self._add_function(name, getattr(value, "__func__", None))
        elif issubclass(cls, ModuleType):
            self._add_module(value)
        elif issubclass(cls, type):
            self._add_class(value)
        elif self._script.owns_class(cls):
            self._add_class(cls)
            self._add_function(name, inspect.getattr_static(cls, "__call__", None))
        elif callable(value):  # as from jax.jit or functools.cache
            self._add_function(name, inspect.getattr_static(value, "__wrapped__", None))

    def take_globals(self) -> tuple[dict[str, Any], set[str]] | None:
        """A module's namespace and the names in it that the code mentions, if there may be new ones."""
        if self.has_news:
            for namespace in self._modules.values():
                self._want(namespace, self._attributes.intersection(namespace))
            self.has_news = False
        return self._wanted.pop(min(self._wanted)) if self._wanted else None

    def with_callees(self, uses: Uses, also: Iterable[CodeType] = ()) -> Uses:
        """With all that the script's functions of those names do, less what they do to their own locals."""
        done: set[CodeType] = set()
        waiting = set(also)
        while waiting := waiting.union(*(self._by_name.get(name, ()) for name in uses.read)) - done:
            for code in waiting:
                uses |= outside_uses(code)
            done |= waiting
        return uses

    def mentions(self, name: str) -> bool:
        return name in self._attributes

    def tests(self, name: str) -> bool:
        """Whether the code asks if a variable or an attribute is None, or is there at all."""
        return any(name in _tested_names(code) for code in self._codes)

    def line_of(self, name: str) -> str:
        """Where the script has a variable or an attribute, for a message."""
        lines = ((code, line_of(code, name)) for code in self._codes)
        return next((f" (line {line} of {code.co_filename})" for code, line in lines if line), "")

    def _add_function(self, name: str, function: Any) -> None:
        if type(function) is not FunctionType:
            return
        if self._script.owns_code(function.__code__):
            self._by_name[name].add(function.__code__)
            self.add_code(function.__code__, function.__globals__)
        self._add_function(name, vars(function).get("__wrapped__"))

    def _add_class(self, cls: Any) -> None:
        if cls in self._classes:
            return
        self._classes.add(cls)
        for base in filter(self._script.owns_class, cls.__mro__):
            # Methods change a class's attributes through `self`, with no mention of the class.
            if class_attributes(base) and (module := sys.modules.get(base.__module__)):
                self._want(vars(module), [base.__qualname__.partition(".")[0]])
            for name, member in vars(base).items():
                for function in _functions_in(member):
                    self._add_function("" if name in _CONSTRUCTORS else name, function)
                    # What it wraps may be a built-in, which has no code.
                    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                    if name not in _CONSTRUCTORS:
                        self.methods.append(code)
                        if name == "forward" or name.startswith("__"):
                            self.implicit.append(code)

    def _add_module(self, module: Any) -> None:
        if self._script.owns_module(module) and module.__name__ not in self._modules:
            self._modules[module.__name__] = vars(module)
            self.has_news = True

    def _want(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        _, wanted = self._wanted.setdefault(str(namespace.get("__name__")), (namespace, set()))
        wanted.update(name for name in names if not name.startswith("__"))
        self.has_news = True


def outside_uses(code: CodeType) -> Uses:
    """What a function does to anything but its own locals."""
    uses = uses_of(code)
    own = set(code.co_varnames + code.co_cellvars).difference(code.co_names)
    fresh = own.difference(code.co_varnames[: code.co_argcount])
    variables = uses.assigned_variables & (uses.globals | set(code.co_freevars))
    return replace(
        uses,
        assigned=variables | uses.assigned_attributes,
        assigned_variables=variables,
        grown=uses.grown - fresh,
        mutated=uses.mutated - fresh,
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@functools.cache
def _tested_names(code: CodeType) -> frozenset[str]:
    names: set[str] = set()
    for part in (code, *_nested(code)):
        names.update(constant for constant in part.co_consts if isinstance(constant, str))  # as for hasattr()
        for loaded, following in pairwise(dis.get_instructions(part)):
            is_none = following.opname == "LOAD_CONST" and following.argval is None
            if "LOAD_" in loaded.opname and (is_none or following.opname.endswith("_NONE")):
                names.update(loaded.argval if isinstance(loaded.argval, tuple) else [str(loaded.argval)])
    return frozenset(names)


def _functions_in(member: Any) -> list[FunctionType]:
    if isinstance(member, property):
        candidates = [member.fget, member.fset]
    else:
        candidates = [member.__func__ if isinstance(member, staticmethod | classmethod) else member]
    return [function for function in candidates if type(function) is FunctionType]
