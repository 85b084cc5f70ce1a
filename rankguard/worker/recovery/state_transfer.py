"""Gets a rank's state for a new generation: from itself and its donors, or from a snapshot or a checkpoint."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from rankguard.proto import control_pb2 as pb
from rankguard.state.disk.checkpoint_files import USER_FOLDER
from rankguard.state.format.local_state import SAVED_RANKS, LocalState, for_another_size
from rankguard.state.format.reader import SavedState
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.copies import IN_DOUBT, StateCopy, needs_at, repaired
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint
from rankguard.worker.comm.peers import Peers
from rankguard.worker.frameworks.interface import DeviceLink
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.recovery.device_transfers import DeviceTransfers
from rankguard.worker.recovery.kept_copies import KeptCopies
from rankguard.worker.recovery.saved_files import SavedFiles
from rankguard.worker.recovery.transfers import Transfers


@dataclass(frozen=True)
class ResumeState:
    """All state of this rank at the commit index that the job resumes from."""

    copy: StateCopy
    local_state: LocalState
    saved: SavedState | None = None  # the copy's items are then read from there, as the script protects them
    user_folder: Path | None = None  # if it was read from a checkpoint
    point: StepPoint = StepPoint.STEP_START  # at which the rank had saved its own state
    is_own: bool = False  # no part of it has come from elsewhere
    transfers: Transfers | None = None  # the copy lacks the large buffers that these have yet to fetch
    device_transfers: DeviceTransfers | None = None  # if the group can bring some of those

    @property
    def keys_awaiting_group(self) -> Collection[str]:
        return self.device_transfers.awaited if self.device_transfers else ()


def from_ranks(
    form: pb.FormGroup,
    rank: int,
    kept: KeptCopies[StateCopy],
    local_buffers: LocalBuffers,
    peers: Peers,
    link: DeviceLink | None,
) -> ResumeState:
    """All ranks go through the outlines in one order, so none waits in a circle."""
    own = kept.at(form.commit_index)
    transfers = Transfers(peers)
    received = []
    for transfer in form.transfers:
        if transfer.donor == rank:
            assert own is not None
            transfers.send_outline(own, transfer.parts, transfer.receiver)
        elif transfer.receiver == rank:
            received.append((transfer.parts, transfers.receive_outline(transfer.donor)))
    copy = repaired(own, needs_at(local_buffers, form.commit_index), received)
    transfers.begin(copy, on_whole=lambda: kept.note_received(copy))
    on_device = DeviceTransfers(link, peers, rank, form.transfers, transfers, kept.copies) if link else None
    # Kept copies may view the tensors that it would receive into, and are needed if the donor dies.
    if kept.copies and not (on_device and on_device.awaited):
        transfers.finish_receiving()
    point, _ = local_buffers.read(form.commit_index)
    local_state = copy.own_state(local_buffers)
    return ResumeState(
        copy, local_state, point=point, is_own=not received, transfers=transfers, device_transfers=on_device
    )


def from_saved(
    form: pb.FormGroup, monitor: Monitor, arena: Arena, local_buffers: LocalBuffers, peers: Peers, has_on_load: bool
) -> ResumeState:
    snapshot = form.saved.snapshot
    saved = SavedFiles(form.saved, monitor.generation, arena, peers.snapshot_client_to).state()
    world_size = form.peers.world_size
    resized = saved.size != world_size
    rank_file = saved.rank_file(0 if resized else monitor.rank)
    origin = {SAVED_RANKS: str(saved.size).encode()} if resized or snapshot.path else {}
    if snapshot.path and has_on_load:
        # Until it has resumed, the rank lacks what on_load does, and a donor may have it. So all load the files again.
        origin[IN_DOUBT] = b""
    entries = for_another_size(rank_file.local_state) if resized else rank_file.local_state
    local_buffers.reset_to(form.commit_index, origin | entries)
    if resized and monitor.rank == 0:
        monitor.advise(
            f"the checkpoint was saved by {saved.size} ranks, and this job has {world_size}. What was each rank's "
            "own cannot carry over: generators and per_rank items are as the set-up leaves them, so data that is drawn "
            "with them may repeat, and all ranks get rank 0's buffers"
        )
    _, local_state = local_buffers.read(form.commit_index)
    user_folder = Path(os.fsdecode(snapshot.path), USER_FOLDER) if snapshot.path else None
    return ResumeState(StateCopy.of_saved(rank_file.header, local_state), local_state, saved, user_folder)
