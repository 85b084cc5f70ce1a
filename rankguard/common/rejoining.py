"""Prepares a process that replaces a rank of a running job. It runs the script's start alone, with no peers."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rankguard.common.redirection import Redirection

REJOINS_VARIABLE = "RANKGUARD_REJOINS"
_HOME = "torch.distributed.distributed_c10d"
_STAND_IN = "rankguard.worker.frameworks.torch.stand_in"

until_function = ExitStack()  # closed when the resilient function forms the real group


def prepare() -> None:
    """Makes init_process_group() form a stand-in. It imports no torch, which the script may yet configure."""
    if not os.environ.pop(REJOINS_VARIABLE, ""):
        return
    if _HOME in sys.modules:
        _redirect(sys.modules[_HOME])
    else:
        hook = _ImportHook()
        sys.meta_path.insert(0, hook)
        until_function.callback(sys.meta_path.remove, hook)


class _ImportHook:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _HOME else None
        if spec:
            spec.loader.exec_module = functools.partial(_load_and_redirect, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


def _load_and_redirect(load: Callable[[ModuleType], None], module: ModuleType) -> None:
    load(module)
    _redirect(module)


def _redirect(module: ModuleType) -> None:
    def form_stand_in(*args: object, **kwargs: object) -> None:
        importlib.import_module(_STAND_IN).init_process_group(*args, **kwargs)

    until_function.enter_context(Redirection(module.init_process_group, form_stand_in))
