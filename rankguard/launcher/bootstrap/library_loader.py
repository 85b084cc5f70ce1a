"""Imports the trainers' libraries in the fork server, and takes back an import that would differ in a worker."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterable

from rankguard.launcher.bootstrap import libraries
from rankguard.launcher.bootstrap.backup import try_with_backup
from rankguard.launcher.bootstrap.fork_check import ForkCheck, PreloadedLibrary, recording_reads
from rankguard.proto import control_pb2 as pb


class LibraryLoader:
    def __init__(self, preload: pb.Preload, fork_check: ForkCheck) -> None:
        self._preload = preload
        self._fork_check = fork_check
        self._is_stopped = not preload.HasField("later_libraries") or "torch" not in sys.modules
        self._written: dict[str, str] = {}
        fork_check.script_variables = set(preload.later_libraries.unknown_variables)

    def load_foreseen(self) -> None:
        for wanted in self._preload.libraries:
            self._load(wanted, set() if wanted.as_attribute else set(wanted.names))

    def load_reported(self, modules: Iterable[str]) -> None:
        """Of the modules that a worker has, such as the one that defines its model."""
        new = [name for name in modules if _package(name) in libraries.LIBRARIES and name not in sys.modules]
        for package in dict.fromkeys(map(_package, new)):
            wanted = pb.LibraryImport(names=[name for name in new if _package(name) == package])
            wanted.MergeFrom(self._preload.later_libraries)
            self._load(wanted, set() if package in sys.modules else {package})

    def _load(self, wanted: pb.LibraryImport, checked_at: set[str]) -> None:
        package = _package(wanted.names[0])
        if self._is_stopped or not (package in sys.modules or importlib.util.find_spec(package)):
            return
        if objection := try_with_backup(lambda: self._import(wanted, checked_at)):
            self._is_stopped = True  # these libraries import each other
            print(f"the fork server leaves the import of {package} to each worker, since {objection}", file=sys.stderr)

    def _import(self, wanted: pb.LibraryImport, checked_at: set[str]) -> str:
        """Returns why workers cannot share it, or nothing."""
        readers: set[tuple[str, str]] = set()
        before = set(sys.modules)
        traits = libraries.ProcessTraits()
        with self._fork_check.script_environment():
            os.environ.update(self._written | dict(wanted.variables))
            environment = os.environ.copy()
            with recording_reads(lambda *read: readers.add(read)), libraries.noting_unseeded_generators():
                problem = self._import_each(wanted, readers)
            written = dict(os.environ.items() - environment.items())
        self._written |= written
        loaded = sys.modules.keys() - before
        read = _variables_of(readers)
        keep_the_rank = list(filter(libraries.keeps_the_rank, loaded))
        if checked_at:
            if keep_the_rank:  # another of the libraries may have imported it
                checked_at |= set(map(_package, keep_the_rank))
            packages = {name for name in loaded if "." not in name}
            self._fork_check.libraries.append(PreloadedLibrary(checked_at, read, written, packages, keep_the_rank))
        return problem or traits.objection(wanted.after_seeding)

    def _import_each(self, wanted: pb.LibraryImport, readers: set[tuple[str, str]]) -> str:
        """Stops at the first problem, since the workers wait meanwhile."""
        is_foreseen = wanted in self._preload.libraries
        count = len(sys.modules)
        for name in wanted.names:
            module, _, attribute = name.partition(":")
            try:
                # Some of a worker's modules are made at run time, and cannot be imported by name.
                with contextlib.nullcontext() if is_foreseen else contextlib.suppress(ImportError):
                    __import__(module, fromlist=[attribute] if attribute else [])
            except Exception as error:
                return f"it raises {error!r}"
            if len(sys.modules) > count and (problem := self._depends_on(_variables_of(readers), wanted)):
                return problem
        return ""

    def _depends_on(self, read: set[str], wanted: pb.LibraryImport) -> str:
        if names := read.intersection(self._preload.rank_variables):
            return f"it reads {min(names)}"
        for name in wanted.unknown_variables:
            if name in read or name == libraries.ANY_VARIABLE or libraries.READ_UNSEEN.match(name):
                return f"the script may set {name} before that"
        return ""


def _variables_of(readers: set[tuple[str, str]]) -> set[str]:
    return {name for name, reader in readers if not libraries.keeps_the_rank(reader)}


def _package(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]
