"""The job's folder of checkpoints: writing to it, with retries, and reading the newest whole one."""

import asyncio
import os
import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from rankguard.checkpoint.disk import write_checkpoint
from rankguard.checkpoint.folder import Damaged, Folder, discard
from rankguard.checkpoint.tree import Raw
from rankguard.launcher.options.protection import Protection
from rankguard.launcher.output.journal import Journal
from rankguard.launcher.saving.snapshots import in_background

_RETRY_SECONDS = (0.5, 1.0, 2.0)

T = TypeVar("T")


class Archive:
    def __init__(self, protection: Protection, journal: Journal) -> None:
        own = journal.folder / "checkpoints" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.folder = Folder(protection.named_folder or own)
        self.newest: tuple[int, Path] | None = None  # its step, and where it is
        self._protection = protection
        self._journal = journal
        self._has_written = False
        self._damaged: set[Path] = set()

    def sweep(self) -> None:
        for name in self.folder.sweep():
            self._journal.warn(f"skipped and removed the partial checkpoint {self.folder.path / name}")

    async def read_newest(self, read: Callable[[Path], T]) -> T | None:
        """Raises CheckpointError if there are checkpoints, and none can be used."""
        skipped: list[tuple[Path, Damaged]] = []
        found = await in_background(partial(self.folder.open_newest, read, lambda *pair: skipped.append(pair)))
        for path, damage in skipped:
            self._damaged.add(path)
            self._journal.warn(f"skipped the damaged checkpoint {path}: {damage}")
        return found

    async def write(self, draft: Path, step: int, images: Sequence[Raw]) -> str:
        """Returns why it failed, or nothing."""
        began = time.monotonic()
        for pause in (*_RETRY_SECONDS, None):
            try:
                await in_background(partial(write_checkpoint, draft, images))
                path = await in_background(partial(self.folder.publish, draft, step))
                break
            except OSError as error:
                problem = f"{error.strerror} in {self.folder.path}"
                if pause is None:
                    return problem
                if pause == _RETRY_SECONDS[0]:
                    self._journal.warn(f"cannot write the checkpoint of step {step}: {problem}; trying again")
                await asyncio.sleep(pause)
        self.newest, self._has_written = (step, path), True
        try:
            await in_background(partial(self.folder.tidy, path, self._protection.keep, self._damaged))
        except OSError as error:
            self._journal.warn(f"cannot move `latest`, so older checkpoints stay: {error.strerror}", once=True)
        size, seconds = sum(map(len, images)), time.monotonic() - began
        sentence = f"saved step {step} in {path} ({size / 1e6:,.1f} MB, {seconds:.2f} s in the background)"
        self._journal.event(
            "checkpoint_saved", sentence, step=step, path=str(path), bytes=size, seconds=round(seconds, 6)
        )
        return ""

    def give_up(self, draft: Path, step: int, problem: str) -> None:
        discard(draft)
        kept = f"the newest checkpoint is still of step {self.newest[0]}" if self.newest else "there is no checkpoint"
        self._journal.event(
            "checkpoint_failed", f"step {step} was NOT saved: {problem}; {kept}", step=step, message=problem
        )

    def how_to_resume(self, exit_code: int) -> str:
        resumable = exit_code and (self._has_written or exit_code != 1)
        if self.newest and not self._protection.named_folder:
            return f"step {self.newest[0]}; to go on from it, add --checkpoint_dir={shlex.quote(str(self.folder.path))}"
        return f"step {self.newest[0]}; the same command goes on from it" if self.newest and resumable else ""
