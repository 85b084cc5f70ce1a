"""Makes a snapshot from what a broken job's ranks have left. One holder of each part writes its bytes."""

import asyncio
import contextlib
import io
import os
from collections.abc import Sequence
from functools import partial

from rankguard.common.memory import available_memory
from rankguard.errors import PeerError
from rankguard.launcher.controller.placement import ranks_on
from rankguard.launcher.snapshots.buddy import Buddy
from rankguard.launcher.snapshots.checkpoint_writer import Archive
from rankguard.launcher.snapshots.collector import Intake
from rankguard.launcher.snapshots.context import Site
from rankguard.launcher.snapshots.server import Depot
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.state.disk.checkpoint_files import USER_FOLDER
from rankguard.state.format.rank_file import Image
from rankguard.state.format.shards import part_name
from rankguard.state.format.tree import Raw
from rankguard.state.memory.copies import Copy, Handover, holdings, needs_at, repaired
from rankguard.state.memory.files import new_slot_files
from rankguard.state.memory.local_buffers import Slots
from rankguard.state.memory.snapshot_client import STALL_SECONDS, Courier, sketch_key

_HAND_IN_SECONDS = 600.0


class LastGasp:
    def __init__(self, site: Site, archive: Archive, intake: Intake, buddy: Buddy, depot: Depot) -> None:
        self._site, self._archive, self._intake = site, archive, intake
        self._buddy, self._depot = buddy, depot
        self._ward_slots: dict[int, Slots] = {}

    def left_by(self, rank: int) -> pb.Ready:
        """What a new process of this rank would find, here or at the buddy of its lost host."""
        ready = holdings(self._copies_of(rank), self._slots_of(rank))
        ready.stand_in = True
        return ready

    async def salvage(self, salvage: pb.Salvage, snapshot_id: int) -> None:
        site, ward = self._site, self._site.lineup.ward
        snapshot = Snapshot(snapshot_id, salvage.mark, salvage.step, site.world_size)
        try:
            self._check_memory()
            await self._have_copies_handed_in(salvage, snapshot)
            await self._offer_sketches(salvage, snapshot_id)
            for rank in (*site.crew.ranks, *(ranks_on(ward) if ward.vacant else ())):
                transfers = [transfer for transfer in salvage.transfers if transfer.receiver == rank]
                received = [(t.parts, await self._sketch_of(t.donor, snapshot_id)) for t in transfers]
                pieces = await in_background(partial(self._pieces, rank, salvage, received))
                region = snapshot.regions[rank] = site.regions.take(rank, sum(map(len, pieces)))
                await in_background(partial(region.arena.write, region.number, pieces, region.held))
        except (OSError, MemoryError, PeerError, LookupError, ValueError) as error:
            self._archive.abandon(snapshot)
            site.journal.warn(f"cannot gather the last step, so the newest snapshot serves: {error!r}")
        else:
            self._intake.submit(snapshot)

    def _check_memory(self) -> None:
        """The out-of-memory killer could take the agent, and with it the snapshot that would have served."""
        newest = self._site.shelf.newest
        if newest and sum(newest.sizes.values()) > available_memory():
            raise MemoryError("the host has too little free memory for this job")

    async def _have_copies_handed_in(self, salvage: pb.Salvage, snapshot: Snapshot) -> None:
        ranks, handed = self._site.crew.ranks, self._intake.handed
        user_folder = os.fsencode(self._archive.draft_of(snapshot) / USER_FOLDER)
        children = {number: rank.child for number, rank in ranks.items() if rank.child}
        handed.clear()
        for number, child in children.items():
            parts = [part for part, writer in salvage.writers.items() if writer == number]
            ranks[number].send(
                pb.Order(hand=pb.Hand(mark=salvage.mark, parts=parts, user_folder=user_folder * bool(parts)))
            )
            child.exit.add_done_callback(lambda _: self._site.changes.notify())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HAND_IN_SECONDS):
                await self._site.changes.until(lambda: all(n in handed or c.exit.done() for n, c in children.items()))

    async def _offer_sketches(self, salvage: pb.Salvage, snapshot_id: int) -> None:
        """A rank that has no copy needs only the structure of its donors', since those write the bytes."""

        def sketch(rank: int) -> bytes:
            out = io.BytesIO()
            if copy := self._copy_of(rank, salvage.mark):
                copy.only(()).write(lambda buffers: out.writelines(buffer.data for buffer in buffers))
            return out.getvalue()

        for donor in {transfer.donor for transfer in salvage.transfers} & self._site.crew.ranks.keys():
            self._depot.sketches[sketch_key(snapshot_id, donor)] = await in_background(partial(sketch, donor))
            self._site.changes.notify()

    async def _sketch_of(self, donor: int, snapshot_id: int) -> Copy:
        key = sketch_key(snapshot_id, donor)
        if key not in self._depot.sketches:
            seat = self._site.lineup.seat_with(donor)
            fetched = await self._buddy.call(seat, partial(Courier.fetch, key=key), _HAND_IN_SECONDS + STALL_SECONDS)
            self._depot.sketches[key] = fetched.tobytes()
        if not self._depot.sketches[key]:
            raise LookupError(f"rank {donor} died before it had handed in its state")
        stream = io.BytesIO(self._depot.sketches[key])

        def move(buffers: Sequence[Raw]) -> None:
            for buffer in buffers:
                stream.readinto(buffer.data)

        return Copy.read(move)

    def _pieces(self, rank: int, salvage: pb.Salvage, received: Sequence[tuple[Sequence[int], Copy]]) -> list[Raw]:
        slots, own = self._slots_of(rank), self._copy_of(rank, salvage.mark)
        if own is None and not received:
            raise LookupError(f"rank {rank} died before it had handed in its state")
        if rank in self._site.crew.ranks:
            Handover(self._site.crew.ranks[rank].handover_fd).clear()
        copy = repaired(own, needs_at(slots, salvage.mark), received)
        leaves, writers = copy.own_state(slots) | slots.milestones(copy.loop), dict(salvage.writers)
        contents = copy.contents(self._site.world_size)
        return Image.of_rank(rank, contents, copy.items, leaves, lambda ranks: writers[part_name(ranks)]).pieces()

    def _copy_of(self, rank: int, mark: int) -> Copy | None:
        return next((copy for copy in self._copies_of(rank) if copy.mark == mark), None)

    def _copies_of(self, rank: int) -> list[Copy]:
        ranks = self._site.crew.ranks
        return Handover(ranks[rank].handover_fd).get() if rank in ranks else []

    def _slots_of(self, rank: int) -> Slots:
        if rank in self._site.crew.ranks:
            return Slots(self._site.crew.ranks[rank].slot_fds)
        if rank not in self._ward_slots:
            self._ward_slots[rank] = Slots(new_slot_files())
            self._ward_slots[rank].take_over(self._depot.mirrors.get(rank, b""))
        return self._ward_slots[rank]
