"""Notes, in the order of a script, what it imports of the trainers' libraries and what it has set by then."""

from collections.abc import Iterable

from rankguard.launcher.bootstrap.libraries import LIBRARIES
from rankguard.proto import control_pb2 as pb


class LibraryImports:
    def __init__(self) -> None:
        self._imports: list[pb.LibraryImport] = []
        self._uncertain: list[pb.LibraryImport] = []  # these may run at any later time
        self._aliases: dict[str, str] = {}
        self._seen: set[str] = set()
        self._now = pb.LibraryImport()  # the conditions of an import at this point

    def note_import(self, name: str, certain: bool) -> None:
        """`name` is `module` or `module:attribute`."""
        package = name.partition(":")[0].partition(".")[0]
        if package in LIBRARIES:
            self._add(package, certain, as_attribute=False)
            self._add(name, certain, as_attribute=False)

    def note_alias(self, alias: str, module: str) -> None:
        if module.partition(".")[0] in LIBRARIES:
            self._aliases[alias] = module

    def note_attribute(self, owner: str, attribute: str) -> None:
        """A lazy module imports most of itself when an attribute is asked for."""
        if module := self._aliases.get(owner):
            self._add(f"{module}:{attribute}", certain=False, as_attribute=True)

    def note_change(self, name: str, value: str | None) -> None:
        """`value` is None unless the variable is sure to get that text at this point."""
        if value is None:
            _add_once(self._now, name)
        else:
            self._now.variables[name] = value
        for earlier in self._uncertain:
            _add_once(earlier, name)

    def note_seeding(self) -> None:
        for conditions in (self._now, *self._uncertain):
            conditions.after_seeding = True

    def in_order(self) -> Iterable[pb.LibraryImport]:
        """Neighbours from one package and under the same conditions are merged."""
        merged: list[pb.LibraryImport] = []
        for new in self._imports:
            if merged and _conditions(merged[-1]) == _conditions(new):
                merged[-1].names.extend(new.names)
            else:
                merged.append(new)
        return merged

    def at_any_time(self) -> pb.LibraryImport:
        """The conditions of an import that the scan has not seen."""
        return pb.LibraryImport(unknown_variables=[*self._now.unknown_variables, *self._now.variables])

    def _add(self, name: str, certain: bool, as_attribute: bool) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        new = pb.LibraryImport(names=[name], as_attribute=as_attribute)
        new.MergeFrom(self._now)
        self._imports.append(new)
        if not certain:
            self._uncertain.append(new)


def _add_once(conditions: pb.LibraryImport, name: str) -> None:
    if name not in conditions.unknown_variables:
        conditions.unknown_variables.append(name)


def _conditions(one: pb.LibraryImport) -> tuple[object, ...]:
    package = one.names[0].partition(":")[0].partition(".")[0]
    return package, dict(one.variables), set(one.unknown_variables), one.after_seeding, one.as_attribute
