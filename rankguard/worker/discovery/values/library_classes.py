"""What the code for a trainer has said of its library's classes."""

from collections.abc import Iterable

from rankguard.worker.frameworks.inspection import Kind


class LibraryClasses:
    def __init__(self) -> None:
        self._left_out: dict[type, frozenset[str]] = {}  # of each class that is looked into
        self._left_alone: tuple[type, ...] = ()

    def look_into(self, cls: type, leave_out: Iterable[str]) -> None:
        self._left_out[cls] = frozenset(leave_out)

    def leave_alone(self, classes: tuple[type, ...]) -> None:
        self._left_alone += classes

    def kind_of(self, cls: type, is_scripts: bool) -> Kind | None:
        if issubclass(cls, self._left_alone) and not is_scripts:
            return Kind.OPAQUE
        return Kind.OBJECT if issubclass(cls, tuple(self._left_out)) else None

    def left_out(self, cls: type) -> set[str]:
        return {name for base, names in self._left_out.items() if issubclass(cls, base) for name in names}
