"""Scripts are edited between launches. A checkpoint lists its script's variables, to tell how they differ now."""

import json
from collections.abc import Mapping

from rankguard.worker.discovery.values.kinds import Kinds
from rankguard.worker.discovery.values.paths import root_of, shown
from rankguard.worker.frameworks.inspection import Kind

ENTRY_NAME = "follows/variables"
_ANY = ("", "None")


class VariableTypes:
    """The types that each variable has had, and that set-ups have given the attributes of the script's objects."""

    def __init__(self, kinds: Kinds) -> None:
        self._kinds = kinds
        self._types: dict[str, list[str]] = {}
        self._entry = b""

    @property
    def entry(self) -> bytes:
        self._entry = self._entry or json.dumps(self._types, sort_keys=True).encode()
        return self._entry

    def note(self, path: str, value: object) -> None:
        name = self._type_of(value)
        if name and name not in self._types.setdefault(path, []):
            self._types[path].append(name)
            self._entry = b""

    def compare(self, saved_entry: bytes | None, now: Mapping[str, object]) -> tuple[list[str], list[str]]:
        """The paths that are new, and those of another type. From here on it has the saved types too."""
        if saved_entry is None:
            return [], []
        saved: dict[str, list[str]] = json.loads(saved_entry)
        types = {path: self._type_of(value) for path, value in now.items()}
        new = [path for path, name in types.items() if name and path not in saved]
        of_attributes = {path: names[-1] for path, names in self._types.items() if path != root_of(path)}
        typed = ((path, name) for path, name in (types | of_attributes).items() if name not in _ANY and path in saved)
        retyped = [path for path, name in typed if name not in saved[path] and saved[path] != ["None"]]
        self._types |= {path: names for path, names in saved.items() if path not in retyped}
        self._entry = b""
        return new, retyped

    def _type_of(self, value: object) -> str:
        """Empty for what is no state."""
        kind = self._kinds.of(value)
        if kind in (Kind.OPAQUE, Kind.FUNCTION) or isinstance(value, type):
            return ""
        if value is None:
            return "None"
        if isinstance(value, int | float):
            return "number"
        if kind is Kind.ITERATOR:
            return "iterator"
        return "array" if hasattr(type(value), "shape") else type(value).__name__


def describe_edits(new: list[str], gone: list[str], retyped: list[str]) -> str:
    parts = {"new": new, "gone": gone, "of another type or shape, and so as the set-up leaves them": retyped}
    lists = [f"{what}: {names_of(paths)}" for what, paths in parts.items() if paths]
    return f"the script's variables are not those of the checkpoint; {'; '.join(lists)}" if lists else ""


def names_of(paths: list[str], most: int = 30) -> str:
    names = sorted(set(map(shown, paths)))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
