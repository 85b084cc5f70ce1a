"""Hooks into the stages of a recovery."""

import contextlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankguard.common.quantities import parse_duration
from rankguard.errors import UsageError
from rankguard.worker.monitor.base import Monitor

_LIMIT_VARIABLE = "TTP_NORMAL_ACTION_TIME_LIMIT"  # MindSpore's name for it
_LIMIT_SECONDS = "180"


@dataclass(frozen=True)
class Incident:
    """The fault that is being mended, as in its `fault` event; or a save, load or pause of this rank, by that kind."""

    kind: str
    rank: int
    host: str
    step: int
    message: str
    generation: int  # the one that the recovery forms
    path: Path | None = None  # for on_save and on_load: the checkpoint's folder for files of your own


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

    def on_save(self, incident: Incident) -> None:
        """A checkpoint is being taken. Files written to `incident.path` become part of it."""

    def on_load(self, incident: Incident) -> None:
        """The first `job.protect()` has restored its items from a checkpoint, whose files are in `incident.path`."""

    def on_pause(self, incident: Incident) -> None:
        """The job pauses, with no work on the device."""


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], monitor: Monitor) -> None:
        self.callbacks = callbacks
        self.incident: Incident | None = None
        self._monitor = monitor
        self._seconds = _time_limit()

    def call(self, name: str) -> None:
        """About the fault that is being mended, if there is one."""
        if self.incident:
            self._call(name, self.incident)

    def call_about(self, name: str, kind: str, step: int, path: Path | None = None) -> None:
        if path and name == "on_save" and self.overridden(name):
            path.mkdir(parents=True, exist_ok=True)
        monitor = self._monitor
        self._call(name, Incident(kind, monitor.rank, socket.gethostname(), step, "", monitor.page.generation, path))

    def overridden(self, name: str) -> bool:
        return any(
            getattr(getattr(callback, name), "__func__", None) is not vars(Callback)[name]
            for callback in self.callbacks
        )

    def _call(self, name: str, incident: Incident) -> None:
        for callback in self.callbacks:
            with self._monitor.limit(f"{type(callback).__name__}.{name}", self._seconds):
                getattr(callback, name)(incident)


def _time_limit() -> float:
    limit = os.environ.get(_LIMIT_VARIABLE, _LIMIT_SECONDS)
    with contextlib.suppress(ValueError):
        if (seconds := parse_duration(limit)) > 0:
            return seconds
    raise UsageError(f"{_LIMIT_VARIABLE}={limit!r} is not a duration above 0, as in 180 or 3m")
