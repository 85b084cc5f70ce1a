"""Answers the script's init_process_group() where torch's own would not do.

A process that replaces a rank runs the script's start alone, with no peers. A script with a protected trainer gets
the job's group at once.
"""

import importlib
import os
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from rankguard.common.after_import import AfterImport
from rankguard.common.redirection import Redirection

REJOINS_VARIABLE = "RANKGUARD_REJOINS"
TRAINER_VARIABLE = "RANKGUARD_PROTECTS_TRAINER"
_HOME = "torch.distributed.distributed_c10d"
_STAND_IN = "rankguard.worker.frameworks.torch.stand_in"
_TRAINERS = "rankguard.worker.trainers.process"

until_function = ExitStack()  # closed when the resilient function forms the real group
until_script_ends = ExitStack()


def prepare() -> None:
    if os.environ.pop(REJOINS_VARIABLE, "") or os.environ.get(TRAINER_VARIABLE):
        answer_init_process_group()


def answer_init_process_group() -> None:
    """This imports no torch, which the script may yet configure."""
    imports = AfterImport()
    until_function.callback(imports.cancel)
    imports.add(_HOME, _redirect)


def _redirect(module: ModuleType) -> None:
    until_function.enter_context(Redirection(module.init_process_group, _answer))


def _answer(original: Callable[..., None], backend: str | None = None, *args: object, **kwargs: object) -> None:
    if not os.environ.get(TRAINER_VARIABLE):
        importlib.import_module(_STAND_IN).init_process_group(original, backend, *args, **kwargs)
    elif importlib.import_module(_TRAINERS).is_supervised():
        importlib.import_module(_TRAINERS).start_early(backend)
    else:  # a process that the script has started
        original(backend, *args, **kwargs)
