"""Searches a task's source, and what that imports, for rankguard's API. It runs none of it."""

import ast
import contextlib
import importlib.util
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from pathlib import Path

from rankguard.launcher.config.options import UserTask

# These know nothing of rankguard, and run only the code that they are handed.
_LIBRARIES = frozenset(
    {
        *("torch", "torchaudio", "torchdata", "torchmetrics", "torchvision", "lightning", "pytorch_lightning"),
        *("accelerate", "datasets", "peft", "safetensors", "timm", "tokenizers", "transformers"),
        *("jax", "flax", "grain", "optax", "orbax"),
        *("numpy", "scipy", "pandas", "sklearn", "einops", "matplotlib", "PIL", "psutil", "tqdm", "wandb", "yaml"),
        *("tensorboard", "trl"),
    }
)
# Ways to run code that no import statement names.
_LOADING_MODULES = ("ctypes", "importlib", "pickle", "pkgutil", "pydoc", "runpy", "site", "subprocess", "unittest")
_LOADING_NAMES = re.compile(
    r"exec|eval|__import__|sys\.(path|meta_path)|.*\.(__import__|exec|hub|system|popen|(exec|spawn)[lv]p?e?|posix_spawnp?)"
)
_LOOPS = ("steps", "batches")
_RUN_A_LOOP = ("rankguard.trainer", "rankguard.integrations", "rankguard.protect", "rankguard.*")
_SETTINGS = ("args", "cfg", "config")  # whose `steps` is a number
_IMPORTS_API = re.compile(r"^rankguard(\.|$)|(import|from|-m)\s+rankguard\b")
_WORD = re.compile(r"[\w./-]+")
_MAX_FILES = 200
_MAX_BYTES = 1 << 20


@dataclass
class ApiUse:
    imports_api: bool = False
    has_loop: bool = False  # something may be job.steps(), job.batches() or a protected trainer's loop
    complete: bool = True  # all code that the task can run was read, so what was not found is not there


