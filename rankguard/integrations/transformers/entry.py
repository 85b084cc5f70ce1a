"""Refuses what is not supported under transformers' `Trainer`, and takes over its `train()`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers

from rankguard.integrations.hooking import take_over
from rankguard.integrations.refusals import check_ranks, check_version, refuse
from rankguard.integrations.transformers import private
from rankguard.integrations.transformers.resumption import Resumption
from rankguard.integrations.transformers.stages import Stages
from rankguard.integrations.transformers.trackers import keeping_runs
from rankguard.worker import TrainerLoop

_UPDATE_IN_BACKWARD_PASS = ("layerwise", "lomo")


def protect(trainer: Any, ignored: list[str]) -> None:
    check_version("transformers", transformers.__version__, private.TESTED_VERSION)
    _check_options(trainer)
    take_over(trainer, "train", lambda: None, partial(_train, trainer, ignored))


def _check_options(trainer: Any) -> None:
    args = trainer.args
    if trainer.is_deepspeed_enabled or args.deepspeed:
        raise refuse("DeepSpeed", "Use DDP or FSDP2")
    if trainer.is_fsdp_xla_enabled:
        raise refuse("XLA's FSDP", "Use DDP or FSDP2")
    if private.fsdp_version(trainer) == 1:
        raise refuse("FSDP1", "Use FSDP2, with fsdp_config={'version': 2}")
    if args.auto_find_batch_size:
        raise refuse("auto_find_batch_size", "It restarts one rank's training alone, so give a batch size that fits")
    if args.enable_jit_checkpoint:
        raise refuse("enable_jit_checkpoint", "Give rankguard a --checkpoint_dir, and it saves at SIGTERM itself")
    optimizer = str(getattr(args.optim, "value", args.optim))
    if optimizer.endswith(_UPDATE_IN_BACKWARD_PASS):
        raise refuse(f"the optimizer {optimizer}", "It changes the weights in the backward pass")
    if method := private.replaced_loop(trainer):
        raise refuse(f"{type(trainer).__name__}, which has its own {method}()", "Override training_step() instead")


def _train(
    trainer: Any, ignored: list[str], loop: TrainerLoop, train: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    check_ranks(trainer.args.world_size, "On CPUs, give TrainingArguments use_cpu=True and ddp_backend='gloo'")
    if kwargs.get("trial") is not None:
        raise refuse("hyperparameter_search()", "Start a job for each trial")
    loop.ignore(*ignored)
    resumption = Resumption(loop, trainer, args[0] if args else kwargs.get("resume_from_checkpoint"))
    if args:
        args = (resumption.to_load, *args[1:])
    elif "resume_from_checkpoint" in kwargs:
        kwargs["resume_from_checkpoint"] = resumption.to_load
    with resumption.applied(), keeping_runs(loop, trainer), Stages(loop, trainer, resumption).applied():
        return train(*args, **kwargs)
