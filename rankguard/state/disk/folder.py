"""A folder of checkpoints: publishing one, keeping the newest, and finding the newest whole one.

Whenever the writer dies, the folder holds whole checkpoints and hidden leftovers, and nothing else.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from rankguard.errors import CheckpointError
from rankguard.state.disk.manifest import MANIFEST, Damaged, Manifest, rank_file_name, read_manifest
from rankguard.state.disk.publishing import DRAFT, discard, is_real_folder, relink, retire, sweep, sync, sync_tree

LATEST = "latest"
_SET_ASIDE = "set_aside_"
_NAME = re.compile(r"step_[0-9]{8,}(\.[0-9]+)?")  # a step that is saved again gets a suffix
_MAX_LISTED = 5  # damaged checkpoints in one error

T = TypeVar("T")


class Age(NamedTuple):
    """Sorts checkpoints from the oldest to the newest."""

    step: int
    repeat: int  # how often that step was saved before


class Folder:
    """A job's folder of checkpoints, with the link to the newest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._link = path / LATEST

    def checkpoints(self) -> list[Path]:
        """Newest first. The link is only a convenience, and may be stale or missing."""
        found = [path for path in self.path.iterdir() if has_checkpoint_name(path)] if self.path.is_dir() else []
        if is_real_folder(self._link) and manifest_of(self._link):
            found.append(self._link)
        return sorted(found, key=age, reverse=True)

    def check_never_used(self) -> None:
        """For a folder with no checkpoint, which must not be taken for a new one if it has lost them."""
        if os.path.lexists(self._link):
            raise CheckpointError(f"{self.path} holds no checkpoint, though its `{LATEST}` shows that it did")

    def sweep(self) -> list[str]:
        """Removes what a killed writer left, and returns the names of the partial checkpoints."""
        return sweep(self.path)

    def restore_link(self) -> None:
        """`cp -rL` and `scp -r` make a real folder of the link. That folder gets a checkpoint's name.

        Hosts may do this at once: the name is chosen before the last look, so a second rename finds it taken.
        """
        if not (is_real_folder(self._link) and (manifest := manifest_of(self._link))):
            return
        name = self._free_name(manifest.step)
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            if is_real_folder(self._link):
                self._link.rename(name)
                relink(self._link, self.checkpoints()[0])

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
        self.restore_link()
        final = draft.rename(self._free_name(step))
        try:
            sync(self.path)
        except OSError:
            final.rename(draft)
            raise
        return final

    def move_link(self, damaged: Collection[Path] = ()) -> None:
        """To the highest step, which the other side of a partition may have saved."""
        if is_real_folder(self._link):  # it is no checkpoint, so it may be anything of the user's
            self._link.rename(self._link.with_name(f"{LATEST}_set_aside_{self._link.stat().st_mtime_ns}"))
        if usable := self._usable(damaged):
            relink(self._link, usable[0])

    def rotate(self, newest: Path, keep: int, damaged: Collection[Path] = ()) -> None:
        """Deletes those that are older than what was just published and read back, but for the last few steps."""
        runs = [read_manifest(newest), *self._newest_set_aside()]
        sources = {source.origin for manifest in runs for source in manifest.lineage.sources}
        kept_steps = {age(newest).step}
        for path in self._usable(damaged):
            step = age(path).step
            if age(path) >= age(newest):
                continue
            if sources and (manifest := manifest_of(path)) and manifest.origin in sources:
                continue
            if step not in kept_steps and len(kept_steps) < keep:
                kept_steps.add(step)
            elif path.resolve() != self._link.resolve():  # the link may have failed to move
                retire(path)

    def set_aside(self, checkpoints: Iterable[Path], launch: str) -> Path:
        """Moves them into a new folder. The newest goes last, so a move that is cut short changes little."""
        aside = self.path / f"{_SET_ASIDE}{launch}"
        aside.mkdir(exist_ok=True)
        if self._link.is_symlink():
            self._link.unlink(missing_ok=True)
        for path in sorted(checkpoints, key=age):
            with contextlib.suppress(FileNotFoundError):  # another host has moved it
                path.rename(aside / path.name)
        sync(aside)
        sync(self.path)
        with contextlib.suppress(OSError):  # the next save reports a link that cannot be made
            self.move_link()
        return aside

    def _newest_set_aside(self) -> list[Manifest]:
        """One for each branch that was left. A user may go back to it, so its sources are kept too."""
        newest = [path for aside in self.path.glob(f"{_SET_ASIDE}*") for path in Folder(aside).checkpoints()[:1]]
        return list(filter(None, map(manifest_of, newest)))

    def _usable(self, damaged: Collection[Path]) -> list[Path]:
        return [path for path in self.checkpoints() if path not in damaged and (path / MANIFEST).exists()]

    def _free_name(self, step: int) -> Path:
        taken = [age(path).repeat for path in self.checkpoints() if age(path).step == step and path != self._link]
        return self.path / (f"step_{step:08}.{max(taken) + 1}" if taken else f"step_{step:08}")


