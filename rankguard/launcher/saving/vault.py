"""A snapshot's way: ranks fill it, it is checked, it displaces the one before, and it may go to disk."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rankguard.checkpoint.arena import Arena
from rankguard.checkpoint.disk import USER_FOLDER, read_images
from rankguard.checkpoint.finite import not_finite
from rankguard.checkpoint.folder import Damaged, discard
from rankguard.checkpoint.manifest import read_manifest
from rankguard.errors import CheckpointError, UsageError
from rankguard.faults.wording import count
from rankguard.launcher.local_rank import LocalRank
from rankguard.launcher.options.resolve import Options
from rankguard.launcher.output.journal import Journal, printable
from rankguard.launcher.saving import last_gasp
from rankguard.launcher.saving.archive import Archive
from rankguard.launcher.saving.snapshots import SlotPool, Snapshot, in_background
from rankguard.launcher.worker_process import end_processes
from rankguard.proto import control_pb2 as pb

# Beyond this, a checkpoint that waits for the disk gives way to a newer one. Training never waits for the disk.
_QUEUE_BYTES, _QUEUE_LENGTH = 64 << 20, 256
_HAND_IN_SECONDS = 600.0
_ARENA_BYTES = 1 << 60


class Vault:
    def __init__(
        self,
        options: Options,
        journal: Journal,
        arena_fd: int,
        ranks: Mapping[int, LocalRank],
        send: Callable[[pb.AgentMessage], None],
        background: Callable[[Coroutine[None, None, None]], None],
    ) -> None:
        try:
            os.ftruncate(arena_fd, _ARENA_BYTES)
        except OSError as error:
            raise UsageError(f"rankguard's sparse memory files need `ulimit -f unlimited`: {error.strerror}") from None
        self._schedule = options.protection.schedule
        self.archive = Archive(options.protection, journal)
        self._journal = journal
        self._ranks = list(ranks.values())
        self._send = send
        self._background = background
        self._pool = SlotPool(Arena(arena_fd, len(ranks)), len(ranks), self._in_use)
        self._generation = 0
        self._filling: dict[int, Snapshot] = {}  # by mark
        self._newest: Snapshot | None = None  # whole and finite
        self._to_check: list[Snapshot] = []  # the first of each of these two is in hand
        self._to_write: list[Snapshot] = []
        self._written_mark = self._wanted_mark = 0  # the newest that is on disk, and that should be
        self._never_finite: set[str] = set()  # tensors that the script itself made so, such as masks
        self._expects_more = self._schedule.snapshots
        self._changed = asyncio.Event()
        self._handed = asyncio.Event()

    async def open(self) -> None:
        """Before any worker starts: reads the checkpoint that the job resumes from."""
        self.archive.sweep()
        try:
            await self._load_newest()
        except CheckpointError as error:
            raise UsageError(f"--checkpoint_dir: {error}") from None

    def complete_form(self, order: pb.Order) -> None:
        """A new generation: what the last one left half-filled never will be whole."""
        self._generation, form, newest = order.generation, order.form, self._newest
        self._abandon_filling()
        coming = [snapshot for snapshot in (*self._to_check, *self._to_write) if snapshot.draft]
        form.snapshot_step = max((s.step for s in (*self._to_check, newest) if s), default=-1)
        form.checkpoint_step = max([self.archive.newest[0] if self.archive.newest else -1, *(s.step for s in coming)])
        form.checkpoint_mark = max([self._written_mark, *(snapshot.mark for snapshot in coming)])
        self._wanted_mark = form.checkpoint_mark
        if form.from_saved and newest and newest.slot is not None:
            form.saved.slot, form.saved.sizes[:] = newest.slot, newest.sizes
            form.saved.user_folder = os.fsencode(newest.read_from / USER_FOLDER) if newest.read_from else b""

    def hear(self, report: pb.Report) -> None:
        if report.HasField("handed"):
            self._handed.set()
        elif report.generation == self._generation and report.HasField("ask"):
            self._ranks[report.rank].send(pb.Order(grant=self._grant(report.rank, report.ask)))
        elif report.HasField("snapped") and (snapshot := self._filling.get(report.snapped.mark)):
            snapshot.ranks_done.add(report.rank)
            snapshot.stall_seconds = max(snapshot.stall_seconds, report.snapped.seconds)
            snapshot.error = snapshot.error or report.snapped.error
            if len(snapshot.ranks_done) == len(self._ranks):
                self._queue_for_check(self._filling.pop(snapshot.mark))

    async def carry_out(self, order: pb.Order) -> None:
        if order.HasField("recall"):
            self._send(pb.AgentMessage(recalled=await self._recall(order.recall)))
        elif order.HasField("persist"):
            self._send(pb.AgentMessage(persisted=await self._persist(order.persist)))
        elif order.HasField("stand_in"):
            ranks = [self._ranks[number] for number in order.ranks]
            await end_processes([process for rank in ranks if (process := rank.dismiss())], lambda: 0.0)
            for rank in ranks:
                report = partial(pb.Report, rank=rank.number, generation=order.generation)
                self._send(pb.AgentMessage(report=report(halted=pb.Halted(passed=rank.page.passed))))
                self._send(pb.AgentMessage(report=report(ready=await in_background(partial(last_gasp.left_by, rank)))))

    # From the ranks to the disk

    def _grant(self, rank: int, ask: pb.Ask) -> pb.Grant:
        if ask.mark not in self._filling:
            slot = self._pool.take(ask.whole_size, urgent=ask.to_disk)
            self._wanted_mark = ask.mark if ask.to_disk else self._wanted_mark
            snapshot = self._filling[ask.mark] = self._new_snapshot(slot, ask.mark, ask.step)
            snapshot.draft = self.archive.folder.draft(ask.step) if ask.to_disk else None
        snapshot = self._filling[ask.mark]
        snapshot.sizes[rank] = ask.size
        grant = pb.Grant(
            slot=snapshot.slot, user_folder=os.fsencode(snapshot.draft / USER_FOLDER) if snapshot.draft else b""
        )
        if snapshot.slot is not None:
            grant.held = self._pool.note_size(snapshot.slot, rank, ask.size)
        return grant

    def _queue_for_check(self, snapshot: Snapshot) -> None:
        self._to_check[1:] = [waiting for waiting in self._to_check[1:] if waiting.draft]
        self._make_room(self._to_check)
        self._to_check.append(snapshot)
        if len(self._to_check) == 1:
            self._background(self._work_off(self._to_check, self._check))

    def _queue_for_disk(self, snapshot: Snapshot) -> None:
        self._make_room(self._to_write)
        self._to_write.append(snapshot)
        if len(self._to_write) == 1:
            self._background(self._work_off(self._to_write, self._write))

    def _make_room(self, queue: list[Snapshot]) -> None:
        while len(queue) > _QUEUE_LENGTH or sum(sum(waiting.sizes) for waiting in queue[1:]) > _QUEUE_BYTES:
            dropped = queue.pop(1)
            assert dropped.draft
            discard(dropped.draft)
            self._journal.warn(
                f"the disk does not keep up, so the checkpoint of step {dropped.step} gives way to a newer"
            )

    async def _work_off(self, queue: list[Snapshot], handle: Callable[[Snapshot], Coroutine[None, None, None]]) -> None:
        while queue:
            await handle(queue[0])
            del queue[0]
            self._pool.trim()
        self._changed.set()
        if self._newest and self._expects_more and not (self._filling or self._to_check or self._to_write):
            await self._pool.prepare_next(self._newest.sizes)

    async def _check(self, snapshot: Snapshot) -> None:
        began = time.monotonic()
        try:
            names = [] if snapshot.error else await in_background(lambda: not_finite(self._pool.state(snapshot)))
        except ValueError as error:
            names, snapshot.error = [], f"the ranks' states do not fit together: {error}"
        if not snapshot.step:
            self._never_finite.update(names)
        if bad := next((name for name in names if name not in self._never_finite), None):
            snapshot.error = printable(
                f"{bad.removeprefix('item/')} is not finite after {count(snapshot.step, 'step')}"
            )
            fault = pb.Fault(kind="result", step=snapshot.step, message=snapshot.error, spoilt=True, anonymous=True)
            self._send(pb.AgentMessage(report=pb.Report(generation=snapshot.generation, spoilt=fault)))
        if not snapshot.error:
            self._newest = snapshot
            self._tell_stored(snapshot, False, began)
            if snapshot.draft:
                self._queue_for_disk(snapshot)
        elif snapshot.draft:
            self.archive.give_up(snapshot.draft, snapshot.step, snapshot.error)
            self._tell_stored(snapshot, True, began, snapshot.error)
        elif not bad:
            self._journal.warn(f"a snapshot failed: {snapshot.error}", once=True)

    async def _write(self, snapshot: Snapshot) -> None:
        assert snapshot.draft
        began = time.monotonic()
        if problem := await self.archive.write(snapshot.draft, snapshot.step, self._pool.images(snapshot)):
            self.archive.give_up(snapshot.draft, snapshot.step, problem)
        else:
            self._written_mark = snapshot.mark
        self._tell_stored(snapshot, True, began, problem)

    def _tell_stored(self, snapshot: Snapshot, on_disk: bool, began: float, error: str = "") -> None:
        stored = pb.Stored(mark=snapshot.mark, step=snapshot.step, on_disk=on_disk, error=printable(error))
        stored.stall_seconds, stored.work_seconds = snapshot.stall_seconds, time.monotonic() - began
        if on_disk and self.archive.newest:
            stored.path = printable(str(self.archive.newest[1]))
        self._send(pb.AgentMessage(stored=stored))

    # Back to the ranks

    async def _recall(self, recall: pb.Recall) -> pb.Recalled:
        await self._until_empty(self._to_check)
        if recall.prefer_checkpoint:
            await self._until_empty(self._to_write)
            try:
                await self._load_newest()
            except CheckpointError as error:
                self._journal.warn(f"{error}; the newest snapshot serves instead")
        if (newest := self._newest) is None:
            return pb.Recalled()
        recalled = pb.Recalled(mark=newest.mark, step=newest.step, loop=self._pool.state(newest).contents.loop)
        recalled.source, recalled.path = (
            "checkpoint" if newest.read_from else "snapshot",
            printable(str(newest.read_from or "")),
        )
        return recalled

    async def _load_newest(self) -> None:
        slot = self._pool.take()
        assert slot is not None

        def read(path: Path) -> Snapshot:
            listing = read_manifest(path)
            if listing.world_size != len(self._ranks):
                raise CheckpointError(
                    f"{path} was saved by {count(listing.world_size, 'rank')}, and this job has {len(self._ranks)}"
                )
            snapshot = self._new_snapshot(slot, 0, listing.step)
            snapshot.sizes, snapshot.read_from = read_images(path, listing, partial(self._pool.append, slot)), path
            try:
                snapshot.mark = (state := self._pool.state(snapshot)).contents.mark
                self._never_finite.update(not_finite(state))
            except ValueError as error:
                raise Damaged(str(error)) from None
            return snapshot

        if (snapshot := await self.archive.read_newest(read)) and snapshot.read_from:
            self._newest, self._written_mark = snapshot, snapshot.mark
            self.archive.newest = snapshot.step, snapshot.read_from

    # The end

    async def _persist(self, persist: pb.Persist) -> pb.Persisted:
        self._abandon_filling()
        self._expects_more = False
        if self.archive.newest and not self.archive.newest[1].exists():  # somebody has moved it
            self.archive.newest, self._written_mark = None, 0
        await self._until_empty(self._to_check)
        if persist.mark > (self._newest.mark if self._newest and self._newest.draft else self._written_mark):
            await self._salvage(persist.donor, persist.mark)
            await self._until_empty(self._to_check)
        await self._until_empty(self._to_write)
        newest = self._newest
        owed = persist.newest or (self._schedule.final_checkpoint and self._wanted_mark > self._written_mark)
        if owed and newest and newest.mark > self._written_mark:
            newest.draft = self.archive.folder.draft(newest.step)
            self._queue_for_disk(newest)
            await self._until_empty(self._to_write)
        failed = owed and max(self._wanted_mark, newest.mark if newest else 0) > self._written_mark
        return pb.Persisted(step=self.archive.newest[0] if self.archive.newest else None, failed=failed)

    async def _salvage(self, donor: int, mark: int) -> None:
        draft = self.archive.folder.draft(self._ranks[donor].page.step)
        if child := self._ranks[donor].child:
            self._ranks[donor].send(pb.Order(hand=pb.Hand(mark=mark, user_folder=os.fsencode(draft / USER_FOLDER))))
            handed: asyncio.Future[Any] = asyncio.ensure_future(self._handed.wait())
            await asyncio.wait([handed, child.exit], timeout=_HAND_IN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            handed.cancel()
        slot = self._pool.take()
        assert slot is not None

        def fill() -> Snapshot | None:
            if not (found := last_gasp.assemble(self._ranks, donor, mark)):
                return None
            snapshot = self._new_snapshot(slot, mark, found[0])
            for rank, pieces in enumerate(found[1]):
                snapshot.sizes[rank] = sum(map(len, pieces))
                self._pool.arena.write(slot, rank, pieces, self._pool.note_size(slot, rank, snapshot.sizes[rank]))
            return snapshot

        self._filling[mark] = self._new_snapshot(slot, mark, 0)  # keeps the slot
        try:
            snapshot = await in_background(fill)
        except (OSError, MemoryError) as error:
            snapshot = None
            self._journal.warn(f"cannot gather the last step, so the newest snapshot serves: {error!r}")
        del self._filling[mark]
        if snapshot:
            snapshot.draft = draft
            self._queue_for_check(snapshot)
        else:
            discard(draft)

    def _new_snapshot(self, slot: int | None, mark: int, step: int) -> Snapshot:
        error = "the host has too little free memory" * (slot is None)
        return Snapshot(slot, self._generation, mark, step, [0] * len(self._ranks), error=error)

    def _abandon_filling(self) -> None:
        while self._filling:
            if draft := self._filling.popitem()[1].draft:
                discard(draft)

    def _in_use(self) -> Iterator[Snapshot]:
        yield from (*self._filling.values(), *self._to_check, *self._to_write, *filter(None, [self._newest]))

    async def _until_empty(self, queue: list[Snapshot]) -> None:
        while queue:
            self._changed.clear()
            await self._changed.wait()
