"""What the code for a trainer has said of its library's classes."""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from rankguard.worker.frameworks.inspection import Kind


class LibraryClasses:
    def __init__(self) -> None:
        self._left_out: dict[type, frozenset[str]] = {}  # of each class that is looked into
        self._names_left_out: dict[type, frozenset[str]] = {}  # with those of its bases
        self._left_alone: tuple[type, ...] = ()
        self._packages: tuple[str, ...] = ()  # whose functions are no state, each with a dot

    def look_into(self, cls: type, leave_out: Iterable[str]) -> None:
        self._left_out[cls] = frozenset(leave_out)

    def leave_alone(self, kinds: tuple[type | str, ...]) -> None:
        self._left_alone += tuple(kind for kind in kinds if isinstance(kind, type))
        self._packages += tuple(f"{kind}." for kind in kinds if isinstance(kind, str))

    def kind_of(self, cls: type, is_scripts: bool) -> Kind | None:
        if issubclass(cls, self._left_alone) and not is_scripts:
            return Kind.OPAQUE
        return Kind.OBJECT if issubclass(cls, tuple(self._left_out)) else None

    def watched(self, cls: type, fields: dict[str, Any]) -> dict[str, Any]:
        """Those of an object's fields that are not left out."""
        if not (self._left_out or self._packages):
            return fields
        if cls not in self._names_left_out:
            bases = (names for base, names in self._left_out.items() if issubclass(cls, base))
            self._names_left_out[cls] = frozenset().union(*bases)
        left_out = self._names_left_out[cls]
        return {
            name: member
            for name, member in fields.items()
            if not (name in left_out or self._is_function_of_library(member))
        }

    def _is_function_of_library(self, member: object) -> bool:
        return type(member) is FunctionType and f"{member.__module__}.".startswith(self._packages)
