"""Collects snapshots: the ranks fill one, it is checked and stored, and it goes to the buddy and perhaps to disk."""

import os
import time
from collections import defaultdict

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import count
from rankguard.launcher.logs.job_log import printable
from rankguard.launcher.snapshots.buddy import BuddyClient
from rankguard.launcher.snapshots.checkpoint_writer import CheckpointWriter
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.save_estimate import SaveEstimator, Work
from rankguard.launcher.snapshots.server import SnapshotServer
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import generation_of
from rankguard.state.disk.checkpoint_files import USER_FOLDER
from rankguard.state.format.finite import not_finite
from rankguard.state.format.rank_file import RankFile
from rankguard.state.memory.files import FileLimitError, file_limit
from rankguard.state.memory.holdings import snapshot_to_keep


class SnapshotCollector:
    def __init__(
        self,
        context: SnapshotContext,
        checkpoint_writer: CheckpointWriter,
        buddy: BuddyClient,
        server: SnapshotServer,
        estimator: SaveEstimator,
    ) -> None:
        self.expects_more = context.protection.schedule.snapshots
        self.handed_over: set[int] = set()  # ranks that have answered a HandOver
        self.to_check: list[Snapshot] = []  # the first is being checked
        self._context = context
        self._checkpoint_writer = checkpoint_writer
        self._buddy = buddy
        self._server = server
        self._estimator = estimator
        self._generation = 0
        self._filling: dict[int, Snapshot] = {}  # by id
        self._ranks_done: dict[int, set[int]] = defaultdict(set)
        self._bad_state = False

    def is_busy(self) -> bool:
        return bool(self._filling or self.to_check)

    def begin_generation(self, generation: int) -> None:
        """What the last one left half-filled never will be whole."""
        self._generation = generation
        self._bad_state = False
        self._ranks_done.clear()
        while self._filling:
            _, snapshot = self._filling.popitem()
            if snapshot.to_disk:
                self._checkpoint_writer.abandon(snapshot)
        self._context.changes.notify()

    def on_report(self, report: pb.Report) -> None:
        context = self._context
        if report.HasField("handed_over"):
            self.handed_over.add(report.rank)
        elif report.HasField("state_bytes"):
            self._estimator.note_size(report.rank, report.state_bytes)
        elif report.HasField("snapshot_request"):
            context.tasks.start(self._answer(report.rank, report.snapshot_request))
        else:
            self._note_done(report.rank, report.snapshot_done)
        context.changes.notify()

    def _note_done(self, rank: int, done: pb.SnapshotDone) -> None:
        if not (snapshot := self._filling.get(done.id)):
            return
        snapshot.stall_seconds = max(snapshot.stall_seconds, done.seconds)
        snapshot.error = snapshot.error or done.error
        snapshot.disk_error = snapshot.disk_error or printable(done.disk_error)
        self._ranks_done[snapshot.id].add(rank)
        if len(self._ranks_done[snapshot.id]) == len(self._context.pool.ranks):
            del self._ranks_done[snapshot.id]
            del self._filling[snapshot.id]
            self.submit(snapshot)

    def submit(self, snapshot: Snapshot) -> None:
        self.to_check.append(snapshot)
        if len(self.to_check) == 1:
            self._context.tasks.start(self._drain_queue())

    async def settle(self) -> None:
        await self._context.changes.until(lambda: not self.to_check)

    async def make_room(self, keep: int) -> None:
        """Drops all snapshots of this host's ranks but one, and waits until nothing reads them."""
        writer = self._checkpoint_writer
        self._context.store.make_room(keep)
        await self._server.end_stale_transfers()
        await self._context.changes.until(lambda: writer.unwritten | writer.being_hashed <= {keep})

    async def _answer(self, rank: int, request: pb.SnapshotRequest) -> None:
        """No host may skip a snapshot, or none might be whole. So training waits for the one before."""
        context = self._context
        writer = self._checkpoint_writer
        several = context.placement.several
        by_steps = bool(context.protection.schedule.snapshot_steps)

        def is_void() -> bool:
            return generation_of(request.id) != self._generation

        def is_due() -> bool:
            older_is_filling = min(self._filling, default=request.id) < request.id
            return not (self.to_check or older_is_filling or (several and self._bad_state))

        await context.changes.until(lambda: is_void() or is_due())
        if is_void():
            return
        new = Snapshot(request.id, request.commit_index, request.step, context.world_size, to_disk=request.to_disk)
        snapshot = self._filling.setdefault(request.id, new)
        context.changes.notify()
        if not (several or by_steps) and await writer.give_way():
            snapshot.to_disk = True
        if is_void():
            return
        holdings = context.store.holdings(context.placement.buddy, writer.unwritten, writer.written.commit_index)
        if several and not request.HasField("keep"):
            context.pool.ranks[rank].send(pb.Order(grant=pb.SnapshotGrant(holdings=holdings.as_numbers())))
            return
        await self.make_room(request.keep if several else snapshot_to_keep([holdings.as_numbers()], by_steps))
        if not is_void():
            self._grant(rank, request, snapshot)

    def _grant(self, rank: int, request: pb.SnapshotRequest, snapshot: Snapshot) -> None:
        context = self._context
        self._estimator.note_size(rank, request.size, snapshot.to_disk)
        grant = pb.SnapshotGrant()
        if snapshot.to_disk:
            self._checkpoint_writer.wanted_commit = request.commit_index
            grant.user_folder = os.fsencode(self._checkpoint_writer.draft_of(snapshot) / USER_FOLDER)
        if request.size > file_limit():
            snapshot.error = snapshot.error or str(FileLimitError(request.size))
        local_size = len(context.pool.ranks)
        if not snapshot.error and context.regions.fits(rank, request.size, local_size, urgent=snapshot.to_disk):
            region = context.regions.take(rank, request.size, snapshot.id)
            snapshot.regions[rank] = region
            grant.region = region.number
            grant.held = region.held
        else:
            snapshot.error = snapshot.error or "the host has too little free memory for this job"
        context.pool.ranks[rank].send(pb.Order(grant=grant))

    async def _drain_queue(self) -> None:
        context = self._context
        while self.to_check:
            await self._check(self.to_check[0])
            del self.to_check[0]
            context.regions.trim()
        context.changes.notify()
        if context.store.newest and self.expects_more and not (self._filling or self._checkpoint_writer.queue):
            await context.regions.prepare(context.store.newest.sizes)

    async def _check(self, snapshot: Snapshot) -> None:
        context = self._context
        began = time.monotonic()
        not_finite_name = None
        if not snapshot.error:
            try:
                not_finite_name = await in_background(lambda: _first_not_finite(snapshot))
            except ValueError as error:
                snapshot.error = f"a rank's state could never be read back: {error}"
        if not_finite_name:
            self._note_not_finite(snapshot, not_finite_name)
        if snapshot.error:
            if snapshot.to_disk:
                await self._checkpoint_writer.give_up(snapshot, snapshot.error)
            elif not not_finite_name:
                context.job_log.warn(f"a snapshot failed: {snapshot.error}", once=True)
                # Training has waited for its audit all the same, and the interval must follow that.
                failed = pb.SaveResult(error=snapshot.error, stall_seconds=snapshot.stall_seconds)
                context.controller_client.send(pb.AgentMessage(save_result=failed))
            return
        context.store.add(snapshot)
        self._checkpoint_writer.observe(snapshot)
        if snapshot.to_disk:
            self._checkpoint_writer.submit(snapshot)
        checked_at = time.monotonic()
        seconds = {Work.STALL: snapshot.stall_seconds, Work.CHECK: checked_at - began}
        if self._generation >= 0:
            await self._buddy.push(snapshot)
        if snapshot.replicated_to:
            seconds[Work.REPLICATE] = time.monotonic() - checked_at
        self._estimator.note_work(snapshot.size, seconds)
        context.send_save_result(snapshot, time.monotonic() - began)

    def _note_not_finite(self, snapshot: Snapshot, name: str) -> None:
        snapshot.error = printable(f"{name.removeprefix('item/')} is not finite after {count(snapshot.step, 'step')}")
        self._bad_state = generation_of(snapshot.id) == self._generation
        fault = pb.Fault(
            kind=FaultKind.RESULT, step=snapshot.step, message=snapshot.error, bad_state=True, culprit_unknown=True
        )
        pool = self._context.pool
        pool.report(pb.Report(rank=min(pool.ranks), generation=generation_of(snapshot.id), bad_state=fault))


def _first_not_finite(snapshot: Snapshot) -> str | None:
    """It also learns the snapshot's loop."""
    for region in snapshot.regions.values():
        rank_file = RankFile.parse(region.view())
        snapshot.loop = rank_file.header.loop
        if names := not_finite(rank_file):
            return names[0]
    return None
