"""What the fork server's imports depended on, and the check that a forked worker would have got the same."""

import builtins
import contextlib
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

from rankguard.proto import standby

# Native libraries read these as they load, where we cannot see it. tqdm and JAX look for their own prefix.
READ_ON_LOAD = re.compile(
    r"(G?OMP|KMP|MKL|OPENBLAS|GOTO|BLIS|NPY|NUMPY|ATEN|C10|CAFFE2|GLOG|DNNL|ONEDNN|KINETO|CUDA|HIP|ROCR|TQDM|JAX|XLA"
    r"|PROTOCOL_BUFFERS)_|(PY)?TORCH(?!ELASTIC)"
)
# Importing one of our adapters counts as importing its framework.
_ADAPTER = re.compile(r"rankguard\.worker\.frameworks\.(torch|jax)\b")
_LAST_IMPORT_BEFORE_TRAINING = re.compile(r"rankguard\.worker\.frameworks\.(\w+\.adapter|no_framework)")


@dataclass(frozen=True)
class _PreloadedPackage:
    read: set[str]
    written: dict[str, str]


class ForkCheck:
    def __init__(self, presets: Mapping[str, str]) -> None:
        self._start = dict(os.environ)
        self._presets = dict(presets)
        self._environment = self._start | self._presets
        self._path = list(sys.path)
        self._imports: dict[str, _PreloadedPackage] = {}  # by package

    # In the fork server

    def preload(self, module: str) -> None:
        """For a module that the script is expected to import."""
        record = self._imports.setdefault(module.partition(".")[0], _PreloadedPackage(set(), {}))
        with self.script_environment(), _recording_reads(record.read):
            importlib.import_module(module)
            record.written.update(os.environ.copy().items() - self._environment.items())

    @contextlib.contextmanager
    def script_environment(self) -> Iterator[None]:
        """Afterwards the environment is what a fresh process starts with, whatever an import did to it."""
        os.environ.update(self._environment)
        try:
            yield
        finally:
            for name in os.environ.keys() - self._start.keys():
                del os.environ[name]
            os.environ.update(self._start)

    # In a worker

    def conflict_with(self, variables: Mapping[str, str]) -> str:
        """Why a worker with these variables of its own cannot use the fork server's imports, or nothing."""
        for package, record in self._imports.items():
            if names := [name for name in record.read & variables.keys() if variables[name] != self._start.get(name)]:
                return f"{package} reads {min(names)} when it is imported"
        return ""

    def note_own_variables(self, variables: Mapping[str, str]) -> None:
        """A rank's are no difference: CUDA_VISIBLE_DEVICES is read when a device is opened."""
        self._environment |= {name: value for name, value in variables.items() if name not in self._presets}

    def watch_imports(self, start_afresh: Callable[[str], None]) -> None:
        """Checks each preloaded package at the moment when a fresh process would load it."""
        awaited = dict(self._imports)
        original = builtins.__import__
        pid = os.getpid()

        def watching(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            adapter = _ADAPTER.match(name)
            package = adapter[1] if adapter else name.partition(".")[0]
            # A resilient function is about to run, and then it is too late to start afresh.
            packages = list(awaited) if _LAST_IMPORT_BEFORE_TRAINING.fullmatch(name) else [package]
            for package in () if level else packages:
                if not (record := awaited.pop(package, None)):
                    continue
                if package in ("torch", "jax"):
                    awaited.pop("numpy", None)
                if not awaited and builtins.__import__ is watching:
                    builtins.__import__ = original
                is_main = os.getpid() == pid and threading.current_thread() is threading.main_thread()
                if is_main and (reason := self._difference(package, record)):
                    start_afresh(reason)
                os.environ.update({name: value for name, value in record.written.items() if name not in os.environ})
            return original(name, globals, locals, fromlist, level)

        if awaited:
            builtins.__import__ = watching

    def _difference(self, package: str, record: _PreloadedPackage) -> str:
        ahead = standby.current()
        with ahead.unguarded() if ahead else contextlib.nullcontext():
            names = os.environ.keys() | self._environment.keys()
        for name in sorted(names):
            is_read = name in record.read or READ_ON_LOAD.match(name)
            if is_read and os.environ.get(name) != self._environment.get(name):
                return f"the script sets {name} before importing {package}"
        found = PathFinder.find_spec(package) if sys.path != self._path else None
        if found and found.origin and found.origin != sys.modules[package].__file__:
            return f"the script's sys.path leads to another {package}"
        return ""


@contextlib.contextmanager
def _recording_reads(names: set[str]) -> Iterator[None]:
    plain: Any = type(os.environ)

    class Recording(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            names.add(name)
            return super().__getitem__(name)

        def copy(self) -> dict[str, str]:  # a look at all of them says nothing about any
            return {name: plain.__getitem__(self, name) for name in self}

        def items(self) -> Any:
            return self.copy().items()

    os.environ.__class__ = Recording
    try:
        yield
    finally:
        os.environ.__class__ = plain