def is_one_checkpoint(path: Path) -> bool:
    """Whether a path that a user names is a checkpoint, whole or not, and so no folder of them."""
    if is_real_folder(path) and path.name == LATEST and set(Folder(path.parent).checkpoints()) - {path}:
        return False  # a copy of the link, which stands for the newest beside it
    return (path / MANIFEST).exists() or (path.is_dir() and has_checkpoint_name(path.resolve()))


def checkpoints_at(path: Path) -> list[Path]:
    """Those that a path which a user names stands for, newest first."""
    if is_one_checkpoint(path):
        return [path.resolve()]
    return Folder(path.parent if (path / MANIFEST).exists() else path).checkpoints()


def enclosing_checkpoint(path: Path) -> Path | None:
    """The checkpoint that this path is, or lies in, or would be once a job has saved it."""
    if has_checkpoint_name(path) or (path.name == LATEST and Folder(path.parent).checkpoints()):
        return path
    for folder in (path, *path.parents, path.resolve(), *path.resolve().parents):
        if os.path.exists(folder / MANIFEST) and os.path.exists(folder / rank_file_name(0)):  # noqa: PTH110
            return folder
    return path if has_checkpoint_name(path.resolve()) else None


def open_newest(
    checkpoints: Sequence[Path], read: Callable[[Path], T], skipped: Callable[[Path, Damaged], None]
) -> T | None:
    """None if there are none. Raises CheckpointError if none is whole."""
    damage: list[tuple[Path, Damaged]] = []
    for path in checkpoints:
        try:
            whole = read(path)
        except Damaged as error:
            damage.append((path, error))
            continue
        for bad, reason in damage:
            skipped(bad, reason)
        return whole
    if len(damage) == 1:  # it may have been named alone, among others that are whole
        [(path, reason)] = damage
        raise CheckpointError(f"the checkpoint {path} is damaged: {reason}")
    if damage:
        listed = "; ".join(f"{path.name}: {error}" for path, error in damage[:_MAX_LISTED])
        raise CheckpointError(f"{checkpoints[0].parent} holds only damaged checkpoints ({listed})")
    return None


def open_named(path: Path, read: Callable[[Path], T], skipped: Callable[[Path, Damaged], None]) -> T:
    """The checkpoint that a user names, or the newest whole one of a folder. Raises CheckpointError."""
    if is_one_checkpoint(path):
        try:
            return read(path)
        except Damaged as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None
    if (found := open_newest(checkpoints_at(path), read, skipped)) is not None:
        return found
    Folder(path).check_never_used()
    raise CheckpointError(f"{path} is not a checkpoint, nor a folder that holds one")


def manifest_of(path: Path) -> Manifest | None:
    try:
        return read_manifest(path)
    except Damaged:
        return None


def has_checkpoint_name(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def standard_name(path: Path) -> str:
    """What a job would call this checkpoint, which a user may have renamed."""
    if has_checkpoint_name(path):
        return path.name
    manifest = manifest_of(path)
    return f"step_{manifest.step if manifest else 0:08}"


def age(path: Path) -> Age:
    step, _, suffix = standard_name(path).removeprefix("step_").partition(".")
    return Age(int(step), int(suffix or 0))
