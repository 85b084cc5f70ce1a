"""Notices when the resilient function imports one of the script's own modules. No later attempt runs that again."""

import functools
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
            vars(spec.loader)["exec_module"] = functools.partial(self._execute, spec.loader)
        return spec

    def _execute(self, loader: SourceFileLoader, module: ModuleType) -> None:
        def run_outermost() -> list[ModuleType]:
            loader.exec_module(module)
            return list(self._modules)

        vars(loader).pop("exec_module", None)  # the module keeps its loader, which is to keep no trace of the hook
        is_nested = bool(self._modules)
        self._modules.append(module)
        if is_nested or self not in sys.meta_path:  # a lazy module may run after its attempt
            loader.exec_module(module)
            return
        try:
            self._run_import(run_outermost)
        finally:
            self._modules = []


def _current_thread() -> tuple[int, int]:
    """With the process, since a loader's workers are forked from the thread that trains."""
    return os.getpid(), threading.get_ident()
