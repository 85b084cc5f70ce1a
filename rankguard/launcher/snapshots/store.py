"""The snapshots in this host's memory: its own ranks' rank files, and those that it keeps for its replicated host."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from rankguard.launcher.snapshots.regions import Region
from rankguard.proto import control_pb2 as pb
from rankguard.state.format.rank_file import Links
from rankguard.state.memory.holdings import NO_SNAPSHOT, Holdings


@dataclass(eq=False)
class Snapshot:
    """What one host has of it."""

    id: int
    commit_index: int
    step: int
    rank_files: int  # in all
    loop: int = 0
    regions: dict[int, Region] = field(default_factory=dict)  # by rank file
    to_disk: bool = False
    read_from: Path | None = None
    origin: str = ""  # of that checkpoint
    links: dict[int, Links] = field(default_factory=dict)  # of that checkpoint, by rank file
    stall_seconds: float = 0.0
    error: str = ""
    replicated_to: str = ""  # the agent of the buddy that has it too
    disk_error: str = ""  # on_save could not write its files

    @classmethod
    def like(cls, held: pb.HeldSnapshot) -> "Snapshot":
        return cls(held.id, held.commit_index, held.step, held.rank_files, held.loop)

    @property
    def sizes(self) -> dict[int, int]:
        return {rank_file: region.size for rank_file, region in self.regions.items()}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def held(self) -> pb.HeldSnapshot:
        held = pb.HeldSnapshot(
            id=self.id,
            commit_index=self.commit_index,
            step=self.step,
            loop=self.loop,
            rank_files=self.rank_files,
            sizes=self.sizes,
        )
        held.path = os.fsencode(self.read_from or "")
        held.origin = self.origin
        return held


class SnapshotStore:
    """It holds only snapshots that have been checked. Whoever adds one makes room before that takes memory."""

    def __init__(self) -> None:
        self.own: dict[int, Snapshot] = {}  # by id
        self.replicas: dict[int, Snapshot] = {}  # of the host whose buddy this one is, by id
        self.kept = NO_SNAPSHOT  # the last that the hosts have agreed to keep

    @property
    def newest(self) -> Snapshot | None:
        return self.own[max(self.own)] if self.own else None

    def held(self) -> list[pb.HeldSnapshot]:
        return [snapshot.held() for snapshot in (*self.own.values(), *self.replicas.values())]

    def regions_of(self, snapshot: int) -> dict[int, Region]:
        found = (kept[snapshot].regions for kept in (self.replicas, self.own) if snapshot in kept)
        return {rank_file: region for regions in found for rank_file, region in regions.items()}

    def holdings(self, buddy: pb.HostSlot | None, unwritten: Iterable[int], written_commit: int) -> Holdings:
        """A replica that is older than a checkpoint is no reason to drop a newer snapshot."""
        replicated = frozenset(
            snapshot.id
            for snapshot in self.own.values()
            if buddy and snapshot.replicated_to == buddy.agent and snapshot.commit_index >= written_commit
        )
        return Holdings(self.kept, frozenset(self.own), replicated, frozenset(unwritten))

    def add(self, snapshot: Snapshot) -> None:
        self.own[snapshot.id] = snapshot
        if self.kept == NO_SNAPSHOT:
            self.kept = snapshot.id

    def add_replica(self, held: pb.HeldSnapshot, rank_file: int, region: Region) -> None:
        self.replicas.setdefault(held.id, Snapshot.like(held)).regions[rank_file] = region

    def make_room(self, keep: int) -> None:
        """For a snapshot of its own ranks. All hosts must keep the same one."""
        self.own = {id_: snapshot for id_, snapshot in self.own.items() if id_ == keep}
        self.kept = keep

    def make_room_for_replica(self, keep: int, coming: int = NO_SNAPSHOT) -> None:
        self.replicas = {id_: snapshot for id_, snapshot in self.replicas.items() if id_ in (keep, coming)}

    def go_back_to(self, snapshot: int, commit_index: int) -> None:
        """What came later is not the job's history. An earlier one stays, since the disk may still need it."""
        for held in (self.own, self.replicas):
            for id_, other in list(held.items()):
                if id_ > snapshot or (id_ < snapshot and other.commit_index >= commit_index):
                    del held[id_]
        self.kept = snapshot
