"""Which checkpoints a launch may go on from, and what its own checkpoints record of their descent."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from rankguard.errors import CheckpointError
from rankguard.state.disk.folder import (
    LATEST,
    Folder,
    age,
    checkpoints_at,
    is_one_checkpoint,
    manifest_of,
)
from rankguard.state.disk.manifest import Lineage, Manifest, ResumeSource


class BadSource(CheckpointError):
    """The path of `--resume_from` cannot be started from."""


class Resumption:
    """With `--resume_from`, the job's folder counts only for those of its checkpoints that descend from that path."""

    def __init__(self, folder: Folder, resume_from: Path | None, skip_steps: Sequence[range]) -> None:
        self._folder = folder
        self._resume_from = resume_from
        self._skip_steps = skip_steps
        self._start: Manifest | None = None
        self._start_step = 0
        self._lineage = Lineage()  # of the start
        self.is_at_source = False  # the start is not the job's own

    def candidates(self) -> list[Path]:
        """Newest first. Raises CheckpointError if there should be some."""
        own = self._folder.checkpoints()
        if not self._resume_from:
            if not own:
                self._folder.check_never_used()
            return own
        if descendants := [path for path in own if self._source_of(manifest_of(path))]:
            return [*descendants, *self._fallback_for(descendants[-1])]
        if not self._sources:
            problem = "is no checkpoint, and holds none" if self._resume_from.exists() else "does not exist"
            raise BadSource(f"{self._resume_from} {problem}")
        return list(self._sources)

    def is_source(self, path: Path) -> bool:
        return path in self._sources and not self._source_of(self._sources[path])

    def start_at(self, path: Path, manifest: Manifest) -> None:
        if not manifest.origin and self.is_source(path):
            raise BadSource(f"{path} was written by rankguard.save() or by the trainer, and holds no state of a job")
        self._start = manifest
        self._start_step = manifest.step
        self._lineage = manifest.lineage
        self.is_at_source = self.is_source(path)
        if self.is_at_source:
            source = ResumeSource(str(self._resume_from), manifest.origin, manifest.step)
            self._lineage = Lineage((*manifest.lineage.sources, source), manifest.lineage.skipped_steps)

    def export_lineage(self) -> bytes:
        """For a host that joins the running job. The disk may no longer show where the job started."""
        sources = [[source.path, source.origin, source.step] for source in self._lineage.sources]
        skipped = [[steps.start, steps.stop] for steps in self._lineage.skipped_steps]
        return json.dumps([self._start_step, sources, skipped]).encode()

    def import_lineage(self, exported: bytes) -> None:
        self._start_step, sources, skipped = json.loads(exported)
        self._lineage = Lineage(
            tuple(ResumeSource(*source) for source in sources), tuple(range(*steps) for steps in skipped)
        )

    def lineage_at(self, step: int) -> Lineage:
        skipped = _within(self._skip_steps, self._start_step, step)
        return Lineage(self._lineage.sources, tuple(merged([*self._lineage.skipped_steps, *skipped])))

    def displaced(self, launch: str) -> list[Path]:
        """The job's checkpoints that are not of the history which it now goes on with."""
        own = {path: manifest_of(path) for path in self._folder.checkpoints()} if self._resume_from else {}
        if not (own and self._start):
            return []
        start = next((path for path, found in reversed(own.items()) if found == self._start), None)
        is_same_run = any(found and found.launch == self._start.launch for found in own.values())
        unrelated = [
            path
            for path, found in own.items()
            if not (found and (found == self._start or found.launch == launch or self._source_of(found)))
        ]
        if start:
            return [path for path in unrelated if age(path) > age(start)]
        return [path for path in unrelated if age(path).step >= self._start.step or not is_same_run]

    @cached_property
    def _sources(self) -> dict[Path, Manifest | None]:
        """Listed once, since another job may go on writing there."""
        return {path: manifest_of(path) for path in checkpoints_at(self._resume_from)} if self._resume_from else {}

    @cached_property
    def _goes_by_path(self) -> bool:
        """A folder or a link comes to stand for other checkpoints, and any source may be deleted."""
        path = self._resume_from
        assert path
        is_fixed = is_one_checkpoint(path) and not path.is_symlink() and path.name != LATEST
        return not (is_fixed and any(self._sources.values()))

    def _source_of(self, manifest: Manifest | None) -> ResumeSource | None:
        """If it descends from `--resume_from`, and has passed over all the steps that this launch would have."""
        if not manifest:
            return None
        origins = {found.origin for found in self._sources.values() if found}
        for source in reversed(manifest.lineage.sources):
            if source.origin in origins or (self._goes_by_path and source.path == str(self._resume_from)):
                skipped = list(manifest.lineage.skipped_steps)
                wanted = _within(self._skip_steps, source.step, manifest.step)
                return source if merged([*skipped, *wanted]) == merged(skipped) else None
        return None

    def _fallback_for(self, descendant: Path) -> list[Path]:
        """Its source, in case all descendants are damaged. Hosts know checkpoints by name, so the steps must differ."""
        source = self._source_of(manifest_of(descendant))
        if not source or source.step >= age(descendant).step:
            return []
        return [path for path, found in self._sources.items() if found and found.origin == source.origin][:1]


def merged(ranges: Iterable[range]) -> list[range]:
    """Sorted, and apart from each other."""
    result: list[range] = []
    for steps in sorted(filter(None, ranges), key=lambda steps: steps.start):
        if result and steps.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, steps.stop))
        else:
            result.append(steps)
    return result


def _within(ranges: Iterable[range], start: int, stop: int) -> list[range]:
    return [range(max(steps.start, start), min(steps.stop, stop)) for steps in ranges]
