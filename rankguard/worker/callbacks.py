"""Hooks into the stages of a recovery."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from rankguard.errors import UsageError
from rankguard.worker.guard import Guard

_LIMIT_VARIABLE = "TTP_NORMAL_ACTION_TIME_LIMIT"  # MindSpore's name for it
_LIMIT_SECONDS = "180"


@dataclass(frozen=True)
class Incident:
    """The fault that is being mended, as in its `fault` event."""

    kind: str
    rank: int
    host: str
    step: int
    message: str
    generation: int  # the one that the recovery forms


class Callback:
    """Override the stages that you need. A method that raises or hangs is a fault of its rank."""

    def on_stop(self, incident: Incident) -> None:
        """This process is out of the step, and its collectives are aborted."""

    def on_clean(self, incident: Incident) -> None:
        """This process has dropped its groups, wrappers and loaders."""

    def on_rebuild_group(self, incident: Incident) -> None:
        """The new world group is up. From here on, replacements are called too."""

    def on_repair(self, incident: Incident) -> None:
        """The first `job.protect()` has restored its items."""

    def on_resume(self, incident: Incident) -> None:
        """The loop is about to go on."""


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], guard: Guard) -> None:
        self.callbacks = callbacks
        self.incident: Incident | None = None
        self._guard = guard
        limit = os.environ.get(_LIMIT_VARIABLE, _LIMIT_SECONDS).strip()
        if not (limit.isdecimal() and int(limit)):
            raise UsageError(f"{_LIMIT_VARIABLE}={limit!r} is not a whole number of seconds above 0")
        self._seconds = int(limit)

    def call(self, name: str) -> None:
        for callback in self.callbacks if self.incident else ():
            with self._guard.limit(f"{type(callback).__name__}.{name}", self._seconds):
                getattr(callback, name)(self.incident)
