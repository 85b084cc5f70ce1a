"""A look at the user's script, and the modules beside it, before any worker runs it.

It foresees whether a forked worker can serve. What it misses, `bootstrap/fork_check.py` sees in the worker.
"""

import ast
import contextlib
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from rankguard.errors import UsageError
from rankguard.launcher.bootstrap.fork_check import READ_ON_LOAD
from rankguard.launcher.bootstrap.libraries import ANY_VARIABLE
from rankguard.launcher.config.options import ScriptScan, UserTask
from rankguard.launcher.config.task.library_imports import LibraryImports

_COMPILER_SETTING = re.compile(rb"TORCH_?(DYNAMO|INDUCTOR|COMPILE)_|TRITON_|AOT_?INDUCTOR_")
_IMPORTS_BY_NAME = re.compile(rb"torch|jax|import_module|__import__|runpy")
_JAX_LIBRARIES = ("jax", "optax", "flax")  # none of them reads a rank's variables when it is imported


def scan_task(task: UserTask, variables_set: Collection[str], preloaded: list[str]) -> ScriptScan:
    """Raises UsageError if the script cannot be read, and SyntaxError if it cannot be compiled."""
    if not task.python_arguments:
        return ScriptScan()
    scan, packages = _scan(task, variables_set, ("torch",), preloaded)
    if packages.union(preloaded).isdisjoint(_JAX_LIBRARIES):
        return scan
    frameworks = tuple(name for name in ("torch", *_JAX_LIBRARIES) if name in packages or name == "jax")
    return _scan(task, variables_set, frameworks, preloaded)[0]


def _scan(
    task: UserTask, variables_set: Collection[str], frameworks: tuple[str, ...], preloaded: list[str]
) -> tuple[ScriptScan, set[str]]:
    """Also returns the packages that are imported anywhere."""
    is_module = task.python_arguments[0] == "-m"
    folder = Path.cwd() if is_module else Path(task.name).resolve().parent
    scanner = _Scanner(folder, variables_set, {*frameworks, *(name.partition(".")[0] for name in preloaded)})
    scanner.scan.frameworks = frameworks
    if is_module:
        files = list(scanner.files_of(f"{task.name}.__main__"))
        if not files:
            return ScriptScan(), set()
    else:
        files = [Path(task.name)]
    trees = [scanner.parse(file) for file in files]
    with contextlib.suppress(RecursionError):  # the worker's own check still holds
        for tree, file in zip(trees, files, strict=True):
            scanner.walk_module(tree, file)
        scanner.note_unreached_changes()
        if "torch" in frameworks:
            scanner.scan.libraries = tuple(scanner.libraries.in_order())
            scanner.scan.later_libraries = scanner.libraries.at_any_time()
    nodes = list(ast.walk(trees[-1]))
    names = {getattr(node, key, None) for node in nodes for key in ("attr", "name", "module")}
    scanner.scan.protects_trainer = scanner.entries == {"protect"}
    names_an_entry = "rankguard" in names and not names.isdisjoint(("resilient", "protect"))
    scanner.scan.names_the_api = (
        names_an_entry
        or scanner.scan.protects_trainer
        or any(
            f"{module}.".startswith("rankguard.trainer.")
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for module in _imported(node)
        )
    )
    return scanner.scan, scanner.packages


