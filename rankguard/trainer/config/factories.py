"""The user's functions, by the names that a config gives them."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from rankguard.trainer.config.config_file import MAX_DEPTH
from rankguard.trainer.errors import ConfigError, nearest

Function = Callable[..., Any]


class Factories:
    def __init__(self, folder: Path | None = None) -> None:
        """Modules are sought in `folder` first."""
        self._folder = folder
        self._given: dict[str, Function] = {}

    def plain(self, value: Any, depth: int = 0) -> Any:
        """A config as JSON could hold it. Each function in it gets a name, under which it is found here."""
        if depth > MAX_DEPTH:
            raise ConfigError(f"is nested more than {MAX_DEPTH} deep")
        if isinstance(value, Mapping):
            members = {str(key): self.plain(member, depth + 1) for key, member in value.items()}
            if len(members) < len(value):
                raise ConfigError(f"two of the keys {list(value)} are the same as text")
            if any(map(callable, _mapping(value.get("args")).values())) and "factory" in value:
                raise ConfigError("args holds plain values; bind a function or class with functools.partial")
            return members
        if isinstance(value, list | tuple):
            return [self.plain(member, depth + 1) for member in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return self._name(value) if callable(value) else value

    def find(self, key: str, name: str) -> Function:
        if name in self._given:
            return self._given[name]
        module, _, attributes = name.partition(":")
        if not all(word.isidentifier() for word in attributes.split(".")) or "" in module.split("."):
            raise ConfigError(f"{key}: {name!r} should have the form module:function")
        found: Any = self._import(key, module)
        for attribute in attributes.split("."):
            if not hasattr(found, attribute):
                valid = (known for known in dir(found) if not known.startswith("_"))
                where = getattr(found, "__file__", None) or name
                raise ConfigError(f"{key}: {where} has no {attribute!r}; {nearest(attribute, valid)}")
            found = getattr(found, attribute)
        if not callable(found):
            raise ConfigError(f"{key}: {name} is a {type(found).__name__}, not a function")
        return found  # type: ignore[no-any-return]

    def check(self, key: str, name: str, args: Collection[str] = (), offered: Collection[str] = ()) -> None:
        """Checks that the function can be called with `args`, and with those of `offered` that it names."""
        if (parameters := _parameters(self.find(key, name))) is None:
            return
        named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for argument in args:
            if argument not in named and not takes_any:
                raise ConfigError(f"{key}.args: {name} takes no {argument!r}; {nearest(argument, named)}")
        for p in parameters:
            if p.name in named and p.default is p.empty and p.name not in args and p.name not in offered:
                others = (
                    f"; it can be given {', '.join(offered)}"
                    if offered
                    else "; a factory gets only its args, and returns the module or function to use"
                )
                raise ConfigError(f"{key}: {name} needs the argument {p.name!r}{others}")

    def call(self, key: str, name: str, args: Mapping[str, object], /, **offered: object) -> Any:
        function = self.find(key, name)
        try:
            return function(**{**taken_by(function, offered), **args})
        except Exception as error:
            error.add_note(f"It was raised by {name}, which the config names as {key}.")
            raise

    def _name(self, function: Function) -> str:
        owner = function if hasattr(function, "__qualname__") else getattr(function, "func", type(function))
        name = f"{owner.__module__}:{getattr(owner, '__qualname__', type(owner).__name__)}"
        while self._given.setdefault(name, function) != function:  # lambdas are all called alike
            name += "'"
        return name

    def _import(self, key: str, module: str) -> object:
        if self._folder and str(self._folder) not in sys.path[:1]:
            sys.path.insert(0, str(self._folder))
        try:
            return importlib.import_module(module)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                beside = [found.name for found in iter_modules([str(self._folder or Path.cwd())])]
                raise ConfigError(
                    f"{key}: no module {module!r} is beside the config or installed; {nearest(module, beside)}"
                ) from None
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
            raise ConfigError(f"{key}: importing {module} fails with {type(error).__name__}: {error}{place}") from error


def taken_by(function: Function, offered: Mapping[str, object]) -> dict[str, object]:
    """The offered arguments that the function names among its parameters."""
    if not offered:
        return {}
    names = {parameter.name for parameter in _parameters(function) or ()}
    return {name: value for name, value in offered.items() if name in names}


def _parameters(function: Function) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # some that are written in C have none
        return None


def _mapping(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}
