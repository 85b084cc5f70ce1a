"""The variables that the search for state starts from: a frame's, a module's globals, and objects given to the job."""

from itertools import repeat
from operator import is_
from types import CodeType, FrameType
from typing import Any

from rankguard.worker.interpreter.frames import UNBOUND, read_variables, write_variables


class Variables:
    """Some variables by name. A variable's path is `prefix` and its name."""

    def __init__(self, prefix: str, values: dict[str, Any]) -> None:
        self.prefix = prefix
        self.is_of_module = "__name__" in values
        self.names: list[str] = []  # those that are watched
        self.assignable: list[str] | None = None  # the only ones that can change, where that is known
        self.values = values

    def read(self) -> dict[str, Any]:
        values = self.values
        return {name: values[name] for name in self.names if name in values}

    def get(self, name: str) -> object:
        return self.values.get(name, UNBOUND)

    def write(self, name: str, value: object) -> None:
        self.values[name] = value

    def has(self, name: str) -> bool:
        return name in self.names or name in self.values


class FrameVariables(Variables):
    """Between loops it has only the values last read, since a frame that is held keeps all its locals alive."""

    def __init__(self, prefix: str, code: CodeType) -> None:
        super().__init__(prefix, {})
        self.code = code
        self.frame: FrameType | None = None

    def read(self) -> dict[str, Any]:
        if self.frame and self.assignable is not None:
            values = read_variables(self.frame, self.assignable)
            if all(map(is_, values, map(self.values.get, self.assignable, repeat(UNBOUND)))):
                return self.values
        if self.frame:
            found = zip(self.names, read_variables(self.frame, self.names), strict=True)
            self.values = {name: value for name, value in found if value is not UNBOUND}
        return self.values

    def get(self, name: str) -> object:
        return read_variables(self.frame, [name])[0] if self.frame else super().get(name)

    def write(self, name: str, value: object) -> None:
        if self.frame:
            write_variables(self.frame, {name: value})
            if name in self.names:
                self.values = self.values | {name: value}

    def has(self, name: str) -> bool:
        return name in self.code.co_varnames + self.code.co_cellvars + self.code.co_freevars

    def is_parameter(self, name: str) -> bool:
        return name in self.code.co_varnames[: self.code.co_argcount + self.code.co_kwonlyargcount]
