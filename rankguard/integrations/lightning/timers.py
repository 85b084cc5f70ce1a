"""The time that a Timer, and so `max_time`, has counted. A new process would start from zero."""

from typing import Any

from rankguard.integrations.hooking import by_class_name
from rankguard.integrations.lightning.private import Internals
from rankguard.worker import TrainerLoop


def keep_timers(loop: TrainerLoop, internals: Internals) -> None:
    timers = (c for c in internals.trainer.callbacks if isinstance(c, internals.pl.callbacks.Timer))
    for name, timer in by_class_name(timers).items():
        elapsed = _Elapsed(timer, internals, is_new=loop.resumes)
        loop.keep(f"time of {name}", elapsed.read, elapsed.write)


class _Elapsed:
    def __init__(self, timer: Any, internals: Internals, is_new: bool) -> None:
        self._timer = timer
        self._internals = internals
        self._is_new = is_new
        self._batches = -1
        self._seconds = 0.0

    def read(self) -> float:
        """It changes only when a batch has ended, since an update must have the same effect on all ranks."""
        if self._batches != self._internals.completed_batches:
            self._batches = self._internals.completed_batches
            self._seconds = self._timer.time_elapsed()
        return self._seconds

    def write(self, seconds: float) -> None:
        """A roll-back gives no time back."""
        self._batches = self._internals.completed_batches
        self._seconds = seconds
        if self._is_new:
            self._is_new = False
            self._timer.load_state_dict({"time_elapsed": {"train": seconds}})
