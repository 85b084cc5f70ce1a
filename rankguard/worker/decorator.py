"""`@rankguard.resilient`, which runs a function under the recovery loop, or alone if there is no launcher."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar, overload

from rankguard.errors import UsageError
from rankguard.proto import standby, worker_context
from rankguard.proto.status_page import StatusPage
from rankguard.worker.attempt import Attempt, WorkerRuntime
from rankguard.worker.callbacks import Callback
from rankguard.worker.comm.exchange import share_over
from rankguard.worker.frameworks.interface import FRAMEWORKS, Framework
from rankguard.worker.frameworks.loading import load_framework
from rankguard.worker.function_call import call_function, release_groups
from rankguard.worker.job import Job
from rankguard.worker.loops.runner import LoopRunner
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.phases import Trigger
from rankguard.worker.recovery_loop import run_supervised

P = ParamSpec("P")
R = TypeVar("R")


@overload
def resilient(function: Callable[Concatenate[Job, P], R], /) -> Callable[P, R]: ...
@overload
def resilient(
    *, framework: str = ..., backend: str | None = ..., callbacks: Sequence[Callback] = ...
) -> Callable[[Callable[Concatenate[Job, P], R]], Callable[P, R]]: ...
def resilient(
    function: Callable[Concatenate[Job, P], R] | None = None,
    /,
    *,
    framework: str = "torch",
    backend: str | None = None,
    callbacks: Sequence[Callback] = (),
) -> Callable[P, R] | Callable[[Callable[Concatenate[Job, P], R]], Callable[P, R]]:
    """Gives a function a `Job` and a world group, and enters it again after each recovery.

    `backend` is torch's process group's; by default NCCL where there is a CUDA device, else gloo.
    """

    def decorate(function: Callable[Concatenate[Job, P], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            def load() -> Framework:
                _check_options(framework, callbacks)
                return load_framework(framework, backend)

            call = functools.partial(function, *args, **kwargs)  # type: ignore[arg-type]
            if standby.current() or worker_context.claim():
                return run_supervised(load, callbacks, call)
            return run_unsupervised(load(), call)

        return run

    return decorate if function is None else decorate(function)


def _check_options(framework: str, callbacks: Sequence[Callback]) -> None:
    if framework not in FRAMEWORKS:
        raise UsageError(f"framework={framework!r} is not supported; only 'torch', 'jax' and 'numpy' are")
    if not (isinstance(callbacks, Sequence) and all(isinstance(callback, Callback) for callback in callbacks)):
        raise UsageError("callbacks= takes a list of instances of rankguard.Callback")


def run_unsupervised(framework: Framework, call: functools.partial[R], runner: type[LoopRunner] = LoopRunner) -> R:
    """Under plain python or torchrun: the same steps and commit votes, with no recovery and no callbacks."""
    monitor = Monitor(int(os.environ.get("RANK", "0")), StatusPage())
    runtime = WorkerRuntime(framework, monitor, callbacks=(), local_buffers=None, function=call, recovery=None)
    monitor.phases.fire(Trigger.FORM_GROUP)
    framework.group.join(None)
    monitor.phases.fire(Trigger.DONE)
    attempt = Attempt(runtime, framework.group.exchange, share_over(framework.group.exchange), runner)
    monitor.phases.fire(Trigger.DONE)
    try:
        result = call_function(call, Job(attempt), framework.group)
        attempt.loops.function_returned()
    finally:
        attempt.unhook()
    release_groups(framework.group)
    return result
