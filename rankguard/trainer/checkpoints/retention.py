"""Names, keeps and deletes the trainer's checkpoints: the numbered ones with their link, and the best ones."""

import re
import shutil
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from rankguard.state.disk import publishing
from rankguard.state.disk.manifest import MANIFEST

POINTER = Path("checkpoint")
_BEST = "best.ckpt"
INTERIM = ".interim"

Write = Callable[[Path], None]


class NumberedCheckpoints:
    def __init__(self, prefix: Path, suffix: str, keep: int) -> None:
        self._prefix = prefix
        self._suffix = suffix
        self._keep = keep
        self.link = self._named(suffix)

    def prepare(self) -> None:
        self._prefix.parent.mkdir(parents=True, exist_ok=True)
        publishing.sweep(self._prefix.parent, self._prefix.name)
        publishing.sweep(POINTER.parent, f"{POINTER.name}-")

    def steps(self, kind: str = "") -> dict[Path, int]:
        """The checkpoints on disk with their steps, the highest first."""
        pattern = re.escape(self._prefix.name) + "-([0-9]+)" + re.escape(kind + self._suffix)
        return dict(sorted(_matching(self._prefix.parent, pattern).items(), key=lambda item: -item[1]))

    def save(self, step: int, write: Write, interim: bool = False) -> Path:
        """An interim checkpoint does not count toward `keep`, and lasts until the next save."""
        self.prepare()
        path = _publish(self._named(f"-{step}{INTERIM if interim else ''}{self._suffix}"), write)
        if (self.link / MANIFEST).exists() and not self.link.is_symlink():  # a copy, from a disk without links
            publishing.retire(self.link)
        publishing.relink(self.link, path)
        if not POINTER.is_dir():
            _publish(POINTER, lambda draft: draft.write_bytes(bytes(self.link)))
        publishing.retain(list(self.steps(INTERIM)), 0, path)
        if self._keep > 0 and not interim:
            publishing.retain(list(self.steps()), self._keep, path)
        return path

    def back_up(self, source: Path) -> Path | None:
        """If saving could replace or delete that checkpoint, copies it into a new folder, and returns the copy."""
        ours = [path for path in (self.link, *self.steps(), *self.steps(INTERIM)) if not path.is_symlink()]
        if (source := source.resolve()) not in map(Path.resolve, ours):
            return None
        kept = _new_folder(self._prefix.parent, "kept") / source.name
        copy = shutil.copytree if source.is_dir() else shutil.copy
        copy(source, kept)
        return kept

    def _named(self, ending: str) -> Path:
        return self._prefix.with_name(self._prefix.name + ending)


class BestCheckpoints:
    """A name has the step in it, so no two checkpoints ever want the same one."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder = folder
        self._suffix = suffix

    def save(self, step: int, ranked: Sequence[int], write: Write) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return _publish(self._path(step, ranked), write)

    def arrange(self, ranked: Sequence[int]) -> list[int]:
        """Makes the folder match these steps, the best first. Returns those that it lacks."""
        publishing.sweep(self._folder, _BEST)
        found = self._found()
        for path, step in found.items():
            if step in ranked and not self._path(step, ranked).exists():
                path.rename(self._path(step, ranked))
            elif step not in ranked or path != self._path(step, ranked):
                publishing.retire(path)
        return [step for step in ranked if step not in found.values()]

    def set_aside(self, stays: Callable[[Path], bool]) -> Path | None:
        """Moves another run's best into a new folder, and returns that."""
        if not (found := [path for path in self._found() if not stays(path)]):
            return None
        folder = _new_folder(self._folder, "earlier-best")
        for path in found:
            path.rename(folder / path.name)
        return folder

    def _path(self, step: int, ranked: Sequence[int]) -> Path:
        return self._folder / f"{_BEST}-{step}.t-{ranked.index(step) + 1}{self._suffix}"

    def _found(self) -> dict[Path, int]:
        return _matching(self._folder, re.escape(_BEST) + r"-([0-9]+)\.t-[0-9]+" + re.escape(self._suffix))


def _matching(folder: Path, pattern: str) -> dict[Path, int]:
    """The paths that match, each with the number in its name. Links are left alone."""
    matches = {path: re.fullmatch(pattern, path.name) for path in sorted(folder.glob("*")) if not path.is_symlink()}
    return {path: int(match[1]) for path, match in matches.items() if match}


def _new_folder(parent: Path, stem: str) -> Path:
    candidates = (parent / f"{stem}-{number}" for number in count(1))
    folder = next(path for path in candidates if not path.exists())
    folder.mkdir()
    return folder


def _publish(path: Path, write: Callable[[Path], object]) -> Path:
    draft = publishing.draft_for(path)
    try:
        write(draft)
        publishing.publish(draft, path)
    finally:
        publishing.discard(draft)
    return path
