"""The names that need not come back: those given to job.ignore(), and the script's own records of incidents."""

from collections.abc import Iterable
from types import FunctionType

from rankguard.worker.callbacks import Callback
from rankguard.worker.discovery.script.reach import outside_uses
from rankguard.worker.discovery.values.paths import prefixes_of
from rankguard.worker.discovery.watch.context import Place


class Ignored:
    """A process has one."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self.names: set[str] = set()
        self._of_callbacks: set[str] = set()  # what they add during a recovery, a restore would take away again
        for callback in callbacks:
            for cls in type(callback).__mro__:
                for name, method in vars(cls).items():
                    if isinstance(method, FunctionType) and name not in ("on_load", "__init__"):
                        uses = outside_uses(method.__code__)
                        self._of_callbacks |= uses.grown.intersection([*uses.globals, *method.__code__.co_freevars])

    def has_name(self, name: str) -> bool:
        return name in self.names or name in self._of_callbacks

    def has_place(self, place: Place) -> bool:
        """A name stands for a variable or an attribute anywhere, and one with dots for the end of a path."""
        if place.depth == 1 and place.names[0] in self._of_callbacks:
            return True
        return bool(self.names) and self._ends(place.path)

    def has_path(self, path: str) -> bool:
        """Whether it lies under a place that is ignored."""
        return bool(self.names) and any(map(self._ends, {path, *prefixes_of([path])}))

    def _ends(self, path: str) -> bool:
        return any(path == name or path.endswith((f":{name}", f".{name}")) for name in self.names)
