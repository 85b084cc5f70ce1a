"""The agent's answers to the controller about saved state."""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path

from rankguard.errors import CheckpointError, UsageError
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.client import ControllerClient
from rankguard.launcher.controller.placement import HostPlacement
from rankguard.launcher.logs.job_log import JobLog, printable
from rankguard.launcher.snapshots.backlog import report_backlog
from rankguard.launcher.snapshots.buddy import BuddyClient
from rankguard.launcher.snapshots.checkpoint_reader import CheckpointReader
from rankguard.launcher.snapshots.checkpoint_writer import CheckpointWriter
from rankguard.launcher.snapshots.collector import SnapshotCollector
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.final_snapshot import FinalSnapshotMaker
from rankguard.launcher.snapshots.gathering import gather
from rankguard.launcher.snapshots.regions import Regions
from rankguard.launcher.snapshots.save_estimate import SaveEstimator
from rankguard.launcher.snapshots.server import SnapshotServer
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.snapshots.write_access import WriteAccess
from rankguard.launcher.system.asyncio_tasks import AgentTasks
from rankguard.launcher.system.background import in_background
from rankguard.launcher.workers.pool import WorkerPool
from rankguard.launcher.workers.process import end_processes
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import snapshot_id
from rankguard.state.disk.checkpoint_files import unseal
from rankguard.state.disk.folder import standard_name
from rankguard.state.disk.lineage import BadSource
from rankguard.state.disk.lock import FolderLock
from rankguard.state.memory.holdings import NO_SNAPSHOT

_NO_GENERATION = -1


