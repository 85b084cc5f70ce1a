"""Ties the files of a trainer's loggers to the job's state, so that a restore takes them back too."""

import contextlib
import os
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from rankguard.integrations.hooking import wrapping
from rankguard.trackers.rewinding.event_files import EventFiles
from rankguard.trackers.rewinding.journal import REPEATED_SETUP, Clock
from rankguard.trackers.rewinding.wandb_records import WandbRecords
from rankguard.trackers.wandb_run import turn_off_error_reports
from rankguard.worker import TrainerLoop


class Log(Protocol):
    def before_save(self) -> None:
        """What was logged so far must now outlive a kill."""

    def rewind(self, time: int) -> None:
        """Undoes what was logged from this time of the clock on."""

    def release(self) -> None: ...


class Logs:
    """Every rank makes one, so that the clock is alike on all. Only the rank that writes adds logs."""

    def __init__(self, loop: TrainerLoop) -> None:
        self._loop = loop
        self._logs: list[Log] = []
        self._has_wandb = False
        new = secrets.token_hex(4)
        job = loop.remember("log journals", lambda: new)
        self.clock = Clock(job, 0 if job == new else REPEATED_SETUP)
        loop.keep("log clock", self._advance, self._rewind)

    def add(self, log: Log) -> None:
        self._logs.append(log)

    def add_summary_writer(self, writer: Any) -> None:
        module = sys.modules.get("torch.utils.tensorboard")
        if not (module and isinstance(writer, module.SummaryWriter)):
            self._loop.inform("after a fault, points that tensorboardX has written may be doubled or missing")
        elif self.is_local(writer.log_dir):
            self.add(EventFiles(writer, self.clock))

    def is_local(self, folder: object) -> bool:
        if is_url := "://" in str(folder):
            self._loop.inform(f"after a fault, points in {folder} may be doubled or missing, since it is no folder")
        return not is_url

    def start_wandb(self, start: Callable[[], Any], is_offline: bool = False) -> None:
        """`start` is the library's code, which may call wandb.init(). It returns the run."""
        import wandb

        if self._has_wandb:
            start()
            return
        self._has_wandb = True
        if is_offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun"):
            turn_off_error_reports()
        runs: list[Any] = []

        def start_first() -> tuple[str, str] | None:
            runs.append(start())
            is_real = isinstance(runs[0], wandb.Run) and not runs[0].disabled
            return (runs[0].id, str(Path(runs[0].settings.root_dir).resolve())) if is_real else None

        first = self._loop.remember("wandb run", start_first)

        def resume(init: Callable[..., Any], *args: object, **kwargs: object) -> Any:
            return init(*args, **kwargs | {"id": first and first[0], "resume": "allow"})

        if not runs:
            with wrapping(wandb, "init", resume) if first else contextlib.nullcontext():
                runs.append(start())
        if first and isinstance(runs[0], wandb.Run) and not runs[0].disabled:
            self.add(WandbRecords(runs[0], *first, self.clock))

    def close(self) -> None:
        for log in self._logs:
            log.release()
        self._logs.clear()

    def _advance(self) -> int:
        for log in self._logs:
            log.before_save()
        self.clock.now += 1
        return self.clock.now

    def _rewind(self, time: int) -> None:
        self.clock.now = max(self.clock.now, time)  # what a log notes first belongs to the stage that is undone
        for log in self._logs:
            log.rewind(time)
        self.clock.now = time
