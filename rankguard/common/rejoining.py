"""Prepares a process that replaces a rank of a running job. It runs the script's start alone, with no peers."""

import importlib
import os
from contextlib import ExitStack
from types import ModuleType

from rankguard.common.after_import import AfterImport
from rankguard.common.redirection import Redirection

REJOINS_VARIABLE = "RANKGUARD_REJOINS"
_HOME = "torch.distributed.distributed_c10d"
_STAND_IN = "rankguard.worker.frameworks.torch.stand_in"

until_function = ExitStack()  # closed when the resilient function forms the real group


def prepare() -> None:
    if os.environ.pop(REJOINS_VARIABLE, ""):
        answer_init_process_group()


def answer_init_process_group() -> None:
    """Makes it form a stand-in. This imports no torch, which the script may yet configure."""
    imports = AfterImport()
    until_function.callback(imports.cancel)
    imports.add(_HOME, _redirect)


def _redirect(module: ModuleType) -> None:
    def form_stand_in(*args: object, **kwargs: object) -> None:
        importlib.import_module(_STAND_IN).init_process_group(*args, **kwargs)

    until_function.enter_context(Redirection(module.init_process_group, form_stand_in))
