"""This host's share in writing a checkpoint, with retries."""

import asyncio
import contextlib
import os
import shlex
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from rankguard.errors import CheckpointError
from rankguard.launcher.logs.job_log import printable
from rankguard.launcher.snapshots.checkpoint_reader import CheckpointReader
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.save_estimate import SaveEstimator, Work
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.snapshots.write_access import WriteAccess
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.proto.events import CheckpointFailedEvent, CheckpointSavedEvent, WarningEvent
from rankguard.state.disk import checkpoint_files
from rankguard.state.disk.folder import Folder, age
from rankguard.state.disk.manifest import is_unchanged_file, read_manifest
from rankguard.state.disk.publishing import discard
from rankguard.state.disk.unchanged import UnchangedFiles
from rankguard.state.format.rank_file import Links, RankFile

_RETRY_SECONDS = (0.5, 1.0, 2.0)
# Checkpoints that are this small in all may wait for the disk beside the host's two snapshots.
_QUEUE_BYTES = 4 << 20
_QUEUE_LENGTH = 256
_PATIENCE_SECONDS = 1.0  # training waits this long for one write, before a checkpoint is dropped


class CheckpointWriter:
    def __init__(
        self, context: SnapshotContext, reader: CheckpointReader, access: WriteAccess, estimator: SaveEstimator
    ) -> None:
        self.queue: list[Snapshot] = []  # the first is being written
        self.written = pb.WrittenCheckpoint()  # the newest that this host has published or read
        self.done = pb.WrittenCheckpoint(step=-1)  # the newest for which it has done its share
        self.being_hashed: set[int] = set()  # snapshots' ids
        self.wanted_commit = 0
        self.last_write_failed = False
        self._context = context
        self._reader = reader
        self._access = access
        self._estimator = estimator
        self._destination = pb.CHECKPOINT_FOLDER
        self._fallback: Folder | None = None
        self._newest: Path | None = None
        self._resumed_from = ""
        self._unchanged = UnchangedFiles()
        self._has_observed = False
        self._write_began = 0.0
        self._warnings: list[str] = []  # from the thread that writes
        self._lost_user_files: set[int] = set()  # snapshots whose files from on_save went with a failed write
        self._abandoned: list[tuple[int, Path]] = []  # snapshots' ids with their drafts; the first is being removed

    @property
    def folder(self) -> Folder:
        return self._fallback or self._context.folder

    @property
    def is_shared(self) -> bool:
        if self._fallback:
            return self._destination == pb.LOG_FOLDER and self._context.placement.membership.one_log_folder
        return self._context.shares_folder

    @property
    def unwritten(self) -> set[int]:
        """The ids of the snapshots that take one of the host's two places until they are on disk."""
        size = sum(snapshot.size for snapshot in self.queue)
        is_small = size <= _QUEUE_BYTES and len(self.queue) <= _QUEUE_LENGTH
        return set() if is_small else {snapshot.id for snapshot in self.queue}

    def draft_of(self, snapshot: Snapshot) -> Path:
        return self.folder.draft(snapshot.step, self._origin_of(snapshot))

    def write_to(self, destination: "pb.Destination") -> None:
        """At the job's end, with no write under way."""
        self._destination = destination
        self._fallback = None if destination == pb.CHECKPOINT_FOLDER else self._context.fallback_folder(destination)

    async def forget_if_moved(self) -> None:
        newest = self._newest
        if newest and not await in_background(partial(os.path.exists, newest)) and self._newest == newest:
            self._newest = None
            self.written = pb.WrittenCheckpoint()

    def note_read(self, held: pb.HeldSnapshot) -> None:
        self._note_published(held.commit_index, held.step, Path(os.fsdecode(held.path)))
        self.done = self.written
        self._resumed_from = self._resumed_from or self.written.path

    def observe(self, snapshot: Snapshot) -> None:
        """The state that a launch starts with shows its first checkpoint which tensors do not change."""
        if snapshot.read_from or not (self._has_observed or snapshot.to_disk):
            self.being_hashed.add(snapshot.id)
            self._context.tasks.start(self._observe(snapshot))
        self._has_observed = True

    def submit(self, snapshot: Snapshot) -> None:
        self.queue.append(snapshot)
        self._context.changes.notify()
        if len(self.queue) == 1:
            self._write_began = time.monotonic()
            self._context.tasks.start(self._drain_queue())

    async def settle(self) -> None:
        await self._context.changes.until(lambda: not (self.queue or self._abandoned))

    async def give_way(self) -> bool:
        """Drops checkpoints that wait for the disk, to leave a place free. Says whether the newest is among them.

        It is for a job on one host. Several would each drop others, and might never complete one.
        """
        while len(self.unwritten) > 1 and (patience := self._write_began + _PATIENCE_SECONDS - time.monotonic()) > 0:
            await self._context.changes.within(patience, lambda: len(self.unwritten) <= 1)
        was_newest = False
        while len(self.unwritten) > 1:
            was_newest = len(self.queue) == 2
            dropped = self.queue.pop(1)
            self.abandon(dropped)
            self._context.job_log.warn(
                f"the disk does not keep up, so the checkpoint of step {dropped.step} gives way to a newer"
            )
        return was_newest

    def abandon(self, snapshot: Snapshot) -> None:
        """Has its draft removed, and does not wait for the disk."""
        if self._context.placement.several:  # others may be writing there, and the next checkpoint clears it
            return
        self._abandoned.append((snapshot.id, self.draft_of(snapshot)))
        if len(self._abandoned) == 1:
            self._context.tasks.start(self._remove_abandoned())

    async def give_up(self, snapshot: Snapshot, problem: str) -> None:
        self.abandon(snapshot)
        self.last_write_failed = True
        await self._await_removal(snapshot)  # so that its space is free when the failure is known
        if not self._context.placement.several:
            await self.forget_if_moved()
        kept = await in_background(self._describe_newest)
        sentence = f"step {snapshot.step} was NOT saved: {problem}; {kept}"
        self._context.announce(CheckpointFailedEvent(step=snapshot.step, message=problem), sentence)
        self._context.send_save_result(snapshot, 0.0, error=printable(problem))

    async def set_aside_displaced(self) -> None:
        """Raises OSError."""
        if sentence := await in_background(self._reader.set_aside_displaced):
            self._context.announce(WarningEvent(message=sentence), f"warning: {sentence}")

    async def _observe(self, snapshot: Snapshot) -> None:
        def observe() -> None:
            rank_files = {number: RankFile.parse(region.view()) for number, region in snapshot.regions.items()}
            self._unchanged.observe(snapshot.step, rank_files, snapshot.links)

        try:
            await in_background(observe)
        finally:
            self.being_hashed.discard(snapshot.id)
            self._context.changes.notify()

    async def _await_removal(self, snapshot: Snapshot) -> None:
        await self._context.changes.until(lambda: snapshot.id not in dict(self._abandoned))

    async def _remove_abandoned(self) -> None:
        while self._abandoned:
            snapshot_id, draft = self._abandoned[0]
            if await in_background(partial(_remove_draft, draft)):
                self._lost_user_files.add(snapshot_id)
            del self._abandoned[0]
            self._context.changes.notify()

    async def _drain_queue(self) -> None:
        while self.queue:
            await self._write(self.queue[0])
            del self.queue[0]
            self._write_began = time.monotonic()
            self._context.regions.trim()
            self._context.changes.notify()

    async def _write(self, snapshot: Snapshot) -> None:
        await self._await_removal(snapshot)  # one that was given up may come again, with the same draft
        await self._context.changes.until(lambda: not self.being_hashed)
        began = time.monotonic()
        if snapshot.disk_error:
            self._lost_user_files.add(snapshot.id)
        if snapshot.id in self._lost_user_files and not self._fallback:
            await self.give_up(snapshot, snapshot.disk_error or "the files that on_save wrote are lost")
            return
        try:
            path, published_here = await self._write_with_retries(snapshot)
        except CheckpointError as error:
            await self.give_up(snapshot, str(error))
            return
        except OSError as error:
            await self.give_up(snapshot, f"{error.strerror} in {self.folder.path}")
            return
        while self._warnings:
            self._context.job_log.warn(self._warnings.pop(0), once=True)
        self.last_write_failed = False
        self.done = pb.WrittenCheckpoint(commit_index=snapshot.commit_index, step=snapshot.step)
        if path:
            self._note_published(snapshot.commit_index, snapshot.step, path)
            if published_here:
                await self._after_publishing(snapshot, path, began)
        self._estimator.note_work(snapshot.size, {Work.WRITE: time.monotonic() - began})

    async def _write_with_retries(self, snapshot: Snapshot) -> tuple[Path | None, bool]:
        pauses = () if self._fallback else _RETRY_SECONDS  # another place is better than another try
        for attempt, pause in enumerate(pauses):
            try:
                return await self._try_to_write(snapshot)
            except OSError as error:
                if attempt == 0:
                    problem = f"{error.strerror} in {self.folder.path}"
                    self._context.job_log.warn(
                        f"cannot write the checkpoint of step {snapshot.step}: {problem}; trying again"
                    )
            await asyncio.sleep(pause)
        return await self._try_to_write(snapshot)

    async def _try_to_write(self, snapshot: Snapshot) -> tuple[Path | None, bool]:
        if self._fallback:
            await self._access.check_not_replaced()
        else:
            await in_background(self._access.check)
            await self.set_aside_displaced()
        return await in_background(partial(self._write_share, snapshot))

    def _write_share(self, snapshot: Snapshot) -> tuple[Path | None, bool]:
        """The checkpoint, once all hosts' rank files are there, and whether it was this host that published it."""
        draft = self.draft_of(snapshot)
        origin = self._origin_of(snapshot)
        if self._context.placement.several and (path := self._published_as(snapshot.step, origin)):
            return path, False
        if self._fallback:
            self._fallback.path.mkdir(mode=0o700, parents=True, exist_ok=True)

        def place_unchanged(rank_files: Mapping[int, RankFile]) -> Mapping[int, Links]:
            outcome = self._unchanged.place(draft, snapshot.step, rank_files, self.folder.checkpoints)
            self._warnings += outcome.warnings
            return outcome.links

        views = {rank_file: region.view() for rank_file, region in snapshot.regions.items()}
        checkpoint_files.write_rank_files(draft, views, place_unchanged)
        lineage = self._reader.resumption.lineage_at(snapshot.step)
        if not checkpoint_files.seal(draft, snapshot.step, snapshot.rank_files, origin, lineage):
            return None, False
        try:
            if not self._fallback:
                self._access.check()
            path = self.folder.publish(draft, snapshot.step)
        finally:
            checkpoint_files.unseal(draft)
        checkpoint_files.clear_receipts(path)
        return path, True

    def has_reached(self, step: int) -> bool:
        """Whether some host of this launch has published that step, or a later one."""
        with contextlib.suppress(OSError, CheckpointError):
            for path in self.folder.checkpoints()[:1]:
                return age(path).step >= step and read_manifest(path).launch == self._context.placement.membership.job
        return False

    def _published_as(self, step: int, origin: str) -> Path | None:
        for path in self.folder.checkpoints():
            with contextlib.suppress(CheckpointError):
                if age(path).step == step and read_manifest(path).origin == origin:
                    return path
        return None

    async def _after_publishing(self, snapshot: Snapshot, path: Path, began: float) -> None:
        context = self._context
        try:
            size, linked = await in_background(partial(_sizes_of, path))
        except CheckpointError as error:
            await self.forget_if_moved()
            await self.give_up(snapshot, f"{path} cannot be read back: {error}")
            return
        await self._clean_folder(snapshot, path)
        seconds = time.monotonic() - began
        sizes = f"{size / 1e6:,.1f} MB" + (f", of which {(size - linked) / 1e6:,.1f} MB are new" if linked else "")
        event = CheckpointSavedEvent(
            step=snapshot.step, path=str(path), bytes=size, linked_bytes=linked, seconds=round(seconds, 6)
        )
        context.announce(event, f"saved step {snapshot.step} in {path} ({sizes}, {seconds:.2f} s in the background)")
        if snapshot.id in self._lost_user_files:
            context.job_log.warn(f"{path} lacks the files of on_save, which the folder of checkpoints could not take")
        context.send_save_result(snapshot, seconds, path=printable(str(path)), destination=self._destination)

    async def _clean_folder(self, snapshot: Snapshot, path: Path) -> None:
        folder = self.folder
        damaged = self._reader.damaged
        cleanups = {
            "clear partial checkpoints": partial(folder.discard_drafts_before, self._origin_of(snapshot)),
            "move `latest`": partial(folder.move_link, damaged),
            "delete older checkpoints": partial(folder.rotate, path, self._context.protection.keep, damaged),
        }
        for what, cleanup in cleanups.items():
            try:
                await in_background(cleanup)
            except (OSError, CheckpointError) as error:
                self._context.job_log.warn(
                    f"cannot {what} in {folder.path}: {getattr(error, 'strerror', error)}", once=True
                )

    def _note_published(self, commit_index: int, step: int, path: Path) -> None:
        self._newest = path
        self.written = pb.WrittenCheckpoint(
            commit_index=commit_index, step=step, path=printable(str(path)), destination=self._destination
        )

    def _origin_of(self, snapshot: Snapshot) -> str:
        return f"{self._context.placement.membership.job}-{snapshot.id:016x}"

    def _newest_known(self) -> Path | None:
        with contextlib.suppress(OSError, CheckpointError):
            if self._context.placement.several:  # another host may have published it
                found = (*self.folder.checkpoints(), *self._reader.resumption.candidates())
                return next((path for path in found if path not in self._reader.damaged), None)
        newest = self._newest
        return newest if newest and os.path.exists(newest) else None  # noqa: PTH110 (it may be unreadable)

    def _describe_newest(self) -> str:
        newest = self._newest_known()
        return f"the newest checkpoint is still of step {age(newest).step}" if newest else "there is no checkpoint"

    def how_to_resume(self, end: pb.End) -> str:
        """For the verdict's line on what is saved. Empty if there is nothing to say."""
        if end.saved.path:
            newest = Path(end.saved.path)
            step = end.saved.step
            is_in_fallback = end.saved.destination != pb.CHECKPOINT_FOLDER
        elif known := self._newest_known():
            newest = known
            step = age(newest).step
            is_in_fallback = self._fallback is not None and newest.parent == self._fallback.path
        else:
            return ""
        is_start = printable(str(newest)) == self._resumed_from
        if is_in_fallback:
            return f"step {step}, in another folder; to go on from it, add --resume_from={shlex.quote(str(newest))}"
        if not (self._context.protection.named_folder or is_start):
            folder = self._context.folder.path if self._context.shares_folder else newest.parent
            return f"step {step}; to go on from it, add --checkpoint_dir={shlex.quote(str(folder))}"
        resumable = end.exit_code and not (is_start and end.exit_code == 1)
        return f"step {step}; the same command goes on from it" if resumable else ""


def _sizes_of(checkpoint: Path) -> tuple[int, int]:
    """Its bytes, and those of them that it shares with other checkpoints."""
    files = read_manifest(checkpoint).files
    linked = 0
    for name in filter(is_unchanged_file, files):
        with contextlib.suppress(OSError):
            linked += files[name].bytes if (checkpoint / name).stat().st_nlink > 1 else 0
    return sum(checksum.bytes for checksum in files.values()), linked


def _remove_draft(draft: Path) -> bool:
    """Says whether it held files from on_save."""
    had_user_files = False
    with contextlib.suppress(OSError):
        had_user_files = bool(checkpoint_files.user_files(draft))
    discard(draft)
    return had_user_files
