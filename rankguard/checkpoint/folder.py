"""A folder of checkpoints: publishing one, keeping the newest, and finding the newest whole one.

Whenever the writer dies, the folder holds whole checkpoints and hidden leftovers, and nothing else.
"""

import fcntl
import os
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from rankguard.checkpoint.publishing import DRAFT, discard, relink, retain, retire, sweep, sync, sync_tree
from rankguard.errors import CheckpointError

LATEST, MANIFEST = "latest", "manifest.json"
_NAME = re.compile(r"step_[0-9]{8,}(\.[0-9]+)?")  # a step that is saved again gets a suffix
_LOCK_SECONDS = 3.0  # a job that was just killed may still be cleaning up

T = TypeVar("T")


class Damaged(CheckpointError):
    """Another checkpoint may do in its place."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoints(self) -> list[Path]:
        """Newest first. The link is only a convenience, and may be stale or missing."""
        found = [path for path in self.path.iterdir() if is_checkpoint(path)] if self.path.is_dir() else []
        return sorted(found, key=age, reverse=True)

    def open_newest(
        self, read: Callable[[Path], T], skipped: Callable[[Path, Damaged], None], no_newer: str = ""
    ) -> T | None:
        """None for a folder that has never held one. Raises CheckpointError if it has, and none is whole."""
        damage = []
        for path in self.checkpoints():
            if no_newer and age(path) > age(Path(no_newer)):
                continue
            try:
                whole = read(path)
            except Damaged as error:
                damage.append((path, error))
                continue
            for bad, reason in damage:
                skipped(bad, reason)
            return whole
        if damage:
            listed = "; ".join(f"{path.name}: {error}" for path, error in damage[:5])
            raise CheckpointError(f"{self.path} holds only damaged checkpoints ({listed})")
        if os.path.lexists(self.path / LATEST):
            raise CheckpointError(f"{self.path} holds no checkpoint, though its `{LATEST}` shows that it did")
        return None

    def lock(self, shared: bool) -> None:
        """For this process and those it forks. Hosts of one job share it. Raises OSError or CheckpointError."""
        self.path.mkdir(parents=True, exist_ok=True)
        fd = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    os.close(fd)
                    raise CheckpointError(f"another job is writing its checkpoints to {self.path}") from None
                time.sleep(0.05)

    def sweep(self) -> list[str]:
        """Removes what a killed writer left, and returns the names of the partial checkpoints."""
        return sweep(self.path)

    def discard_drafts_before(self, origin: str) -> None:
        """Hosts write in order, so once a checkpoint is published, the launch's earlier drafts never will be."""
        for path in self.path.glob(f"{DRAFT}*-{origin.partition('-')[0]}-*"):
            if path.name[-len(origin) :] < origin and path.is_dir():
                discard(path)

    def draft(self, step: int, origin: str) -> Path:
        """A name to write under, the same on all hosts. Nothing is made."""
        return self.path / f"{DRAFT}step_{step:08}-{origin}"

    def publish(self, draft: Path, step: int) -> Path:
        """The draft's files must be synced. Once it has its name it counts, whatever becomes of the link."""
        sync_tree(draft)
        taken = [age(path)[1] for path in self.checkpoints() if age(path)[0] == step]
        final = draft.rename(self.path / (f"step_{step:08}" + (f".{max(taken) + 1}" if taken else "")))
        try:
            sync(self.path)
        except OSError:
            final.rename(draft)
            raise
        return final

    def tidy(self, newest: Path, keep: int, damaged: Collection[Path] = ()) -> None:
        """Moves the link, and only then deletes those that are older than what was just published."""
        ours = [path for path in self.checkpoints() if path not in damaged and (path / MANIFEST).exists()]
        relink(self.path / LATEST, (ours or [newest])[0])  # the other side of a partition may have saved a later step
        older = [path for path in ours if age(path) < age(newest)]
        replaced = [path for path in older if age(path)[0] == age(newest)[0]]  # of the same step, so they come first
        for path in replaced:
            retire(path)
        retain([newest, *older[len(replaced) :]], keep, newest)


def is_checkpoint(path: Path) -> bool:
    """By its name."""
    return bool(_NAME.fullmatch(path.name))


def age(path: Path) -> tuple[int, int]:
    step, _, suffix = path.name.removeprefix("step_").partition(".")
    return int(step), int(suffix or 0)
