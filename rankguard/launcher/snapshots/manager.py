"""The agent's answers to the controller about saved state."""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path

from rankguard.errors import CheckpointError, PeerError, UsageError
from rankguard.launcher.config.resolve import Options
from rankguard.launcher.controller.client import Uplink
from rankguard.launcher.controller.placement import Lineup
from rankguard.launcher.logs.job_log import Journal, printable
from rankguard.launcher.snapshots.buddy import Buddy
from rankguard.launcher.snapshots.checkpoint_reader import CheckpointReader
from rankguard.launcher.snapshots.checkpoint_writer import Archive
from rankguard.launcher.snapshots.collector import Intake
from rankguard.launcher.snapshots.context import Site
from rankguard.launcher.snapshots.final_snapshot import LastGasp
from rankguard.launcher.snapshots.regions import Regions
from rankguard.launcher.snapshots.server import Depot
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.snapshots.write_access import WriteAccess
from rankguard.launcher.system.background import in_background
from rankguard.launcher.system.tasks import Tasks
from rankguard.launcher.workers.pool import Crew
from rankguard.launcher.workers.process import end_processes
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import snapshot_id
from rankguard.state.disk.checkpoint_files import unseal
from rankguard.state.disk.folder import standard_name
from rankguard.state.disk.lineage import BadSource
from rankguard.state.disk.lock import FolderLock
from rankguard.state.memory.snapshot_client import Courier, image_key

_NO_MORE_GENERATIONS = -1