def search_for_api(task: UserTask, preloaded: Iterable[str], environment: Mapping[str, str]) -> ApiUse:
    is_script = bool(task.python_arguments) and task.python_arguments[0] != "-m"
    first = Path(task.name).resolve().parent if is_script else Path.cwd()
    on_path = map(Path, filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
    # A folder that pip has installed into holds libraries, which are read only up to a limit.
    search = _ApiSearch([first, *(folder for folder in on_path if not any(folder.glob("*.dist-info")))])
    if is_script:
        search.add_file(Path(task.name))
    elif task.python_arguments:
        search.add_module(f"{task.name}.__main__")
    else:
        search.api_use.complete = False
    for module in preloaded:
        search.add_module(module)
    search.read_files()
    if not search.api_use.complete:
        search.guess_from(task.command)
    return search.api_use


class _ApiSearch:
    def __init__(self, folders: list[Path]) -> None:
        self.api_use = ApiUse()
        self._folders = folders
        self._seen: set[Path] = set()
        self._unread: deque[Path] = deque()
        self._installed: deque[Path] = deque()  # read last, since a library may use up the limit
        self._files_read = 0
        self._texts: list[str] = []  # which may name what is loaded in other ways

    def add_file(self, file: Path, installed: bool = False) -> None:
        if file not in self._seen:
            self._seen.add(file)
            (self._installed if installed else self._unread).append(file)

    def add_module(self, module: str) -> None:
        package = module.partition(".")[0]
        if package == "rankguard":
            self.api_use.imports_api = True
            self.api_use.has_loop |= module.startswith(_RUN_A_LOOP)
            return
        is_known = package in sys.stdlib_module_names or package in _LIBRARIES
        own = [file for folder in self._folders for file in _files_of(module, folder)]
        installed = [] if is_known else [file for home in _install_folders(package) for file in _files_of(module, home)]
        for file in own:
            self.add_file(file)
        for file in installed:
            self.add_file(file, installed=True)
        if package in _LOADING_MODULES or _LOADING_NAMES.fullmatch(module) or not (is_known or own or installed):
            self.api_use.complete = False

    def read_files(self) -> None:
        while queue := self._unread or self._installed:
            is_installed = queue is self._installed
            if is_installed and self._files_read >= _MAX_FILES:
                self.api_use.complete = False
                return
            if is_installed:
                self._files_read += 1
            self._read(queue.popleft(), is_installed)

    def guess_from(self, command: Iterable[str]) -> None:
        """Takes each word of the command, and of the texts that were found, for a file or a module of the user's."""
        self._texts += command
        tried: set[str] = set()
        while self._texts:
            text = self._texts.pop()
            self.api_use.imports_api |= bool(_IMPORTS_API.search(text))
            words = set(_WORD.findall(text)) - tried
            tried |= words
            for word in sorted(words):
                self._guess(word)
            self.read_files()

    def _guess(self, word: str) -> None:
        for folder in [*self._folders, Path.cwd()]:
            # A word of a shell script may be what follows a variable, as in $HERE/train.py.
            for path in (folder / word, folder / word.rpartition("/")[2]):
                if path not in self._seen and os.path.isfile(path):  # noqa: PTH113 (quiet about any bad name)
                    self._note_named(path)
            if all(part.isidentifier() for part in word.split(".")):
                for file in _files_of(f"{word}.__main__", folder):
                    self.add_file(file)

    def _note_named(self, file: Path) -> None:
        if file.suffix not in (".py", ".sh", ".bash", ".zsh", ".yaml", ".yml", ".json", ".toml", ""):
            return
        if file.parent not in self._folders:
            self._folders.append(file.parent)
        if file.suffix == ".py":
            self.add_file(file)
            return
        self._seen.add(file)
        with contextlib.suppress(OSError, UnicodeError):
            if file.stat().st_size <= _MAX_BYTES:
                self._texts.append(file.read_text())

    def _read(self, file: Path, installed: bool) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            self.api_use.complete = False
            return
        for node in ast.walk(tree):
            match node:
                case ast.Import():
                    for alias in node.names:
                        self.add_module(alias.name)
                case ast.ImportFrom():
                    for alias in node.names:
                        self._import_from(node, alias.name, file, installed)
                case ast.Name():
                    self._note_name(node.id)
                case ast.Attribute():
                    owner = getattr(node.value, "id", "")
                    self._note_name(f"{owner}.{node.attr}")
                    self.api_use.has_loop |= node.attr in _LOOPS and owner not in _SETTINGS
                    self.api_use.has_loop |= node.attr == "protect" and owner != "job"  # rankguard, by any name
                case ast.Constant(value=str(text)) if not installed:
                    self.api_use.has_loop |= text in _LOOPS
                    self._texts.append(text)

    def _import_from(self, node: ast.ImportFrom, name: str, importer: Path, installed: bool) -> None:
        module = f"{node.module}.{name}" if node.module else name
        if not node.level:
            self.add_module(module)
            return
        files = list(_files_of(module, importer.joinpath(*[".."] * node.level).resolve()))
        for file in files:
            self.add_file(file, installed)
        if node.module and not files:  # compiled, perhaps
            self.api_use.complete = False

    def _note_name(self, name: str) -> None:
        if _LOADING_NAMES.fullmatch(name):
            self.api_use.complete = False


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """Those that importing it may run, compiled ones too. A last name of `*` stands for every module of its package."""
    for part in module.split("."):
        if part == "*":
            yield from folder.glob("*.py")
        files = (folder / f"{part}{ending}" for ending in ("/__init__.py", *all_suffixes()))
        yield from filter(os.path.isfile, files)
        folder /= part


def _install_folders(package: str) -> list[Path]:
    """The folders in which the launcher's interpreter finds it."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return [Path(place).parent for place in spec.submodule_search_locations or filter(None, [spec.origin])]
