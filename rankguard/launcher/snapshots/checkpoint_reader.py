"""Reads this host's share of the checkpoint that the job goes on from."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from pathlib import Path

from rankguard.errors import CheckpointError
from rankguard.faults.phrases import count
from rankguard.launcher.logs.job_log import printable
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.state.disk.folder import age, manifest_of, open_newest
from rankguard.state.disk.lineage import BadSource, Resumption
from rankguard.state.disk.manifest import Damaged
from rankguard.state.disk.reading import StoredCheckpoint
from rankguard.state.format.rank_file import RankFile


class CheckpointReader:
    def __init__(self, context: SnapshotContext) -> None:
        self.damaged: set[Path] = set()
        self._context = context
        self._has_set_aside = False
        self._setting_aside = threading.Lock()

    @cached_property
    def resumption(self) -> Resumption:
        protection = self._context.protection
        skip_steps = [range(steps.start, steps.stop) for steps in protection.schedule.skip_steps]
        return Resumption(self._context.folder, protection.resume_from, skip_steps)

    async def load(self, snapshot_id: int, make_room: Callable[[], Awaitable[None]], no_newer: str) -> Snapshot | None:
        """Of the newest whole one. Raises CheckpointError if there are some, and none can be used."""
        skipped: list[tuple[Path, Damaged]] = []
        read = partial(self._read, asyncio.get_running_loop(), make_room, snapshot_id)

        def find() -> Snapshot | None:
            paths = [path for path in self.resumption.candidates() if not no_newer or age(path) <= age(Path(no_newer))]
            try:
                return open_newest(paths, read, lambda *pair: skipped.append(pair))
            except CheckpointError as error:
                raise BadSource(error) if self.resumption.is_source(paths[0]) else error from None

        found = await in_background(find)
        for path, damage in skipped:
            if path not in self.damaged:
                self.damaged.add(path)
                self._context.job_log.warn(f"skipped the damaged checkpoint {path}: {damage}")
        return found

    def tell_if_source_is_passed_over(self) -> None:
        if self._context.protection.resume_from and not self.resumption.is_at_source:
            self._context.job_log.say(
                "rankguard: the job has been back to --resume_from already, and goes on from its own newest "
                "checkpoint; to go back once more, give another --checkpoint_dir"
            )

    def guess_lineage(self) -> None:
        """For a host that joins a running job, if no other host can tell where that started."""
        for path in self.resumption.candidates():
            if manifest := manifest_of(path):
                self.resumption.start_at(path, manifest)
                return

    def local_path(self, path: Path) -> Path:
        """Of a checkpoint that another host has read, which may reach it by another path."""
        own = self._context.folder.path / path.name
        with contextlib.suppress(OSError, CheckpointError):
            return next((found for found in self.resumption.candidates() if found.name == path.name), own)
        return own

    def set_aside_displaced(self) -> str:
        """Returns a sentence on what it has moved, if anything."""
        launch = self._context.placement.membership.job
        with self._setting_aside:
            displaced = [] if self._has_set_aside else self.resumption.displaced(launch)
            aside = self._context.folder.set_aside(displaced, launch) if displaced else None
            self._has_set_aside = True
        if not aside:
            return ""
        which = displaced[0].name if len(displaced) == 1 else f"{displaced[-1].name} to {displaced[0].name}"
        return f"moved {count(len(displaced), 'checkpoint')} ({which}) to {aside}, because of --resume_from"

    def _read(
        self, loop: asyncio.AbstractEventLoop, make_room: Callable[[], Awaitable[None]], snapshot_id: int, path: Path
    ) -> Snapshot:
        context = self._context
        stored = StoredCheckpoint(path)
        manifest = stored.manifest
        snapshot = Snapshot(snapshot_id, 0, manifest.step, manifest.world_size, read_from=path)
        snapshot.origin = printable(manifest.origin)

        async def take_regions(sizes: dict[int, int]) -> None:
            await make_room()
            for rank_file, size in sizes.items():
                snapshot.regions[rank_file] = context.regions.take(rank_file % context.world_size, size, snapshot_id)

        ours = [number for number in range(manifest.world_size) if number % context.world_size in context.pool.ranks]
        try:
            with stored:
                stored.read(
                    ours,
                    lambda sizes: asyncio.run_coroutine_threadsafe(take_regions(sizes), loop).result(),
                    lambda rank_file, *piece: snapshot.regions[rank_file].write(*piece),
                )
            _read_headers(snapshot)
        except Damaged:
            snapshot.regions.clear()  # the error is kept, and the next older checkpoint needs the memory
            raise
        snapshot.links = stored.links
        self.resumption.start_at(path, manifest)
        return snapshot


def _read_headers(snapshot: Snapshot) -> None:
    for rank_file in snapshot.regions:
        try:
            header = RankFile.parse(snapshot.regions[rank_file].view()).header
        except ValueError as error:
            raise Damaged(str(error)) from None
        snapshot.commit_index = header.commit_index
        snapshot.loop = header.loop
