"""Tells the script's own code from that of the standard library, of rankguard and of installed packages."""

import csv
import functools
import inspect
import linecache
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

_RANKGUARD = Path(__file__).resolve().parents[2]
_STANDARD_LIBRARY = Path(inspect.__file__).resolve().parent
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


class ScriptCode:
    """The script is all code that is not installed, the main module, and the package of the resilient function."""

    def __init__(self, function: Callable[..., object]) -> None:
        function = inspect.unwrap(function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        self._module_name = getattr(function, "__module__", None) or "__main__"
        self._roots = _locations(_namespace("__main__")) + _locations(_namespace(_package_of(self._module_name)))
        self._files: dict[str, bool] = {}
        # Weak, since a class that the function defines may hold its model in a closure.
        self._classes: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()

    def owns_code(self, code: CodeType) -> bool:
        return self.owns_file(code.co_filename)

    def owns_class(self, cls: type) -> bool:
        if cls not in self._classes:
            self._classes[cls] = self._judge_class(cls)
        return self._classes[cls]

    def owns_module(self, module: ModuleType) -> bool:
        namespace = _attributes(module)
        files = _files(namespace)
        if files:
            return any(map(self.owns_file, files))
        return namespace.get("__name__") in ("__main__", self._module_name)

    def owns_file(self, file: str) -> bool:
        if file not in self._files:
            self._files[file] = self._judge_file(file)
        return self._files[file]

    def has_text(self, text: str) -> bool:
        """Whether the source of a loaded module of the script, or of the resilient function's package, has it."""
        package = _package_of(self._module_name)
        for name, module in list(sys.modules.items()):
            file = _attributes(module).get("__file__")
            if not (isinstance(file, str) and (file.endswith(".py") or name == "__main__")):
                continue
            # Thousands are loaded, and most are ruled out with no look at the disk.
            may_be_own = not (file.startswith(str(_STANDARD_LIBRARY)) or "-packages/" in file)
            is_own = name.partition(".")[0] in ("__main__", package) or (may_be_own and self.owns_file(file))
            if is_own and any(text in line for line in linecache.getlines(file)):
                return True
        return False

    def _judge_file(self, file: str) -> bool:
        if file.startswith("<"):
            return not file.startswith("<frozen ")
        path = Path(file).resolve()
        if path.is_relative_to(_RANKGUARD):
            return False
        # An installed file may be a link into a cache, so the path as it was given counts too.
        if _INSTALL_FOLDERS.intersection(path.parts + Path(file).parts) or _is_recorded(path):
            return any(map(path.is_relative_to, self._roots))
        return not path.is_relative_to(_STANDARD_LIBRARY)

    def _judge_class(self, cls: type) -> bool:
        name = str(getattr(cls, "__module__", ""))
        module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
        if module is not None:
            return self.owns_module(module)
        # A module that was loaded from its path need not be in sys.modules.
        methods = [value for value in vars(cls).values() if type(value) is FunctionType]
        return name == self._module_name or any(self.owns_code(method.__code__) for method in methods)


def _is_recorded(path: Path) -> bool:
    """Whether an installer has put it in a folder of any name, as `pip install --target` does."""
    folders = {Path(entry).resolve() for entry in sys.path}.intersection(path.parents)
    return any(path.relative_to(folder).as_posix() in _recorded_files(folder) for folder in folders)


@functools.cache
def _recorded_files(folder: Path) -> frozenset[str]:
    """Not from importlib.metadata, which also lists the sources in a project's own egg-info."""
    records = (record.read_text("utf-8").splitlines() for record in folder.glob("*.dist-info/RECORD"))
    files = {row[0] for lines in records for row in csv.reader(lines) if row}
    return frozenset(files | {file.removesuffix("/__init__.py") for file in files})  # a package goes by its folder


def _package_of(module_name: str) -> str:
    """The top-level package, also of a module that `python -m` has renamed to __main__."""
    spec = _namespace(module_name).get("__spec__")
    return str(getattr(spec, "name", module_name)).partition(".")[0]


def _namespace(module_name: str) -> Mapping[str, object]:
    return _attributes(sys.modules.get(module_name))


def _attributes(module: object) -> Mapping[str, object]:
    # A lazy module imports something when it is asked for any attribute in the ordinary way.
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _files(namespace: Mapping[str, object]) -> list[str]:
    """A package's folders, or a module's file."""
    folders = getattr(namespace.get("__spec__"), "submodule_search_locations", None)
    return [file for file in folders or [namespace.get("__file__")] if isinstance(file, str)]


def _locations(namespace: Mapping[str, object]) -> list[Path]:
    return [Path(file).resolve() for file in _files(namespace)]
