"""`rankguard.run_trainer`, and the one protected training that a process has.

If the launcher has seen `rankguard.protect()` in the script, the job's group is formed at the script's own call of
init_process_group(). So the collectives and groups that come before the training are part of the recorded set-up.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from rankguard.common import rejoining
from rankguard.errors import UsageError
from rankguard.proto import worker_context
from rankguard.worker.attempt import Attempt
from rankguard.worker.decorator import run_unsupervised
from rankguard.worker.frameworks.loading import load_framework
from rankguard.worker.loops.stages import StageRunner
from rankguard.worker.monitor.supervised import SupervisedMonitor
from rankguard.worker.recovery_loop import claim_process
from rankguard.worker.trainers.loop import TrainerLoop
from rankguard.worker.trainers.recovery import TrainerRecovery, call_trainer

R = TypeVar("R")

_NO_LIMIT_SECONDS = 1e8


class _Process:
    def __init__(self) -> None:
        self.recovery: TrainerRecovery | None = None
        self.has_trained = False
        self.before_training = contextlib.ExitStack()


_process = _Process()


def is_supervised() -> bool:
    """Whether this process is a worker of `rankguard run`."""
    return worker_context.claim() is not None


def has_trained() -> bool:
    return _process.has_trained


def run_trainer(function: Callable[[TrainerLoop], R], backend: str | None = None) -> R:
    """Calls `function`, which sets a trainer up and runs its stages. `backend` is as for `rankguard.resilient`."""

    def with_loop(attempt: Attempt) -> R:
        from rankguard.worker.frameworks.torch.private import skipping_first_broadcast

        loop = TrainerLoop(attempt)
        with skipping_first_broadcast() if loop.resumes else contextlib.nullcontext():  # the weights are restored
            return function(loop)

    if not is_supervised():
        alone = partial(call_trainer, function=with_loop)
        return run_unsupervised(load_framework("torch", backend), alone, StageRunner)  # type: ignore[no-any-return]
    if _process.has_trained:
        raise UsageError("a script may run one protected training, once")
    _process.has_trained = True
    _process.before_training.close()
    recovery = _process.recovery or _start(backend)
    return recovery.finish(with_loop)  # type: ignore[no-any-return]


def start_early(backend: str | None) -> None:
    """For init_process_group(). The script may yet train with no protection, or end without training."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    recovery = _start(backend)
    hook = register_optimizer_step_post_hook(lambda *_: recovery.stop_recording())
    _process.before_training.callback(hook.remove)
    _process.before_training.enter_context(recovery.limit("the script before its training", _NO_LIMIT_SECONDS))
    rejoining.until_script_ends.enter_context(_ending_with_script(recovery))


def _start(backend: str | None) -> TrainerRecovery:
    context = worker_context.claim()
    assert context
    monitor = SupervisedMonitor(context.assignment.schedule)
    try:
        claim_process()
        recovery = TrainerRecovery(monitor, load_framework("torch", backend))
    except Exception as error:
        monitor.attach(context)
        monitor.fail(error)
    _process.recovery = recovery
    recovery.start()
    return recovery


@contextlib.contextmanager
def _ending_with_script(recovery: TrainerRecovery) -> Iterator[None]:
    pid = os.getpid()
    try:
        yield
    finally:
        error = sys.exception()
        if not _process.has_trained and os.getpid() == pid:
            _process.before_training.close()
            if error and not (isinstance(error, SystemExit) and not error.code):
                recovery.fail(error)
            recovery.finish(lambda attempt: None)
