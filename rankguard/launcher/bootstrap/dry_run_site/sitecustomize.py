"""Turns torch's process groups into fake ones, if and when this interpreter imports torch.distributed."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_HOME = "torch.distributed.distributed_c10d"
_REPLACED = ("init_process_group", "new_group", "broadcast_object_list")


class _ImportHook:
    """Acts as that module finishes loading, before others copy its names."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _HOME else None
        if spec:
            spec.loader.exec_module = functools.partial(_load_and_replace, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


def _load_and_replace(load: Callable[[ModuleType], None], module: ModuleType) -> None:
    load(module)
    for name in _REPLACED:
        setattr(module, name, _faked(getattr(module, name)))


def _faked(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def call(*args: object, **kwargs: object) -> object:
        fake = getattr(importlib.import_module("rankguard.worker.frameworks.torch.dry_run"), original.__name__)
        return fake(original, *args, **kwargs)

    return call


def _run_the_module_that_this_one_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if Path(entry) != Path(__file__).parent])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _ImportHook())
    _run_the_module_that_this_one_hides()
