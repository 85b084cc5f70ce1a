"""Notices when the resilient function imports one of the script's own modules. No later attempt runs that again."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from rankguard.worker.interpreter.script_code import ScriptCode

Import = Callable[[], list[ModuleType]]  # runs a module, and returns it with those of the script that it has imported


class ImportHook:
    """A finder on sys.meta_path. It finds what PathFinder, which comes right after it, would have found."""

    def __init__(self, script: ScriptCode, run_import: Callable[[Import], object]) -> None:
        self._script = script
        self._run_import = run_import
        self._thread = _current_thread()
        self._modules: list[ModuleType] = []  # of the outermost import that is running
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def remove(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_reload = target is not None
        if is_reload or _current_thread() != self._thread:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and self._script.owns_file(spec.origin):
            spec.loader = _Loader(name, spec.origin, self)
        return spec

    def execute(self, module: ModuleType, run: Callable[[ModuleType], None]) -> None:
        def run_outermost() -> list[ModuleType]:
            run(module)
            return list(self._modules)

        is_nested = bool(self._modules)
        self._modules.append(module)
        if is_nested or self not in sys.meta_path:  # a lazy module may run after its attempt
            run(module)
            return
        try:
            self._run_import(run_outermost)
        finally:
            self._modules = []


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, hook: ImportHook) -> None:
        super().__init__(name, path)
        self._hook = hook

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        plain = SourceFileLoader(self.name, self.path)  # so that the module keeps no trace of the hook
        module.__loader__ = plain
        module.__spec__.loader = plain
        self._hook.execute(module, plain.exec_module)


def _current_thread() -> tuple[int, int]:
    """With the process, since a loader's workers are forked from the thread that trains."""
    return os.getpid(), threading.get_ident()
