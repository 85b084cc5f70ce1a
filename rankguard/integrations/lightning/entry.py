"""Refuses what is not supported under Lightning's `Trainer`, and takes over its `fit()`."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard.integrations.hooking import take_over
from rankguard.integrations.lightning import checkpoints, loggers
from rankguard.integrations.lightning.private import FIT_METHOD, TESTED_VERSION, Internals
from rankguard.integrations.lightning.stages import Stages
from rankguard.integrations.refusals import check_ranks, check_version, refuse
from rankguard.worker import TrainerLoop

_SUPPORTED = "Use strategy='ddp' or ModelParallelStrategy"


def protect(trainer: Any, package: str, ignored: list[str]) -> None:
    internals = Internals(trainer, package)
    check_version(package, internals.pl.__version__, TESTED_VERSION)
    _check_options(internals)
    take_over(trainer, FIT_METHOD, internals.backend, partial(_fit, internals, ignored))


def _check_options(internals: Internals) -> None:
    strategies = internals.pl.strategies
    strategy = internals.trainer.strategy
    if isinstance(strategy, strategies.DeepSpeedStrategy):
        raise refuse("DeepSpeed", _SUPPORTED)
    if isinstance(strategy, strategies.FSDPStrategy):
        raise refuse("FSDP1, which FSDPStrategy uses", "Use ModelParallelStrategy, with fully_shard()")
    supported = (strategies.DDPStrategy, strategies.ModelParallelStrategy, strategies.SingleDeviceStrategy)
    if not isinstance(strategy, supported) or isinstance(strategy, strategies.SingleDeviceXLAStrategy):
        raise refuse(type(strategy).__name__, _SUPPORTED)
    if (method := internals.start_method) != "popen":
        raise refuse(f"a strategy that starts its processes with {method}", _SUPPORTED)
    if internals.trainer.reload_dataloaders_every_n_epochs:
        raise refuse("reload_dataloaders_every_n_epochs", "Change the dataset or its sampler in on_train_epoch_start()")
    _check_callbacks(internals)


def _check_callbacks(internals: Internals) -> None:
    """These train on trial inside fit(), and go back to a file that is gone when a replacement needs it."""
    finders = (internals.pl.callbacks.LearningRateFinder, internals.pl.callbacks.BatchSizeFinder)
    for callback in internals.trainer.callbacks:
        if isinstance(callback, finders):
            advice = "Run the search in a script of its own, and give this one the value that it finds"
            raise refuse(f"{type(callback).__name__} or the Tuner", advice)


def _fit(internals: Internals, ignored: list[str], loop: TrainerLoop, fit: Callable[..., Any], *args: object) -> Any:
    trainer = internals.trainer
    check_ranks(trainer.world_size, "Make devices times num_nodes equal to the job's ranks")
    _check_callbacks(internals)  # the Tuner adds its own later
    loop.ignore(*ignored)
    call = inspect.signature(fit).bind(*args)
    if call.arguments.get("ckpt_path") and loop.resumes:
        call.arguments["ckpt_path"] = None
        loop.inform("the job goes on from rankguard's state, so ckpt_path is not loaded")
    with contextlib.ExitStack() as changes:
        changes.enter_context(internals.leaving_signals_alone())
        changes.enter_context(checkpoints.repeating_first_load(loop, internals))
        changes.enter_context(loggers.keeping_runs(loop, internals))
        changes.enter_context(Stages(loop, internals).applied())
        return fit(*call.args)
