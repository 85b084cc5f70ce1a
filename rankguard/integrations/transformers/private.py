"""All use of the private API of transformers' `Trainer`."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import transformers

from rankguard.integrations.hooking import wrapping

TESTED_VERSION = "5.27"

_LOOP_METHODS = ("_inner_training_loop", "_run_epoch")
# Handles, the methods that are wrapped, and what each evaluation makes anew.
NO_STATE = (
    *("callback_handler", "_memory_tracker", "gather_function", "push_in_progress"),
    *("train", "training_step", "get_batch_samples", "get_resumed_dataloader", "_run_epoch", "_load_rng_state"),
    *("_get_grad_norm", "_evaluate", "_save_checkpoint", "_init_training_state"),
)
# A model sets these whenever checkpointing is turned on, as TRL does in each step, or when it first needs its hooks.
NO_STATE_OF_MODULES = (
    *("_require_grads_hook", "_require_grads_hooks", "_gradient_checkpointing_func"),
    "_output_capturing_hooks_installed",
)

Wrapper = Callable[..., Any]


@dataclass(frozen=True)
class Epochs:
    """What the trainer passes to the first of its epochs."""

    model: Any
    epoch: int
    train_dataloader: Any
    steps_in_epoch: int
    num_update_steps_per_epoch: int
    trial: Any
    ignore_keys_for_eval: list[str] | None
    start_time: float
    resume_from_checkpoint: str | None
    epochs_trained: int
    steps_trained_in_current_epoch: int


def fsdp_version(trainer: Any) -> int:
    """0 without FSDP. On CPUs Accelerate drops the plugin, so the arguments count too."""
    if plugin := getattr(trainer.accelerator.state, "fsdp_plugin", None):
        return int(plugin.fsdp_version)
    return int((trainer.args.fsdp_plugin_args or {}).get("fsdp_version", 0))


def replaced_loop(trainer: object) -> str:
    """The name of a method of the training loop that a subclass has replaced, if there is one."""
    replaced = (name for name in _LOOP_METHODS if _is_overridden(trainer, name))
    return next(replaced, "")


def has_own_reporting(trainer: object) -> bool:
    return _is_overridden(trainer, "_maybe_log_save_evaluate")


def _is_overridden(trainer: object, name: str) -> bool:
    return getattr(type(trainer), name) is not getattr(transformers.Trainer, name)


def wrapping_epochs(trainer: object, wrapper: Callable[[Epochs], None]) -> AbstractContextManager[None]:
    return wrapping(trainer, "_run_epoch", lambda original, **arguments: wrapper(Epochs(**arguments)))


def wrapping_gradient_norm(trainer: object, wrapper: Wrapper) -> AbstractContextManager[None]:
    return wrapping(trainer, "_get_grad_norm", wrapper)


def wrapping_evaluation(trainer: object, wrapper: Wrapper) -> AbstractContextManager[None]:
    return wrapping(trainer, "_evaluate", wrapper)


def wrapping_save(trainer: object, wrapper: Wrapper) -> AbstractContextManager[None]:
    return wrapping(trainer, "_save_checkpoint", wrapper)


def taking_state_from(trainer: object, folder: str) -> AbstractContextManager[None]:
    """The trainer reads its TrainerState from this folder, and loads no weights."""

    def read_state(original: Wrapper, max_steps: int, per_epoch: int, epochs: int, _: object, trial: object) -> Any:
        return original(max_steps, per_epoch, epochs, folder, trial)

    return wrapping(trainer, "_init_training_state", read_state)


def run_from_step(trainer: Any, epochs: Epochs, epoch: int, step: int) -> None:
    """The trainer's own code for an epoch, from this step of it on. It has no loader, so wrap get_batch_samples()."""
    arguments = vars(epochs) | {
        "epoch": epoch,
        "epochs_trained": epoch,
        "train_dataloader": (),
        "resume_from_checkpoint": "",
        "steps_trained_in_current_epoch": step * trainer.args.gradient_accumulation_steps,
    }
    with contextlib.ExitStack() as changes:
        changes.enter_context(wrapping(trainer, "get_resumed_dataloader", lambda *_: ()))
        changes.enter_context(wrapping(trainer, "_load_rng_state", lambda *_: None))
        changes.callback(setattr, trainer.args, "ignore_data_skip", trainer.args.ignore_data_skip)
        trainer.args.ignore_data_skip = False
        transformers.Trainer._run_epoch(trainer, **arguments)


def add_checkpointing_functions(trainer: Any) -> None:
    """A restore has the flags of checkpointing that a callback has turned on, and a replacement lacks its function."""
    flags = [(module, vars(module).get("gradient_checkpointing")) for module in trainer.model.modules()]
    if any(is_on and not hasattr(module, "_gradient_checkpointing_func") for module, is_on in flags):
        trainer.model.activation_checkpointing_enable()
        for module, is_on in flags:
            if "gradient_checkpointing" in vars(module):
                module.gradient_checkpointing = bool(is_on)


def set_epoch(loader: Any, epoch: int) -> None:
    """As the trainer does before each epoch. It leaves a plain DataLoader's sampler alone."""
    for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def load_generators(trainer: Any, checkpoint: str) -> None:
    type(trainer)._load_rng_state(trainer, checkpoint)


def learning_rate(trainer: Any) -> float:
    return trainer._get_learning_rate()  # type: ignore[no-any-return]


def report(trainer: Any, epochs: Epochs, epoch: int, gradient_norm: float | None, rate: float | None) -> None:
    """Logs, evaluates and saves, as far as `trainer.control` asks for each."""
    trainer._maybe_log_save_evaluate(
        trainer._tr_loss,
        gradient_norm,
        epochs.model,
        epochs.trial,
        epoch,
        epochs.ignore_keys_for_eval,
        epochs.start_time,
        learning_rate=rate,
    )


def evaluate_on_start(trainer: Any, epochs: Epochs) -> None:
    trainer._evaluate(epochs.trial, epochs.ignore_keys_for_eval, skip_scheduler=True)


def save(trainer: Any, epochs: Epochs) -> None:
    trainer._save_checkpoint(epochs.model, epochs.trial)
