"""Lightning's fit loop as stages. Each calls Lightning's own code. A step is all batches up to an optimizer's step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rankguard.integrations.hooking import EndOfStage, by_class_name
from rankguard.integrations.lightning import checkpoints
from rankguard.integrations.lightning.gradients import Gradients
from rankguard.integrations.lightning.items import is_lbfgs, protect_items
from rankguard.integrations.lightning.last_batch import LastBatch
from rankguard.integrations.lightning.private import Internals
from rankguard.integrations.lightning.swa import keep_swa
from rankguard.integrations.lightning.timers import keep_timers
from rankguard.worker import TrainerLoop

# These only show or measure, and hold handles and readings of the clock.
_CALLBACKS_WITHOUT_STATE = ("ProgressBar", "ModelSummary", "Timer", "DeviceStatsMonitor", "ThroughputMonitor")


class Stages:
    _last_batch: LastBatch
    _gradients: Gradients

    def __init__(self, loop: TrainerLoop, internals: Internals) -> None:
        self._loop = loop
        self._internals = internals
        self._trainer = internals.trainer
        self._is_in_step = False
        self._is_updating = False
        self._shows_progress = False
        self._batch: object = None
        self._outputs: list[Any] = []  # of the step's batches

    def applied(self) -> contextlib.AbstractContextManager[None]:
        return self._internals.wrapping_fit_loop(self._run)

    def _run(self) -> None:
        internals = self._internals
        if not internals.begin_training():
            return
        self._last_batch = LastBatch(self._trainer.lightning_module, self._trainer.callbacks)
        self._gradients = Gradients(self._trainer.lightning_module, self._trainer.callbacks)
        self._protect()
        stages = {
            "epoch start": self._start_epoch,
            "step": self._step,
            "batch end": self._end_batch,
            "validation": self._validate_if_due,
            "epoch end": self._end_epoch,
            "more epochs": self._next_epoch,
        }
        with self._hooked():
            self._loop.run(stages, first="epoch start", after_end="more epochs", on_restored=self._on_restored)
        internals.end_training()

    def _protect(self) -> None:
        loop = self._loop
        trainer = self._trainer
        internals = self._internals
        protect_items(loop, internals)
        loop.keep("progress", internals.read_progress, internals.write_progress)
        loop.keep("results", internals.read_results, internals.write_results)
        keep_timers(loop, internals)
        keep_swa(loop, internals)
        internals.describe_classes(loop)
        loop.look_into(internals.pl.Callback)
        loop.leave_alone(*(getattr(internals.pl.callbacks, name) for name in _CALLBACKS_WITHOUT_STATE))
        loop.leave_alone(internals.pl.loggers.Logger, internals.pl.strategies.Strategy, internals.pl.plugins.Precision)
        loop.watch(trainer=trainer, datamodule=trainer.datamodule, last_batch=self._last_batch.kept)
        loop.watch(gradients=self._gradients.kept)
        loop.watch(**internals.data_sources(), **by_class_name([*trainer.callbacks, *trainer.loggers]))

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        internals = self._internals
        with (
            checkpoints.keeping_names(self._loop, internals),
            internals.wrapping_callback_hooks(self._call_hooks),
            internals.wrapping_training_step(self._note_outputs),
            internals.after_clipping(self._before_optimizer_step),
        ):
            yield

    def _on_restored(self) -> None:
        trainer = self._trainer
        self._internals.forget_broken_call()
        self._gradients.put_back()
        if not self._shows_progress and trainer.progress_bar_callback:
            self._shows_progress = True
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)

    # The stages

    def _start_epoch(self) -> str:
        self._shows_progress = True
        self._internals.start_epoch()
        return self._following()

    def _step(self) -> str:
        self._is_in_step = True
        self._is_updating = False
        self._outputs = []
        try:
            return self._skip_batches() if self._loop.skips_step else self._run_batches()
        except EndOfStage as end:
            return end.following
        except StopIteration:
            self._internals.end_iteration()
            return "epoch end"
        finally:
            self._is_in_step = False
            self._batch = None
            self._outputs = []

    def _run_batches(self) -> str:
        while not self._internals.is_epoch_done:
            self._internals.run_batch()
            self._internals.validate_if_due()
        return "epoch end"

    def _skip_batches(self) -> str:
        self._internals.skip_batch()
        while self._internals.is_accumulating:
            self._internals.skip_batch()
        return "validation"

    def _end_batch(self) -> str:
        self._internals.end_batch(*self._last_batch.take())
        return "validation" if self._internals.is_validation_due else self._validate_if_due()

    def _validate_if_due(self) -> str:
        self._internals.validate_if_due()
        self._gradients.note()  # a validation or a hook may have cleared them
        return self._following()

    def _end_epoch(self) -> str | None:
        self._loop.note_long_work()
        self._internals.end_epoch()
        self._loop.end_epoch()
        return self._next_epoch()

    def _next_epoch(self) -> str | None:
        return None if self._internals.is_fit_done else "epoch start"

    def _following(self) -> str:
        return "epoch end" if self._internals.is_epoch_done else "step"

    # Inside Lightning's code

    def _note_outputs(self, outputs: dict[str, Any]) -> None:
        self._outputs.append(outputs)

    def _call_hooks(self, call: Callable[..., None], trainer: Any, hook: str, *args: Any, **kwargs: object) -> None:
        if trainer is self._trainer and self._is_in_step:
            if hook == "on_train_batch_start":
                self._batch = args[0]
            elif hook == "on_train_batch_end" and not self._internals.is_accumulating:
                self._end_step(*args[:2])
        if hook in ("on_validation_batch_start", "on_validation_epoch_end"):
            self._loop.note_long_work()
        call(trainer, hook, *args, **kwargs)

    def _before_optimizer_step(self) -> None:
        """With manual optimization or L-BFGS more passes may follow it, so the vote comes at the batch's end."""
        trainer = self._trainer
        is_last_pass = trainer.lightning_module.automatic_optimization and not is_lbfgs(trainer.optimizers[0])
        if self._is_in_step and is_last_pass:
            self._begin_update(self._outputs[-1] if self._outputs else None, self._batch)

    def _end_step(self, outputs: Any, batch: object) -> None:
        if not self._is_updating:
            self._outputs = [outputs]
            self._begin_update(outputs, batch)
        raise EndOfStage("batch end")

    def _begin_update(self, outputs: object, batch: object) -> None:
        """An optimizer that calls its closure twice comes here again from inside its step."""
        self._last_batch.note(outputs, batch, self._internals.batch_size(batch))
        self._gradients.note()
        self._is_updating = True
        losses = [each["loss"] for each in self._outputs if isinstance(each, dict) and each.get("loss") is not None]
        self._loop.begin_update(sum(losses) if losses else None)