class Vault:
    def __init__(
        self,
        options: Options,
        journal: Journal,
        lineup: Lineup,
        crew: Crew,
        uplink: Uplink,
        tasks: Tasks,
        secret: bytes,
        lock: FolderLock | None,
    ) -> None:
        regions, rendezvous = Regions(crew.arena_files), options.rendezvous
        site = self._site = Site(
            options.protection, options.layout.world_size, journal, lineup, crew, uplink, tasks, regions
        )
        self._reader = CheckpointReader(site)
        self._access = WriteAccess(site, lock, rendezvous.spread)
        self.archive = Archive(site, self._reader, self._access)
        self._buddy, self._depot = Buddy(site, secret), Depot(site, secret)
        self.intake = Intake(site, self.archive, self._buddy)
        self._last_gasp = LastGasp(site, self.archive, self.intake, self._buddy, self._depot)
        self._answering = asyncio.Lock()
        self.depot_port = self._depot.listen(rendezvous.address) if rendezvous.spread else 0

    async def open(self, fresh: bool) -> None:
        """Once this host has a seat, and before its ranks start. `fresh` is false if it comes to a running job."""
        site = self._site
        if site.protection.schedule.final_checkpoint and not site.shares_folder:
            raise UsageError("checkpoints need a --checkpoint_dir, or a --log_dir, that all hosts share")
        try:
            await self._access.open()
            if site.protection.named_folder or site.protection.resume_from:
                await (self._load_first() if fresh else in_background(self._reader.learn_lineage))
        except BadSource as error:
            if fresh:
                raise UsageError(f"--resume_from: {error}") from None
        except CheckpointError as error:
            raise UsageError(f"--checkpoint_dir: {error}") from None
        except OSError as error:
            raise UsageError(f"cannot open the checkpoints in {error.filename}: {error.strerror}") from None
        if not fresh:
            await self._buddy.fetch_mirrors()
        if site.lineup.several:
            site.tasks.start(self._buddy.keep_mirroring())

    def close(self) -> None:
        self._access.close()

    def note_roster(self) -> None:
        self._buddy.note_roster()
        self._site.changes.notify()

    def complete_form(self, order: pb.Order) -> None:
        site, archive, form, saved = self._site, self.archive, order.form, order.form.saved
        self.intake.begin_generation(order.generation)
        if form.HasField("saved") or not form.mark:
            site.shelf.keep_only(saved.snapshot.id if form.mark else None)
            self._depot.mirrors.clear()
        for image, region in site.shelf.regions_of(saved.snapshot.id).items() if saved.images else ():
            saved.images[image].region = region.number
        if saved.snapshot.path:  # as another host sees it
            saved.snapshot.path = os.fsencode(self._path_here(saved.snapshot))
            archive.note_read(saved.snapshot)
            if site.lineup.is_senior:
                site.tasks.start(self._set_aside_displaced())
        ours = [s for s in (*self.intake.to_check, site.shelf.newest) if s and s.images == site.world_size]
        coming = [snapshot for snapshot in (*self.intake.to_check, *archive.queue) if snapshot.to_disk]
        form.snapshot_step = max((snapshot.step for snapshot in ours), default=-1)
        form.checkpoint_step = max([archive.done.step, *(snapshot.step for snapshot in coming)])
        archive.wanted_mark = form.checkpoint_mark = max([archive.done.mark, *(snapshot.mark for snapshot in coming)])

    async def recall(self, order: pb.Order, prepared: asyncio.Event) -> pb.AgentMessage:
        recall, archive, new_id = order.recall, self.archive, snapshot_id(order.generation, 0)
        recalled = pb.Recalled(serial=recall.serial)
        if not recall.closing:
            await prepared.wait()
        async with self._answering:
            await self.intake.settle()
            if recall.closing:
                self._wind_up()
            if recall.HasField("salvage"):
                await self._last_gasp.salvage(recall.salvage, new_id)
                await self.intake.settle()
            if recall.closing or recall.from_disk:
                await archive.settle()
                archive.forget_if_moved()
            if recall.from_disk:
                try:
                    recalled.loaded = await self._load(new_id, recall.no_newer)
                except CheckpointError as error:
                    recalled.loaded, recalled.error = "", printable(str(error))
        recalled.MergeFrom(
            pb.Recalled(snapshots=self._site.shelf.held(), written=archive.written, wanted_mark=archive.wanted_mark)
        )
        return pb.AgentMessage(recalled=recalled)

    async def stand_in(self, order: pb.Order) -> None:
        site, send = self._site, self._site.uplink.reply_later()
        await end_processes([process for rank in site.crew.named_in(order) if (process := rank.dismiss())], lambda: 0.0)
        for number in order.ranks:
            if number in site.crew.ranks or site.lineup.agent in order.agents:
                report = partial(pb.Report, rank=number, generation=order.generation)
                passed = site.crew.ranks[number].page.passed if number in site.crew.ranks else 0
                send(pb.AgentMessage(report=report(halted=pb.Halted(passed=passed))))
                send(
                    pb.AgentMessage(report=report(ready=await in_background(partial(self._last_gasp.left_by, number))))
                )

    async def persist(self, persist: pb.Persist) -> pb.AgentMessage:
        await self.archive.settle()
        self.archive.write_to(persist.destination)
        if persist.HasField("saved"):
            await self._write_share_of(persist.saved)
        elif self.archive.is_shared:
            await self._write_all_shares()
        return pb.AgentMessage(persisted=pb.Persisted(written=self.archive.written))

    async def finish_writes(self) -> None:
        await self.intake.settle()
        await self.archive.settle()

    async def flush_to_buddy(self) -> None:
        await self.finish_writes()
        await self._buddy.mirror()

    async def save_alone(self) -> None:
        """With no controller to pick a snapshot."""
        self._wind_up()
        self._buddy.give_up()
        await self.finish_writes()
        await self._write_all_shares()
        for destination in (pb.LOG_FOLDER, pb.TEMPORARY_FOLDER):
            if self.archive.last_write_failed and not self._access.is_fenced:
                self.archive.write_to(destination)
                if self.archive.is_shared or not self._site.lineup.several:
                    await self._write_all_shares()

    async def _write_share_of(self, saved: pb.Saved) -> None:
        """Each host writes the images that it has. With no folder in common, one host fetches them all."""
        site, snapshot = self._site, Snapshot.like(saved.snapshot)
        held, ours = site.shelf.regions_of(snapshot.id), site.lineup.seat.depot
        if self.archive.is_shared:
            unseal(self.archive.draft_of(snapshot))  # a host may have died while it had that in hand
            snapshot.regions = {image: held[image] for image, place in enumerate(saved.images) if place.depot == ours}
        elif site.lineup.is_senior:
            snapshot.regions = held
            await self._fetch_the_rest(snapshot, saved)
        if snapshot.error:
            self.archive.give_up(snapshot, snapshot.error)
        elif snapshot.regions:
            self.archive.submit(snapshot)
        await self.archive.settle()

    async def _write_all_shares(self) -> None:
        """Each host adds what it has to each snapshot, until one is whole."""
        site, archive = self._site, self.archive
        for _, held in sorted({held.id: held for held in site.shelf.held()}.items(), reverse=True):
            if held.mark > archive.written.mark and not await in_background(partial(archive.has_reached, held.step)):
                (snapshot := Snapshot.like(held)).regions = site.shelf.regions_of(held.id)
                archive.submit(snapshot)
                await archive.settle()

    def _wind_up(self) -> None:
        self.intake.expects_more = False
        self.intake.begin_generation(_NO_MORE_GENERATIONS)

    async def _load(self, new_id: int, no_newer: str = "") -> str:
        """Returns the checkpoint's name, or nothing."""
        if not (snapshot := await self._reader.load(new_id, no_newer)) or not snapshot.read_from:
            return ""
        self.archive.note_read(snapshot.held())
        self._site.shelf.add(snapshot)
        return await in_background(partial(standard_name, snapshot.read_from))

    async def _load_first(self) -> None:
        site = self._site
        await in_background(site.folder.restore_link)
        for name in await in_background(site.folder.sweep) if site.lineup.is_senior else ():
            site.journal.warn(f"skipped and removed the partial checkpoint {site.folder.path / name}")
        await self._load(snapshot_id(0, 0))

    def _path_here(self, held: pb.Held) -> Path:
        """Of the checkpoint that a snapshot was read from."""
        own = self._site.shelf.own.get(held.id)
        return own.read_from if own and own.read_from else self._reader.local_path(Path(os.fsdecode(held.path)))

    async def _set_aside_displaced(self) -> None:
        """Only now have all hosts found their shares whole."""
        with contextlib.suppress(OSError, CheckpointError):  # the first write tries again, and reports it
            await self.archive.set_aside_displaced()

    async def _fetch_the_rest(self, snapshot: Snapshot, saved: pb.Saved) -> None:
        site = self._site
        try:
            for image, place in enumerate(saved.images):
                if image not in snapshot.regions:
                    seat = next(seat for seat in site.lineup.roster.seats if seat.depot == place.depot)
                    data = await self._buddy.call(seat, partial(Courier.fetch, key=image_key(snapshot.id, image)))
                    snapshot.regions[image] = site.regions.take(image, len(data))
                    await in_background(partial(snapshot.regions[image].write, 0, data.data))
        except (PeerError, OSError, MemoryError) as error:
            snapshot.error = f"the hosts share no folder, and this one cannot gather their state: {error}"
