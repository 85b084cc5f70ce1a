"""What kind of thing TASK is, and the command that runs it."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.launcher.bootstrap.runner import PYTHON
from rankguard.launcher.config.options import UserTask

_ALWAYS_PROGRAMS = ("python", "python3", "pytest")
_SHELLS = {".sh": "bash", ".bash": "bash", ".zsh": "zsh"}
_FIRST_LINE_BYTES = 256


def resolve_task(words: Sequence[str], form: str | None, environment: Mapping[str, str]) -> UserTask:
    """`form` is the option, if any, that says what the first word is."""
    name, *arguments = words
    refuse_url(name, f"the task {name}")
    finder = _ProgramFinder(environment)
    if form == "module":
        return _python(finder.default_python(), ["-m", *words])
    if form == "run_path":
        return _python(sys.executable, [_script(name), *arguments])
    path = Path(name)
    here = os.path.isfile(path) or os.path.isfile(path / "__main__.py")  # noqa: PTH113 (quiet about any bad name)
    if form == "no_python" or name in _ALWAYS_PROGRAMS or not (here or "/" in name or path.suffix == ".py"):
        return _program(finder.program(name), arguments, finder)
    head = b"" if path.suffix in (".py", ".pyc", ".pyz", ".zip") else _first_line(name)
    if path.suffix in _SHELLS or head.startswith((b"#!", b"\x7fELF")):
        return _program(str(path.absolute()), arguments, finder)
    return _python(finder.default_python(), [_script(name), *arguments])


class _ProgramFinder:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        # The launcher may have been called by its path, with its environment not activated.
        self._path = os.pathsep.join([*os.get_exec_path(environment), str(Path(sys.executable).parent)])

    def find(self, name: str) -> str | None:
        return shutil.which(name, path=self._path)

    def program(self, name: str, as_written: str = "") -> str:
        if found := self.find(name):
            return str(Path(found).absolute())
        if os.path.isfile(name):  # noqa: PTH113
            problem = "it is not on PATH; write ./ before it" if os.access(name, os.X_OK) else "it is not executable"
        else:
            problem = "there is no such file, or program on PATH"
        raise UsageError(f"cannot run {as_written or name}: {problem}")

    def default_python(self) -> str:
        chosen = self._environment.get("PYTHON_EXEC")
        return self.program(chosen, f"PYTHON_EXEC={chosen}") if chosen else sys.executable


def _program(path: str, arguments: list[str], finder: _ProgramFinder) -> UserTask:
    if re.fullmatch(r"python[0-9.]*", Path(path).name):
        return _python(path, arguments)
    head = _first_line(path) if os.access(path, os.R_OK) else b""
    interpreter = os.fsdecode(head[2:]).split() if head.startswith(b"#!") else []
    named = interpreter[1:] if interpreter[:1] == ["/usr/bin/env"] else interpreter
    if len(named) == 1 and _is_this_python(finder.find(named[0])):
        return _python(sys.executable, [path, *arguments])  # such as pytest's own script
    if not interpreter and Path(path).suffix in _SHELLS:
        interpreter = [_SHELLS[Path(path).suffix]]
        named = interpreter
    if interpreter:
        if head.endswith(b"\r\n") and any(word.endswith("sh") for word in named):
            raise UsageError(f"{path} has Windows line ends, which a shell takes for text; save it with Unix ones")
        interpreter[0] = finder.program(interpreter[0], f"{interpreter[0]}, the interpreter of {path}")
    elif not os.access(path, os.X_OK):
        raise UsageError(f"cannot run {path}: it is not executable")
    return UserTask(path, (*interpreter, path, *arguments))


def _python(interpreter: str, arguments: list[str]) -> UserTask:
    rest = arguments[1:] if arguments[:1] == ["-u"] else arguments
    module = rest[1] if rest[:1] == ["-m"] and len(rest) > 1 else None
    if not (module or (rest and not rest[0].startswith("-"))):  # options of Python's own
        return UserTask(interpreter, (interpreter, "-u", *arguments))
    name = module or rest[0]
    if not _is_this_python(interpreter):
        return UserTask(name, (interpreter, "-u", *rest))
    if module:
        _check_module(module)
    elif Path(_script(name)).is_dir() or Path(name).suffix in (".pyc", ".pyz", ".zip"):
        return UserTask(name, (*PYTHON, *rest))
    return UserTask(name, (*PYTHON, *rest), tuple(rest))


def _is_this_python(path: str | None) -> bool:
    """Every virtual environment links to one binary, so the folder counts too."""
    ours = Path(sys.executable)
    return bool(path and ours.samefile(path) and ours.parent.samefile(Path(path).parent))


def _script(name: str) -> str:
    _first_line(name)
    return name


def _check_module(name: str) -> None:
    package = name.partition(".")[0]
    if not (package and (PathFinder.find_spec(package, [str(Path.cwd())]) or importlib.util.find_spec(package))):
        raise UsageError(f"cannot run -m {name}: there is no such module")


def _first_line(name: str) -> bytes:
    path = Path(name)
    try:
        with (path / "__main__.py" if path.is_dir() else path).open("rb") as file:
            return file.readline(_FIRST_LINE_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read the script {name}: {error.strerror}") from None
