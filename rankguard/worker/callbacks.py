"""The script's callbacks for the stages of a recovery, and for saves, loads and pauses."""

import contextlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankguard.common.quantities import parse_duration
from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.worker.monitor.base import Monitor

_LIMIT_VARIABLE = "TTP_NORMAL_ACTION_TIME_LIMIT"  # MindSpore's name for it
_DEFAULT_LIMIT = "180"


@dataclass(frozen=True)
class Incident:
    """The fault that the job recovers from, as in its `fault` event; or a save, load or pause, by that kind."""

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
        """The function has come to the loop that it resumes, and all state is restored."""

    def on_resume(self, incident: Incident) -> None:
        """The loop is about to go on."""

    def on_save(self, incident: Incident) -> None:
        """A checkpoint is being taken. Files written to `incident.path` become part of it."""

    def on_load(self, incident: Incident) -> None:
        """All state is restored from a checkpoint, whose files are in `incident.path`. What this changes holds."""

    def on_pause(self, incident: Incident) -> None:
        """The job pauses, with no work on the device."""


class CallbackRunner:
    """Calls a method of all the script's callbacks, each under the time limit."""

    def __init__(self, callbacks: Sequence[Callback], monitor: Monitor) -> None:
        self._callbacks = callbacks
        self._monitor = monitor
        self._incident: Incident | None = None
        self._seconds = _time_limit()

    @property
    def has_any(self) -> bool:
        return bool(self._callbacks)

    def is_overridden(self, name: str) -> bool:
        return any(
            getattr(getattr(callback, name), "__func__", None) is not vars(Callback)[name]
            for callback in self._callbacks
        )

    def set_incident(self, message: pb.Incident | None, generation: int) -> None:
        self._incident = None
        if message is not None:
            self._incident = Incident(
                message.kind, message.rank, message.host, message.step, message.message, generation
            )

    def call_for_incident(self, name: str) -> None:
        """A first start has no incident, and calls nothing."""
        if self._incident:
            self._call(name, self._incident)

    def call_for_action(self, name: str, kind: str, step: int, path: Path | None = None) -> None:
        """For a save, a load or a pause."""
        if path and name == "on_save" and self.is_overridden(name):
            path.mkdir(parents=True, exist_ok=True)
        monitor = self._monitor
        self._call(name, Incident(kind, monitor.rank, socket.gethostname(), step, "", monitor.page.generation, path))

    def _call(self, name: str, incident: Incident) -> None:
        for callback in self._callbacks:
            with self._monitor.limit(f"{type(callback).__name__}.{name}", self._seconds):
                getattr(callback, name)(incident)


def _time_limit() -> float:
    limit = os.environ.get(_LIMIT_VARIABLE, _DEFAULT_LIMIT)
    with contextlib.suppress(ValueError):
        if (seconds := parse_duration(limit)) > 0:
            return seconds
    raise UsageError(f"{_LIMIT_VARIABLE}={limit!r} is not a duration above 0, as in 180 or 3m")
