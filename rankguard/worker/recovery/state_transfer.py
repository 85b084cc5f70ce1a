"""Where a rank gets its state at a new generation: from itself and its donors, or from a snapshot."""

import os
from pathlib import Path

from rankguard.proto import control_pb2 as pb
from rankguard.state.disk.checkpoint_files import USER_FOLDER
from rankguard.state.format.local_state import SAVED_RANKS, for_another_size
from rankguard.state.format.reader import SavedState
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.copies import Copy, needs_at, repaired
from rankguard.state.memory.local_buffers import Slots
from rankguard.state.memory.snapshot_client import RemoteImage, image_key
from rankguard.worker.comm.peers import Peers
from rankguard.worker.monitor.base import Guard
from rankguard.worker.recovery.repair import Source


def from_ranks(form: pb.Form, rank: int, own: Copy | None, slots: Slots, peers: Peers) -> Source:
    """All ranks go through the transfers in one order, so none waits in a circle."""
    received = []
    for transfer in form.transfers:
        if transfer.donor == rank:
            assert own is not None
            own.only(transfer.parts).write(peers.sender_to(transfer.receiver).send)
        elif transfer.receiver == rank:
            received.append((transfer.parts, Copy.read(peers.receiver_from(transfer.donor).receive)))
    copy = repaired(own, needs_at(slots, form.mark), received)
    return Source(copy, copy.own_state(slots))


def from_saved(form: pb.Form, guard: Guard, arena: Arena, slots: Slots, peers: Peers) -> Source:
    snapshot = form.saved.snapshot
    saved = SavedState(
        [
            arena.view(place.region, place.size)
            if place.HasField("region")
            else RemoteImage(peers.courier_to(place.depot), image_key(snapshot.id, number))
            for number, place in enumerate(form.saved.images)
        ]
    )
    resized = saved.size != len(form.peers)
    image = saved.image(0 if resized else guard.rank)
    origin = {SAVED_RANKS: str(saved.size).encode()} if resized or snapshot.path else {}
    slots.reset_to(form.mark, origin | (for_another_size(image.leaves) if resized else image.leaves))
    if resized and not guard.rank:
        guard.advise(
            f"the checkpoint was saved by {saved.size} ranks, and this job has {len(form.peers)}. What was each rank's "
            "own cannot carry over: generators and per_rank items are as the set-up leaves them, so data that is drawn "
            "with them may repeat, and all ranks get rank 0's buffers"
        )
    leaves = slots.read(form.mark)[1]
    user_folder = Path(os.fsdecode(snapshot.path), USER_FOLDER) if snapshot.path else None
    return Source(Copy.of_saved(image.contents, leaves), leaves, saved, user_folder)
