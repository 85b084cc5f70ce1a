"""What the fork server's imports depended on, and the check that a forked worker would have got the same."""

import builtins
import contextlib
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

from rankguard.launcher.bootstrap import libraries
from rankguard.proto import standby

# Native libraries read these as they load, where we cannot see it. tqdm and JAX look for their own prefix.
READ_ON_LOAD = re.compile(
    r"(G?OMP|KMP|MKL|OPENBLAS|GOTO|BLIS|NPY|NUMPY|ATEN|C10|CAFFE2|GLOG|DNNL|ONEDNN|KINETO|CUDA|HIP|ROCR|TQDM|JAX|XLA"
    r"|PROTOCOL_BUFFERS)_"
    r"|(PY)?TORCH(?!ELASTIC|_NVML_BASED_CUDA_CHECK)"  # Lightning sets the second, which torch reads at each use
)
# Importing one of our adapters counts as importing its framework.
_ADAPTER = re.compile(r"rankguard\.worker\.frameworks\.(torch|jax)\b")
_LAST_IMPORT_BEFORE_TRAINING = re.compile(r"rankguard\.worker\.frameworks\.(\w+\.adapter|no_framework)")


@dataclass(frozen=True)
class _PreloadedPackage:
    read: set[str]
    written: dict[str, str]


@dataclass(frozen=True)
class PreloadedLibrary:
    """One or more of a script's import statements."""

    names: set[str]  # any of these, as "module" or "module:attribute", would load it in a fresh process
    read: set[str]
    written: dict[str, str]
    packages: set[str]  # all that it has loaded
    keep_the_rank: list[str]  # its modules that do


class ForkCheck:
    def __init__(self, presets: Mapping[str, str]) -> None:
        self._start = dict(os.environ)
        self._presets = dict(presets)
        self._environment = self._start | self._presets
        self._path = list(sys.path)
        self._imports: dict[str, _PreloadedPackage] = {}  # by package
        self.libraries: list[PreloadedLibrary] = []
        self.script_variables: set[str] = set()  # which its source changes, other than the presets

    # In the fork server

    def preload(self, module: str) -> None:
        """For a module that the script is expected to import."""
        record = self._imports.setdefault(module.partition(".")[0], _PreloadedPackage(set(), {}))
        with self.script_environment(), recording_reads(lambda name, _: record.read.add(name)):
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
        if self.libraries:
            libraries.set_rank()

    def watch_imports(self, start_afresh: Callable[[str], None]) -> None:
        """Checks each preloaded package at the moment when a fresh process would load it."""
        awaited = dict(self._imports)
        awaited_libraries = list(self.libraries)
        original = builtins.__import__
        pid = os.getpid()

        def act_on(find_difference: Callable[[], str], written: Mapping[str, str]) -> None:
            is_main = os.getpid() == pid and threading.current_thread() is threading.main_thread()
            if is_main and (reason := find_difference()):
                start_afresh(reason)
            new = {name: value for name, value in written.items() if name not in os.environ}
            os.environ.update(new)
            self._environment |= new

        def check_package(package: str) -> None:
            if record := awaited.pop(package, None):
                if package in ("torch", "jax"):
                    awaited.pop("numpy", None)
                act_on(lambda: self._difference(package, record.read, READ_ON_LOAD, [package]), record.written)

        def check_library(package: str, library: PreloadedLibrary) -> None:
            check_package("torch")
            act_on(
                lambda: self._difference(package, library.read, libraries.READ_UNSEEN, library.packages, known=True),
                library.written,
            )
            libraries.set_rank(library.keep_the_rank)  # a standby waits here, as it would in the import

        def check_import(name: str, attributes: Iterable[str]) -> None:
            adapter = _ADAPTER.match(name)
            package = adapter[1] if adapter else name.partition(".")[0]
            check_package(package)
            names = {package, name, *(f"{name}:{attribute}" for attribute in attributes)}
            for library in [library for library in awaited_libraries if library.names & names]:
                awaited_libraries.remove(library)
                check_library(package, library)
            # A resilient function is about to run, and then it is too late to start afresh.
            if _LAST_IMPORT_BEFORE_TRAINING.fullmatch(name):
                for package in list(awaited):
                    check_package(package)
                while awaited_libraries:
                    libraries.set_rank(awaited_libraries.pop().keep_the_rank)

        def watching(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            if not level:
                check_import(name, fromlist or ())
            if not (awaited or awaited_libraries) and builtins.__import__ is watching:
                builtins.__import__ = original
            return original(name, globals, locals, fromlist, level)

        if awaited or awaited_libraries:
            builtins.__import__ = watching

    def _difference(
        self, package: str, read: set[str], read_unseen: re.Pattern[str], loaded: Iterable[str], known: bool = False
    ) -> str:
        """With `known`, the variables that the script's source was seen to change have been allowed for."""
        ahead = standby.current()
        with ahead.unguarded() if ahead else contextlib.nullcontext():
            names = os.environ.keys() | self._environment.keys()
        for name in sorted(names - self.script_variables if known else names):
            is_read = name in read or read_unseen.match(name)
            if is_read and os.environ.get(name) != self._environment.get(name):
                return f"the script sets {name} before importing {package}"
        for name in loaded if sys.path != self._path else ():
            found = PathFinder.find_spec(name)
            if found and found.origin and found.origin != getattr(sys.modules.get(name), "__file__", found.origin):
                return f"the script's sys.path leads to another {name}"
        return ""


@contextlib.contextmanager
def recording_reads(note: Callable[[str, str], None]) -> Iterator[None]:
    """`note` gets each variable that is read, and the module that reads it."""
    plain: Any = type(os.environ)

    class Recording(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            note(name, _reader())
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


def _reader() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