class _Scanner:
    """Follows statements in the order that they run."""

    def __init__(self, folder: Path, variables_set: Collection[str], preloaded: set[str]) -> None:
        self.scan = ScriptScan(needs_framework=False)
        self.packages: set[str] = set()
        self.entries: set[str] = set()  # the ways into the API that are named
        self.libraries = LibraryImports()
        self._changes: list[ast.AST] = []  # all that were read, whether or not they are reached
        self._reached: set[ast.AST] = set()
        self._folder = folder
        self._variables_set = variables_set
        self._preloaded = preloaded
        self._awaited = set(preloaded)
        self._libraries_loaded = False
        self._seen: set[Path] = set()
        self._functions: dict[str, tuple[ast.FunctionDef, Path]] = {}

    def files_of(self, module: str, folder: Path | None = None) -> Iterator[Path]:
        """The files of the user's own that importing it runs."""
        folder = folder or self._folder
        for part in module.split("."):
            folder /= part
            yield from (file for file in (folder / "__init__.py", Path(f"{folder}.py")) if file.is_file())

    def parse(self, file: Path) -> ast.Module:
        self._seen.add(file)
        try:
            source = file.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read the script {file}: {error.strerror}") from None
        if b"\0" in source:
            raise UsageError(f"{file} is not a Python script: it holds null bytes")
        self.scan.tunes_compiler |= bool(_COMPILER_SETTING.search(source))
        self.scan.needs_framework |= bool(_IMPORTS_BY_NAME.search(source))
        with warnings.catch_warnings(action="ignore"):  # the workers will show them
            compile(source, file, "exec", dont_inherit=True)
            return ast.parse(source, file)

    def walk_module(self, tree: ast.Module, file: Path, certain: bool = True) -> None:
        self._changes += filter(_environment_change, ast.walk(tree))
        for statement in tree.body:
            self._walk(statement, file, certain)
        for node in ast.walk(tree):  # whatever no call was seen to reach
            self.entries.update(_entries_in(node))
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.scan.needs_framework |= any(map(self._is_library, _imported(node)))
                self.packages.update(module.partition(".")[0] for module in _imported(node))

    def note_unreached_changes(self) -> None:
        for node in self._changes:
            if node not in self._reached and (change := _environment_change(node)):
                self.libraries.note_change(change[0], None)

    def _walk(self, node: ast.AST, file: Path, certain: bool) -> None:
        """`certain` says that the node runs exactly here, whatever the rank and the arguments."""
        if isinstance(node, ast.FunctionDef):
            self._functions[node.name] = node, file
            return
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, file, certain)
        elif change := _environment_change(node):
            if node not in self._reached:
                self._note_change(*change, certain, f"{file.name}:{getattr(node, 'lineno', 0)}")
            self._reached.update([node, *getattr(node, "targets", ())])  # an assignment's target is the same change
        elif isinstance(node, ast.Attribute):
            self.libraries.note_attribute(getattr(node.value, "id", ""), node.attr)
        elif isinstance(node, ast.Call):
            if "seed" in _last_name(node.func):
                self.libraries.note_seeding()
            if called := self._functions.pop(_last_name(node.func), None):
                for statement in called[0].body:
                    self._walk(statement, called[1], False)
        for child in ast.iter_child_nodes(node):
            self._walk(child, file, certain and isinstance(node, ast.Expr))

    def _import(self, node: ast.Import | ast.ImportFrom, importer: Path, certain: bool) -> None:
        level = getattr(node, "level", 0)
        for alias, module in zip(node.names, _imported(node), strict=True):
            package = module.partition(".")[0]
            files = list(self.files_of(module, importer.joinpath(*[".."] * level).resolve() if level else None))
            if files and not level and package in sys.stdlib_module_names:
                self.scan.why_not_forked = f"{files[0].name} hides a module of the standard library"
            for file in files:
                if package not in self._preloaded and file not in self._seen:
                    with contextlib.suppress(SyntaxError, UsageError):  # the import may be meant to fail
                        self.walk_module(self.parse(file), file, certain)
            if not level:
                self._libraries_loaded |= package in self._preloaded or (
                    self._is_library(module) and package != "rankguard"
                )
                self._awaited.discard(package)
            if not (level or files):
                self._note_library(node, alias, certain)

    def _note_library(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, certain: bool) -> None:
        if isinstance(node, ast.ImportFrom):
            self.libraries.note_import(f"{node.module}:{alias.name}", certain)
            return
        self.libraries.note_import(alias.name, certain)
        bound = alias.name if alias.asname else alias.name.partition(".")[0]
        self.libraries.note_alias(alias.asname or bound, bound)

    def _is_library(self, module: str) -> bool:
        return module.partition(".")[0] not in sys.stdlib_module_names and not any(self.files_of(module))

    def _note_change(self, name: str, value: str | None, keeps_old: bool, certain: bool, place: str) -> None:
        presets = self.scan.presets
        if keeps_old and (name in self._variables_set or name in presets):
            return
        if self._awaited and certain and value is not None and not self._libraries_loaded:
            presets[name] = value
            return
        is_sure = certain and not (keeps_old and name in self.libraries.at_any_time().unknown_variables)
        self.libraries.note_change(name, value if is_sure else None)
        if self._awaited and (name == ANY_VARIABLE or READ_ON_LOAD.match(name)):
            self.scan.why_not_forked = f"{place} sets {name} before importing {min(self._awaited)}"


def _imported(node: ast.Import | ast.ImportFrom) -> list[str]:
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
    return [prefix + alias.name for alias in node.names]


def _entries_in(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Attribute(attr="resilient") | ast.alias(name="resilient"):
            yield "resilient"
        case ast.Attribute(value=ast.Name(id="rankguard"), attr="protect" | "run_trainer"):
            yield "protect"
        case ast.ImportFrom(module="rankguard") if {"protect", "run_trainer"} & {alias.name for alias in node.names}:
            yield "protect"


def _environment_change(node: ast.AST) -> tuple[str, str | None, bool] | None:
    """The variable, its value if that is written out, and whether an existing value stays."""
    match node:
        case ast.Assign(targets=[ast.Subscript(value=owner, slice=key)], value=value) if _last_name(owner) == "environ":
            if name := _literal(key):
                return name, _literal(value), False
            return ANY_VARIABLE, None, False
        case ast.Subscript(value=owner, slice=key, ctx=ast.Store() | ast.Del()) if _last_name(owner) == "environ":
            return _literal(key) or ANY_VARIABLE, None, False
        case ast.Call(func=ast.Attribute(value=owner, attr=method), args=arguments) if _last_name(owner) == "environ":
            name = _literal(arguments[0]) if arguments else None
            value_text = _literal(arguments[1]) if len(arguments) > 1 else None
            if method == "setdefault" and name:
                return name, value_text, True
            if method in ("setdefault", "update", "pop", "clear"):
                return name or ANY_VARIABLE, None, False
        case ast.Call(func=function, args=arguments) if _last_name(function) in ("putenv", "unsetenv"):
            return next(map(_literal, arguments), None) or ANY_VARIABLE, None, False
        case ast.Call(func=function) if _last_name(function) == "load_dotenv":
            return ANY_VARIABLE, None, False
    return None


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _literal(node: ast.AST) -> str | None:
    text = node.value if isinstance(node, ast.Constant) else None
    return text if isinstance(text, str) and text.isprintable() else None
