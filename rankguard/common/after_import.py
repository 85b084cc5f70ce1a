"""Acts on a module as soon as it has loaded, without importing it: the script may yet configure it."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class AfterImport:
    def __init__(self) -> None:
        self._actions: dict[str, Action] = {}

    def add(self, name: str, action: Action) -> None:
        if name in sys.modules:
            action(sys.modules[name])
            return
        self._actions[name] = action
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        """The hook stays in `sys.meta_path`, since an import that is going through that list would skip a finder."""
        self._actions.clear()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader and not isinstance(spec.loader, type):  # a class would load other modules too
            spec.loader.exec_module = functools.partial(self._load, name, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _load(self, name: str, load: Action, module: ModuleType) -> None:
        load(module)
        if action := self._actions.pop(name, None):
            action(module)
