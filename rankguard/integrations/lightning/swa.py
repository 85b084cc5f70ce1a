"""What StochasticWeightAveraging changes in the trainer: it brings its own schedule, and lengthens its last epoch."""

from typing import Any

from torch.optim.swa_utils import SWALR

from rankguard.integrations.lightning.private import SWA_SCHEDULE, Internals
from rankguard.worker import TrainerLoop


def keep_swa(loop: TrainerLoop, internals: Internals) -> None:
    for callback in internals.trainer.callbacks:
        if isinstance(callback, internals.pl.callbacks.StochasticWeightAveraging):
            changes = _Changes(callback, internals)
            loop.keep("weight averaging", changes.read, changes.write)


class _Changes:
    def __init__(self, callback: Any, internals: Internals) -> None:
        self._callback = callback
        self._trainer = internals.trainer
        self._make_config = internals.pl.utilities.types.LRSchedulerConfig
        self._first_configs = list(self._trainer.lr_scheduler_configs)
        self._first_batches = self._trainer.fit_loop.max_batches

    def read(self) -> dict[str, Any]:
        schedule = getattr(self._callback, SWA_SCHEDULE)
        has_extra_batch = self._trainer.fit_loop.max_batches > self._first_batches
        return {"schedule": schedule and schedule.state_dict(), "has extra batch": has_extra_batch}

    def write(self, state: dict[str, Any]) -> None:
        schedule = self._make_schedule(state["schedule"]) if state["schedule"] else None
        setattr(self._callback, SWA_SCHEDULE, schedule)
        self._trainer.lr_scheduler_configs[:] = [self._make_config(schedule)] if schedule else self._first_configs
        self._trainer.fit_loop.max_batches = self._first_batches + state["has extra batch"]

    def _make_schedule(self, state: dict[str, Any]) -> SWALR:
        schedule = SWALR.__new__(SWALR)  # its constructor would change the learning rates
        schedule.optimizer = self._trainer.optimizers[0]
        schedule.load_state_dict(state)
        return schedule