class SnapshotManager:
    def __init__(
        self,
        options: Options,
        job_log: JobLog,
        placement: HostPlacement,
        pool: WorkerPool,
        controller_client: ControllerClient,
        tasks: AgentTasks,
        secret: bytes,
        lock: FolderLock | None,
    ) -> None:
        rendezvous = options.rendezvous
        regions = Regions(pool.arena_files)
        context = SnapshotContext(
            options.protection, options.layout.world_size, job_log, placement, pool, controller_client, tasks, regions
        )
        self._context = context
        self._reader = CheckpointReader(context)
        self._access = WriteAccess(context, lock, rendezvous.multi_host)
        estimator = SaveEstimator(context, options.shutdown)
        self.checkpoint_writer = CheckpointWriter(context, self._reader, self._access, estimator)
        self._buddy = BuddyClient(context, secret)
        self._snapshot_server = SnapshotServer(context, secret)
        self.collector = SnapshotCollector(
            context, self.checkpoint_writer, self._buddy, self._snapshot_server, estimator
        )
        self._final_snapshot = FinalSnapshotMaker(
            context, self.checkpoint_writer, self.collector, self._buddy, self._snapshot_server
        )
        self._answering = asyncio.Lock()
        self._must_set_aside = False  # the checkpoints that --resume_from displaces, if there are any
        self.snapshot_server_port = self._snapshot_server.listen(rendezvous.address) if rendezvous.multi_host else 0
        tasks.start(report_backlog(context, pb.SaveBacklog(), self.collector.is_busy))
        tasks.start(report_backlog(context, pb.SaveBacklog(disk=True), lambda: self.checkpoint_writer.queue))

    async def open(self, fresh: bool) -> None:
        """Once this host has a slot, and before its ranks start. `fresh` is false if it comes to a running job."""
        context = self._context
        if context.protection.schedule.final_checkpoint and not context.shares_folder:
            raise UsageError("checkpoints need a --checkpoint_dir, or a --log_dir, that all hosts share")
        try:
            await self._access.open()
            if context.protection.named_folder or context.protection.resume_from:
                if fresh:
                    await self._load_first()
                else:
                    await self._learn_lineage()
        except BadSource as error:
            if fresh:
                raise UsageError(f"--resume_from: {error}") from None
        except CheckpointError as error:
            raise UsageError(f"--checkpoint_dir: {error}") from None
        except OSError as error:
            raise UsageError(f"cannot open the checkpoints in {error.filename}: {error.strerror}") from None
        if not fresh:
            await self._buddy.fetch_local_state()
        if context.placement.several:
            context.tasks.start(self._buddy.keep_replicating())

    def close(self) -> None:
        self._access.close()

    async def check_not_replaced(self) -> None:
        await self._access.check_not_replaced()

    def note_membership(self) -> None:
        self._buddy.note_membership()
        self._context.changes.notify()

    def complete_form(self, order: pb.Order) -> None:
        """Adds what only this host knows to an order to form a group, before the workers get it."""
        context = self._context
        form = order.form
        saved = form.saved
        self.collector.begin_generation(order.generation)
        if form.HasField("saved") or not form.commit_index:
            context.store.go_back_to(saved.snapshot.id if form.commit_index else NO_SNAPSHOT, form.commit_index)
            self._snapshot_server.local_state_replicas.clear()
        if saved.rank_files:
            self._snapshot_server.tell_locations(order.generation, saved)
            for rank_file, region in context.store.regions_of(saved.snapshot.id).items():
                saved.rank_files[rank_file].region = region.number
                saved.rank_files[rank_file].size = region.size
        if saved.snapshot.path:  # as another host sees it
            saved.snapshot.path = os.fsencode(self._path_here(saved.snapshot))
            self.checkpoint_writer.note_read(saved.snapshot)
            self._must_set_aside = context.placement.is_oldest
        self._note_newest_saves(form)

    def note_resumed(self) -> None:
        """Only now has the script taken the checkpoint. A launch that is refused before this moves nothing."""
        if self._must_set_aside:
            self._must_set_aside = False
            self._context.tasks.start(self._set_aside_displaced())

    def _note_newest_saves(self, form: pb.FormGroup) -> None:
        """Those that are under way count too."""
        writer = self.checkpoint_writer
        snapshots = [snapshot for snapshot in (*self.collector.to_check, self._context.store.newest) if snapshot]
        steps = (snapshot.step for snapshot in snapshots if snapshot.rank_files == self._context.world_size)
        form.snapshot_step = max(steps, default=-1)
        coming = [snapshot for snapshot in (*self.collector.to_check, *writer.queue) if snapshot.to_disk]
        form.checkpoint_step = max([writer.done.step, *(snapshot.step for snapshot in coming)])
        form.checkpoint_commit = max([writer.done.commit_index, *(snapshot.commit_index for snapshot in coming)])
        writer.wanted_commit = form.checkpoint_commit

    async def list_saved(self, order: pb.Order, prepared: asyncio.Event) -> pb.AgentMessage:
        list_saved = order.list_saved
        checkpoint_writer = self.checkpoint_writer
        saved_list = pb.SavedList(serial=list_saved.serial)
        if not list_saved.finish_writes:
            await prepared.wait()
        async with self._answering:
            await self.collector.settle()
            if list_saved.finish_writes:
                self._stop_collecting()
            elif list_saved.from_disk:
                self.collector.begin_generation(_NO_GENERATION)  # a half-filled snapshot holds memory too
            needs_room = list_saved.from_disk or list_saved.HasField("final_snapshot")
            if needs_room and not list_saved.HasField("keep"):
                saved_list.asks_what_to_keep = True
            else:
                await self._carry_out(list_saved, snapshot_id(order.generation, 0), saved_list)
        saved_list.MergeFrom(
            pb.SavedList(
                snapshots=self._context.store.held(),
                written=checkpoint_writer.written,
                wanted_commit=checkpoint_writer.wanted_commit,
            )
        )
        return pb.AgentMessage(saved_list=saved_list)

    async def _carry_out(self, list_saved: pb.ListSaved, new_id: int, answer: pb.SavedList) -> None:
        if list_saved.HasField("final_snapshot"):
            await self._final_snapshot.make(list_saved.final_snapshot, new_id, list_saved.keep)
            await self.collector.settle()
        if list_saved.finish_writes or list_saved.from_disk:
            await self.checkpoint_writer.settle()
            await self.checkpoint_writer.forget_if_moved()
        if list_saved.from_disk:
            try:
                answer.loaded = await self._load(new_id, list_saved.keep, list_saved.no_newer)
            except CheckpointError as error:
                answer.loaded = ""
                answer.error = printable(str(error))

    async def report_from_memory(self, order: pb.Order) -> None:
        context = self._context
        send = self._context.controller_client.reply_later()
        dismissed = [process for rank in context.pool.named_in(order) if (process := rank.dismiss())]
        await end_processes(dismissed, lambda: 0.0)
        for number in order.ranks:
            if number in context.pool.ranks or context.placement.agent in order.agents:
                report = partial(pb.Report, rank=number, generation=order.generation)
                passed = context.pool.ranks[number].page.passed if number in context.pool.ranks else 0
                send(pb.AgentMessage(report=report(halted=pb.Halted(passed=passed))))
                ready = await in_background(partial(self._final_snapshot.left_by, number))
                send(pb.AgentMessage(report=report(ready=ready)))

    async def persist(self, persist: pb.Persist) -> pb.AgentMessage:
        async with self._answering:  # a later order may drop the snapshot
            await self.checkpoint_writer.settle()
            self.checkpoint_writer.write_to(persist.destination)
            if persist.HasField("saved"):
                await self._write_share_of(persist.saved)
            elif self.checkpoint_writer.is_shared:
                await self._write_all_shares()
        return pb.AgentMessage(persisted=pb.Persisted(written=self.checkpoint_writer.written))

    async def finish_writes(self) -> None:
        await self.collector.settle()
        await self.checkpoint_writer.settle()

    async def flush_to_buddy(self) -> None:
        await self.finish_writes()
        await self._buddy.replicate_local_state()

    async def save_alone(self) -> None:
        """With no controller to pick a snapshot."""
        self._stop_collecting()
        self._buddy.give_up()
        await self.finish_writes()
        await self._write_all_shares()
        for destination in (pb.LOG_FOLDER, pb.TEMPORARY_FOLDER):
            if self.checkpoint_writer.last_write_failed and not self._access.is_fenced:
                self.checkpoint_writer.write_to(destination)
                if self.checkpoint_writer.is_shared or not self._context.placement.several:
                    await self._write_all_shares()

    async def _write_share_of(self, saved: pb.SavedSnapshot) -> None:
        """Each host writes the rank files that it has. With no folder in common, one host fetches them all."""
        context = self._context
        snapshot = Snapshot.like(saved.snapshot)
        held = context.store.regions_of(snapshot.id)
        ours = context.placement.slot.snapshot_server
        if self.checkpoint_writer.is_shared:
            unseal(self.checkpoint_writer.draft_of(snapshot))  # a host may have died while it sealed that
            snapshot.regions = {
                rank_file: held[rank_file]
                for rank_file, place in sorted(saved.rank_files.items())
                if place.snapshot_server == ours
            }
        elif context.placement.is_oldest:
            await gather(context, self.checkpoint_writer, self._buddy, saved)
        if snapshot.regions:
            self.checkpoint_writer.submit(snapshot)
        await self.checkpoint_writer.settle()

    async def _write_all_shares(self) -> None:
        """Each host adds what it has to each snapshot, until one is whole."""
        context = self._context
        checkpoint_writer = self.checkpoint_writer
        for _, held in sorted({held.id: held for held in context.store.held()}.items(), reverse=True):
            if held.commit_index <= checkpoint_writer.written.commit_index:
                continue
            if not await in_background(partial(checkpoint_writer.has_reached, held.step)):
                snapshot = Snapshot.like(held)
                snapshot.regions = context.store.regions_of(held.id)
                checkpoint_writer.submit(snapshot)
                await checkpoint_writer.settle()

    def _stop_collecting(self) -> None:
        self.collector.expects_more = False
        self.collector.begin_generation(_NO_GENERATION)

    async def _load(self, new_id: int, keep: int = NO_SNAPSHOT, no_newer: str = "") -> str:
        """Returns the checkpoint's name, or nothing."""
        snapshot = await self._reader.load(new_id, partial(self.collector.make_room, keep), no_newer)
        self._snapshot_server.lineage = self._reader.resumption.export_lineage()
        if not (snapshot and snapshot.read_from):
            return ""
        self.checkpoint_writer.note_read(snapshot.held())
        self.checkpoint_writer.observe(snapshot)
        self._context.store.add(snapshot)
        return await in_background(partial(standard_name, snapshot.read_from))

    async def _load_first(self) -> None:
        context = self._context
        await in_background(context.folder.restore_link)
        if context.placement.is_oldest:
            for name in await in_background(context.folder.sweep):
                context.job_log.warn(f"skipped and removed the partial checkpoint {context.folder.path / name}")
        await self._load(snapshot_id(0, 0))
        self._reader.tell_if_source_is_passed_over()

    async def _learn_lineage(self) -> None:
        """From another host, since --resume_from may by now stand for another checkpoint, or for none."""
        if lineage := await self._buddy.fetch_lineage():
            self._reader.resumption.import_lineage(lineage)
            self._snapshot_server.lineage = lineage
        else:
            await in_background(self._reader.guess_lineage)

    def _path_here(self, held: pb.HeldSnapshot) -> Path:
        """Of the checkpoint that a snapshot was read from."""
        own = self._context.store.own.get(held.id)
        return own.read_from if own and own.read_from else self._reader.local_path(Path(os.fsdecode(held.path)))

    async def _set_aside_displaced(self) -> None:
        with contextlib.suppress(OSError, CheckpointError):  # the first write tries again, and reports it
            await self.checkpoint_writer.set_aside_displaced()
