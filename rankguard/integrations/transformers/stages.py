"""The epochs of transformers' `Trainer` as stages. Each calls the trainer's own code, and leaves it at its end."""

import contextlib
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.trainer_callback import PrinterCallback, ProgressCallback

from rankguard.errors import UsageError
from rankguard.integrations.hooking import EndOfStage, by_class_name, wrapping
from rankguard.integrations.transformers import private, reference_model
from rankguard.integrations.transformers.resumption import Resumption
from rankguard.worker import TrainerLoop

_TRACKERS = "transformers.integrations."


class Stages:
    _epochs: private.Epochs
    _loaders: list[Any]

    def __init__(self, loop: TrainerLoop, trainer: Any, resumption: Resumption) -> None:
        self._loop = loop
        self._trainer = trainer
        self._resumption = resumption
        self._position = SimpleNamespace()  # found state; a step sets it before its vote
        self._running = ""  # the stage; empty before and after the loop
        self._has_begun = False
        self._losses: list[Any] = []
        self._has_taken = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            private.wrapping_epochs(trainer, self._run),
            private.wrapping_gradient_norm(trainer, self._note_gradient_norm),
            private.wrapping_evaluation(trainer, self._evaluate_in_own_stage),
            private.wrapping_save(trainer, self._save_in_own_stage),
            wrapping(trainer, "training_step", self._note_loss),
            wrapping(trainer, "get_batch_samples", self._take_batches),
            wrapping(trainer.callback_handler, "call_event", self._call_event),
        ):
            yield

    def _run(self, epochs: private.Epochs) -> None:
        """The trainer calls this for its first epoch, and it runs them all."""
        trainer = self._trainer
        self._has_begun = True
        self._epochs = epochs
        self._loaders = [epochs.train_dataloader]
        if skipped := epochs.steps_trained_in_current_epoch:
            self._loaders.insert(0, trainer.get_resumed_dataloader(epochs.train_dataloader, skipped))
        vars(self._position).update(
            epoch=epochs.epoch,
            step=skipped // trainer.args.gradient_accumulation_steps,  # in the epoch
            is_epoch_over=False,
            lacks_generators=bool(self._resumption.checkpoint),
            gradient_norm=None,
            learning_rate=None,
            stopped_at_limit=False,
        )
        self._protect()
        stages = {
            "first evaluation": self._evaluate_on_start,
            "epoch start": self._start_epoch,
            "step": self._step,
            "step end": self._end_step,
            "epoch end": self._end_epoch,
            "evaluation": self._log_evaluate_and_save,
            "save": self._save,
            "more steps": self._go_on_if_limit_rose,
            "step end with sync": self._end_step_with_sync,
        }
        self._loop.run(
            {name: self._as_stage(name, stage) for name, stage in stages.items()},
            first="first evaluation" if trainer.args.eval_on_start else "epoch start",
            after_end="more steps",
            loaders=self._loaders,
            on_restored=lambda: private.add_checkpointing_functions(trainer),
            changes={"step end with sync": ["ref_model"]} if reference_model.as_item(trainer) else None,
        )
        trainer.control.should_training_stop = True  # so that the trainer starts no second epoch itself

    def _protect(self) -> None:
        loop = self._loop
        trainer = self._trainer
        _check_wrapped(self._epochs.model, trainer.args.world_size)
        items = {
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "ref_model": reference_model.as_item(trainer),
        }
        loop.protect(model=self._epochs.model, **{name: item for name, item in items.items() if item is not None})
        if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
            # The trainer would make these in its first evaluation, and keep them.
            for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                trainer.get_eval_dataloader(name)
        callbacks = trainer.callback_handler.callbacks
        loop.look_into(transformers.Trainer, leave_out=private.NO_STATE)
        loop.look_into(nn.Module, leave_out=private.NO_STATE_OF_MODULES)
        for cls in (transformers.TrainerState, transformers.TrainerControl, transformers.TrainerCallback):
            loop.look_into(cls)
        trackers = [type(callback) for callback in callbacks if type(callback).__module__.startswith(_TRACKERS)]
        loop.leave_alone("transformers", ProgressCallback, PrinterCallback, *trackers)
        loop.watch(trainer=trainer, position=self._position, **by_class_name(callbacks))

    def _as_stage(self, name: str, stage: Callable[[], str | None]) -> Callable[[], str | None]:
        def run() -> str | None:
            self._running = name
            try:
                return stage()
            except EndOfStage as end:
                return end.following
            finally:
                self._running = ""

        return run

    # The stages

    def _evaluate_on_start(self) -> str:
        private.evaluate_on_start(self._trainer, self._epochs)
        return "epoch start"

    def _start_epoch(self) -> str:
        position = self._position
        if position.is_epoch_over:
            self._loop.end_epoch()
            position.is_epoch_over = False
            position.epoch += 1
            position.step = 0
        position.gradient_norm = None
        position.learning_rate = None
        self._notify("on_epoch_begin")
        if not position.step:
            self._load_generators()
        self._set_epoch()
        return "step"

    def _step(self) -> str | None:
        position = self._position
        if self._loop.skips_step:
            has_batches = bool(self._loop.take(self._trainer.args.gradient_accumulation_steps))
            position.step += 1
            return self._following() if has_batches else "epoch end"
        self._losses = []
        self._has_taken = False
        private.run_from_step(self._trainer, self._epochs, position.epoch, position.step)
        raise AssertionError("the trainer's epoch has ended with no call of its callbacks")

    def _end_step(self) -> str | None:
        self._notify("on_step_end")
        return self._log_evaluate_and_save()

    def _end_step_with_sync(self) -> str | None:
        """A stage of its own, so that only these steps copy the reference model first."""
        reference_model.note_sync(self._trainer)
        return self._end_step()

    def _end_epoch(self) -> str | None:
        self._position.is_epoch_over = True
        self._notify("on_epoch_end")
        return self._log_evaluate_and_save()

    def _log_evaluate_and_save(self) -> str | None:
        position = self._position
        private.report(self._trainer, self._epochs, position.epoch, position.gradient_norm, position.learning_rate)
        return self._following()

    def _save(self) -> str | None:
        private.save(self._trainer, self._epochs)
        self._notify("on_save")
        return self._following()

    def _go_on_if_limit_rose(self) -> str | None:
        """The job had finished, and this launch may ask for more steps or epochs."""
        trainer = self._trainer
        position = self._position
        if not position.stopped_at_limit or trainer.state.global_step >= trainer.state.max_steps:
            return None
        trainer.control.should_training_stop = False
        position.stopped_at_limit = False
        position.is_epoch_over = position.step >= self._epochs.num_update_steps_per_epoch
        return "epoch start"

    def _following(self) -> str | None:
        position = self._position
        state = self._trainer.state
        control = self._trainer.control
        if not position.is_epoch_over:
            has_more = position.step < self._epochs.num_update_steps_per_epoch
            must_stop = control.should_epoch_stop or control.should_training_stop
            return "step" if has_more and not must_stop else "epoch end"
        if not control.should_training_stop and position.epoch + 1 < state.num_train_epochs:
            return "epoch start"
        position.stopped_at_limit = state.global_step >= state.max_steps
        return None

    # Their parts

    def _notify(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def _set_epoch(self) -> None:
        is_first = self._position.epoch == self._epochs.epoch
        private.set_epoch(self._loaders[0 if is_first else -1], self._position.epoch)

    def _load_generators(self) -> None:
        if self._position.lacks_generators:
            private.load_generators(self._trainer, self._resumption.checkpoint)
            self._position.lacks_generators = False

    # In place of the trainer's methods

    def _take_batches(self, original: Callable[..., Any], _: object, count: int, device: object) -> Any:
        batches = [] if self._has_taken else self._loop.take(count)
        self._has_taken = True
        samples = original(iter(batches), count, device)
        self._load_generators()
        return samples

    def _note_loss(self, training_step: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        loss = training_step(*args, **kwargs)
        self._losses.append(loss)
        return loss

    def _note_gradient_norm(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        norm = original(*args, **kwargs)
        self._position.gradient_norm = None if norm is None else float(norm.item() if hasattr(norm, "item") else norm)
        return norm

    def _call_event(
        self, call: Callable[..., Any], event: str, args: Any, state: Any, control: Any, **more: Any
    ) -> Any:
        if event == "on_epoch_begin" and not self._has_begun:  # the first stage calls it
            return control
        if self._running == "step" and event == "on_step_end" and reference_model.is_synced_now(self._trainer):
            raise EndOfStage("step end with sync")
        if self._running == "step" and event in ("on_step_end", "on_epoch_end"):
            raise EndOfStage("step end" if event == "on_step_end" else "epoch end")
        if self._running and event == "on_prediction_step":
            self._loop.note_long_work()
        control = call(event, args, state, control, **more)
        if self._running == "step" and event == "on_pre_optimizer_step":
            self._begin_update()
        return control

    def _begin_update(self) -> None:
        trainer = self._trainer
        position = self._position
        position.learning_rate = private.learning_rate(trainer)
        position.step += 1
        norm = position.gradient_norm
        losses = self._losses
        if norm is not None and math.isfinite(norm):
            # A batch with no label has a loss of NaN and gradients of 0, and the trainer goes on.
            losses = [loss.nan_to_num(0.0, 0.0, 0.0) for loss in losses]
        # With a loss scaler, gradients overflow now and then, and it skips those steps itself.
        self._loop.begin_update(sum(losses), None if trainer.accelerator.scaler else norm)

    def _evaluate_in_own_stage(self, evaluate: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        if not self._has_begun:  # the first stage does it
            return {}
        self._enter_stage("evaluation", ("step end", "step end with sync", "epoch end"))
        return evaluate(*args, **kwargs)

    def _save_in_own_stage(self, save: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._enter_stage("save", ("step end", "step end with sync", "epoch end", "evaluation"))
        save(*args, **kwargs)

    def _enter_stage(self, stage: str, from_stages: tuple[str, ...]) -> None:
        """So that a fault in an evaluation does not log again, and one in a save does not evaluate again."""
        is_due = getattr(self._trainer.control, "should_save" if stage == "save" else "should_evaluate")
        if self._running in from_stages and is_due and not private.has_own_reporting(self._trainer):
            raise EndOfStage(stage)
        if self._running:
            self._loop.note_long_work()


def _check_wrapped(model: Any, ranks: int) -> None:
    is_wrapped = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    if ranks > 1 and not (is_wrapped or any(isinstance(parameter, DTensor) for parameter in model.parameters())):
        raise UsageError(
            "the trainer has neither wrapped nor sharded its model, so each rank would train a model of its own. It "
            "does that if evaluate() or predict() comes before train(); use eval_on_start=True instead"
        )
