"""A snapshot's way: ranks fill it, it is checked and shelved, and it goes to the buddy and perhaps to disk."""

import os
import time
from collections import defaultdict

from rankguard.faults.wording import count
from rankguard.launcher.logs.job_log import printable
from rankguard.launcher.snapshots.buddy import Buddy
from rankguard.launcher.snapshots.checkpoint_writer import Archive
from rankguard.launcher.snapshots.context import Site
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import generation_of
from rankguard.state.disk.checkpoint_files import USER_FOLDER
from rankguard.state.format.finite import not_finite
from rankguard.state.format.rank_file import Image
from rankguard.state.memory.files import FileLimitError, file_limit


class Intake:
    def __init__(self, site: Site, archive: Archive, buddy: Buddy) -> None:
        self.expects_more = site.protection.schedule.snapshots
        self.handed: set[int] = set()  # ranks that have answered a Hand
        self.to_check: list[Snapshot] = []  # the first is in hand
        self._site, self._archive, self._buddy = site, archive, buddy
        self._generation = 0
        self._filling: dict[int, Snapshot] = {}  # by id
        self._ranks_done: dict[int, set[int]] = defaultdict(set)
        self._secured = -1
        self._spoilt = False

    def begin_generation(self, generation: int) -> None:
        """What the last one left half-filled never will be whole."""
        self._generation, self._spoilt = generation, False
        self._ranks_done.clear()
        while self._filling:
            _, snapshot = self._filling.popitem()
            if snapshot.to_disk:  # else a recovery has no need to wait for a disk
                self._archive.abandon(snapshot)
        self._site.changes.notify()

    def hear(self, report: pb.Report) -> None:
        site = self._site
        if report.HasField("handed"):
            self.handed.add(report.rank)
        elif report.HasField("ask") and site.lineup.several:
            site.tasks.start(self._grant_in_turn(report.rank, report.ask))
        elif report.HasField("ask"):
            self._grant(report.rank, report.ask)
        elif snapshot := self._filling.get((snapped := report.snapped).id):
            snapshot.stall_seconds = max(snapshot.stall_seconds, snapped.seconds)
            snapshot.error = snapshot.error or snapped.error
            snapshot.disk_error = snapshot.disk_error or printable(snapped.disk_error)
            self._ranks_done[snapshot.id].add(report.rank)
            if len(self._ranks_done[snapshot.id]) == len(site.crew.ranks):
                del self._ranks_done[snapshot.id], self._filling[snapshot.id]
                if snapped.common > 0:
                    site.shelf.note_common(snapped.common)
                self.submit(snapshot)
        site.changes.notify()

    def submit(self, snapshot: Snapshot) -> None:
        self.to_check[1:] = [waiting for waiting in self.to_check[1:] if waiting.to_disk]
        self._archive.make_room(self.to_check)
        self.to_check.append(snapshot)
        if len(self.to_check) == 1:
            self._site.tasks.start(self._work_off())

    async def settle(self) -> None:
        await self._site.changes.until(lambda: not self.to_check)

    async def _grant_in_turn(self, rank: int, ask: pb.Ask) -> None:
        """No host may skip a snapshot, or none might be whole. So training waits for the one before."""

        def may_go() -> bool:
            behind = self.to_check or self._spoilt or min(self._filling, default=ask.id) < ask.id
            return generation_of(ask.id) != self._generation or not (
                behind or (ask.to_disk and self._archive.is_behind)
            )

        await self._site.changes.until(may_go)
        self._grant(rank, ask)

    def _grant(self, rank: int, ask: pb.Ask) -> None:
        site = self._site
        if generation_of(ask.id) != self._generation:
            return
        snapshot = self._filling.setdefault(
            ask.id, Snapshot(ask.id, ask.mark, ask.step, site.world_size, to_disk=ask.to_disk)
        )
        grant = pb.Grant(secured=self._secured if site.lineup.several else None)
        if ask.to_disk:
            self._archive.wanted_mark = ask.mark
            grant.user_folder = os.fsencode(self._archive.draft_of(snapshot) / USER_FOLDER)
        if ask.size > file_limit():
            snapshot.error = snapshot.error or str(FileLimitError(ask.size))
        if not snapshot.error and site.regions.fits(rank, ask.size, len(site.crew.ranks), urgent=ask.to_disk):
            region = snapshot.regions[rank] = site.regions.take(rank, ask.size)
            grant.region, grant.held = region.number, region.held
        else:
            snapshot.error = snapshot.error or "the host has too little free memory for this job"
        site.crew.ranks[rank].send(pb.Order(grant=grant))

    async def _work_off(self) -> None:
        site = self._site
        while self.to_check:
            await self._check(self.to_check[0])
            del self.to_check[0]
            site.regions.trim()
        site.changes.notify()
        if site.shelf.newest and self.expects_more and not (self._filling or self._archive.queue):
            await site.regions.prepare(site.shelf.newest.sizes)

    async def _check(self, snapshot: Snapshot) -> None:
        site, began = self._site, time.monotonic()
        bad = None
        if not snapshot.error:
            try:
                bad = await in_background(lambda: _first_not_finite(snapshot))
            except ValueError as error:
                snapshot.error = f"a rank's state could never be read back: {error}"
        if bad:
            self._note_spoilt(snapshot, bad)
        if snapshot.error:
            if snapshot.to_disk:
                self._archive.give_up(snapshot, snapshot.error)
            elif not bad:
                site.journal.warn(f"a snapshot failed: {snapshot.error}", once=True)
                # Training has waited for its audit all the same, and the interval must follow that.
                failed = pb.Stored(error=snapshot.error, stall_seconds=snapshot.stall_seconds)
                site.uplink.send(pb.AgentMessage(stored=failed))
            return
        site.shelf.add(snapshot)
        if not site.lineup.several:
            site.shelf.note_common(snapshot.id)
        if snapshot.to_disk:
            self._archive.submit(snapshot)
        if self._generation >= 0 and await self._buddy.push(snapshot):
            self._secured = snapshot.id
        site.tell_stored(snapshot, time.monotonic() - began)

    def _note_spoilt(self, snapshot: Snapshot, name: str) -> None:
        snapshot.error = printable(f"{name.removeprefix('item/')} is not finite after {count(snapshot.step, 'step')}")
        self._spoilt = generation_of(snapshot.id) == self._generation
        fault = pb.Fault(kind="result", step=snapshot.step, message=snapshot.error, spoilt=True, anonymous=True)
        crew = self._site.crew
        crew.report(pb.Report(rank=min(crew.ranks), generation=generation_of(snapshot.id), spoilt=fault))


def _first_not_finite(snapshot: Snapshot) -> str | None:
    """It also learns the snapshot's loop."""
    for region in snapshot.regions.values():
        image = Image.parse(region.view())
        snapshot.loop = image.contents.loop
        if names := not_finite(image):
            return names[0]
    return None
