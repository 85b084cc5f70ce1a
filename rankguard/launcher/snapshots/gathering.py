"""Writes a whole checkpoint on one host, for a job whose hosts share no folder.

No host has memory for the state of all, so the others' rank files come one at a time, through a file with no name.
"""

import tempfile
from functools import partial

from rankguard.errors import PeerConnectionError
from rankguard.launcher.snapshots.buddy import BuddyClient
from rankguard.launcher.snapshots.checkpoint_writer import CheckpointWriter
from rankguard.launcher.snapshots.context import SnapshotContext
from rankguard.launcher.snapshots.regions import Region
from rankguard.launcher.snapshots.store import Snapshot
from rankguard.launcher.system.background import in_background
from rankguard.proto import control_pb2 as pb
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.files import Location
from rankguard.state.memory.snapshot_client import SnapshotClient, rank_file_key

_FETCH_BYTES = 16 << 20


async def gather(
    context: SnapshotContext, writer: CheckpointWriter, buddy: BuddyClient, saved: pb.SavedSnapshot
) -> None:
    held = context.store.regions_of(saved.snapshot.id)
    slots = {slot.snapshot_server.SerializeToString(): slot for slot in context.placement.membership.slots}

    async def write(regions: dict[int, Region]) -> bool:
        share = Snapshot.like(saved.snapshot)
        share.regions = regions
        writer.submit(share)
        await writer.settle()
        return not writer.last_write_failed

    def fetch(rank_file: int, region: Region, client: SnapshotClient) -> None:
        key = rank_file_key(saved.snapshot.id, rank_file)
        for offset in range(0, region.size, _FETCH_BYTES):
            region.write(offset, client.fetch(key, offset, _FETCH_BYTES).data)

    if not await write(held):  # which also makes the folder
        return
    try:
        with await in_background(partial(tempfile.TemporaryFile, dir=writer.folder.path)) as file:
            arena = Arena(lambda _: Location(file.fileno(), 0))
            for rank_file, place in sorted(saved.rank_files.items()):
                if rank_file not in held:
                    region = Region(arena, 0, place.size, 0)
                    await buddy.call(
                        slots[place.snapshot_server.SerializeToString()], partial(fetch, rank_file, region)
                    )
                    if not await write({rank_file: region}):
                        return
    except (PeerConnectionError, OSError) as error:
        problem = f"the hosts share no folder, and this one cannot gather their state: {error}"
        await writer.give_up(Snapshot.like(saved.snapshot), problem)
