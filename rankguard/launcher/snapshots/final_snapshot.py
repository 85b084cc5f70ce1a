"""Makes a snapshot from what a broken job's ranks have left. One holder of each part writes its bytes."""

import io
import os
from collections.abc import Sequence
from functools import partial

from rankguard.common.memory import available_memory
from rankguard.errors import PeerConnectionError
from rankguard.launcher.controller.placement import ranks_on
from rankguard.launcher.snapshots.buddy import BuddyClient
from rankguard.launcher.snapshots.checkpoint_writer import CheckpointWriter
from rankguard.launcher.snapshots.collector import SnapshotCollector
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.server import SnapshotServer
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.state.disk.checkpoint_files import USER_FOLDER
from rankguard.state.format.rank_file import RankFile
from rankguard.state.format.shards import part_name
from rankguard.state.format.tree import Raw
from rankguard.state.memory.copies import StateCopy, needs_at, ready_report, repaired
from rankguard.state.memory.files import new_local_buffer_files
from rankguard.state.memory.handover import Handover
from rankguard.state.memory.local_buffers import LocalBuffers
from rankguard.state.memory.snapshot_client import STALL_SECONDS, SnapshotClient, copy_header_key

_HANDOVER_SECONDS = 600.0


class FinalSnapshotMaker:
    def __init__(
        self,
        context: SnapshotContext,
        checkpoint_writer: CheckpointWriter,
        collector: SnapshotCollector,
        buddy: BuddyClient,
        snapshot_server: SnapshotServer,
    ) -> None:
        self._context = context
        self._checkpoint_writer = checkpoint_writer
        self._collector = collector
        self._buddy = buddy
        self._snapshot_server = snapshot_server
        self._replicated_buffers: dict[int, LocalBuffers] = {}

    def left_by(self, rank: int) -> pb.Ready:
        """What a new process of this rank would find, here or at the buddy of its lost host."""
        ready = ready_report(self._copies_of(rank), self._local_buffers_of(rank))
        ready.report_from_memory = True
        return ready

    async def make(self, plan: pb.FinalSnapshot, snapshot_id: int, keep: int) -> None:
        context = self._context
        replicated_host = self._context.placement.replicated_host
        snapshot = Snapshot(snapshot_id, plan.commit_index, plan.step, context.world_size)
        lost_ranks = ranks_on(replicated_host) if replicated_host.vacant else ()
        if lost_ranks:
            context.store.make_room_for_replica(keep)
        await self._collector.make_room(keep)
        context.regions.release_unused()  # the ranks' copies come first, and take the place of the dropped snapshot
        try:
            self._check_memory()
            await self._collect_copies(plan, snapshot)
            await self._offer_copy_headers(plan, snapshot_id)
            for rank in (*context.pool.ranks, *lost_ranks):
                transfers = [transfer for transfer in plan.transfers if transfer.receiver == rank]
                received = [(t.parts, await self._copy_header_of(t.donor, snapshot_id)) for t in transfers]
                pieces = await in_background(partial(self._pieces, rank, plan, received))
                region = context.regions.take(rank, sum(map(len, pieces)), snapshot_id)
                snapshot.regions[rank] = region
                await in_background(partial(region.arena.write, region.number, pieces, region.held))
                del pieces  # before the next rank's are read
        except (OSError, MemoryError, PeerConnectionError, LookupError, ValueError) as error:
            self._checkpoint_writer.abandon(snapshot)
            context.job_log.warn(f"cannot gather the last step, so the newest snapshot serves: {error!r}")
        else:
            self._collector.submit(snapshot)

    def _check_memory(self) -> None:
        """The out-of-memory killer could take the agent, and with it the snapshot that would have served."""
        newest = self._context.store.newest
        if newest and newest.size > available_memory():
            raise MemoryError("the host has too little free memory for this job")

    async def _collect_copies(self, plan: pb.FinalSnapshot, snapshot: Snapshot) -> None:
        ranks = self._context.pool.ranks
        handed_over = self._collector.handed_over
        user_folder = os.fsencode(self._checkpoint_writer.draft_of(snapshot) / USER_FOLDER)
        children = {number: rank.child for number, rank in ranks.items() if rank.child}
        handed_over.clear()
        for number, child in children.items():
            parts = [part for part, writer in plan.writers.items() if writer == number]
            hand_over = pb.HandOver(commit_index=plan.commit_index, parts=parts)
            if parts:
                hand_over.user_folder = user_folder
            ranks[number].send(pb.Order(hand_over=hand_over))
            child.exit.add_done_callback(lambda _: self._context.changes.notify())
        await self._context.changes.within(
            _HANDOVER_SECONDS, lambda: all(n in handed_over or c.exit.done() for n, c in children.items())
        )

    async def _offer_copy_headers(self, plan: pb.FinalSnapshot, snapshot_id: int) -> None:
        """A rank that has no copy needs only the structure of its donors', since those write the bytes."""

        def copy_header(rank: int) -> bytes:
            out = io.BytesIO()
            if copy := self._copy_of(rank, plan.commit_index):
                copy.only(()).write(lambda buffers: out.writelines(buffer.data for buffer in buffers))
            return out.getvalue()

        for donor in {transfer.donor for transfer in plan.transfers} & self._context.pool.ranks.keys():
            header = await in_background(partial(copy_header, donor))
            self._snapshot_server.copy_headers[copy_header_key(snapshot_id, donor)] = header
            self._context.changes.notify()

    async def _copy_header_of(self, donor: int, snapshot_id: int) -> StateCopy:
        key = copy_header_key(snapshot_id, donor)
        if key not in self._snapshot_server.copy_headers:
            slot = self._context.placement.slot_with(donor)
            fetched = await self._buddy.call(
                slot, partial(SnapshotClient.fetch, key=key), _HANDOVER_SECONDS + STALL_SECONDS
            )
            self._snapshot_server.copy_headers[key] = fetched.tobytes()
        if not self._snapshot_server.copy_headers[key]:
            raise LookupError(f"rank {donor} died before it had handed in its state")
        stream = io.BytesIO(self._snapshot_server.copy_headers[key])

        def move(buffers: Sequence[Raw]) -> None:
            for buffer in buffers:
                stream.readinto(buffer.data)

        return StateCopy.read(move)

    def _pieces(
        self, rank: int, plan: pb.FinalSnapshot, received: Sequence[tuple[Sequence[int], StateCopy]]
    ) -> list[Raw]:
        local_buffers = self._local_buffers_of(rank)
        own = self._copy_of(rank, plan.commit_index)
        if own is None and not received:
            raise LookupError(f"rank {rank} died before it had handed in its state")
        if rank in self._context.pool.ranks:
            Handover(self._context.pool.ranks[rank].handover_fd).clear()
        copy = repaired(own, needs_at(local_buffers, plan.commit_index), received)
        local_state = copy.own_state(local_buffers) | local_buffers.setup_rng_states(copy.loop)
        writers = dict(plan.writers)
        header = copy.header(self._context.world_size)
        return RankFile.of_rank(rank, header, copy.items, local_state, lambda ranks: writers[part_name(ranks)]).pieces()

    def _copy_of(self, rank: int, commit_index: int) -> StateCopy | None:
        return next((copy for copy in self._copies_of(rank) if copy.commit_index == commit_index), None)

    def _copies_of(self, rank: int) -> list[StateCopy]:
        ranks = self._context.pool.ranks
        return Handover(ranks[rank].handover_fd).get() if rank in ranks else []

    def _local_buffers_of(self, rank: int) -> LocalBuffers:
        if rank in self._context.pool.ranks:
            return LocalBuffers(self._context.pool.ranks[rank].local_buffer_fds)
        if rank not in self._replicated_buffers:
            self._replicated_buffers[rank] = LocalBuffers(new_local_buffer_files())
            self._replicated_buffers[rank].take_over(self._snapshot_server.local_state_of(rank))
        return self._replicated_buffers[rank]
