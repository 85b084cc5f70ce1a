"""The snapshots in this host's memory: its own ranks' rank files, and those that it keeps for its replicated host."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from rankguard.launcher.snapshots.regions import Region
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import generation_of
from rankguard.state.format.rank_file import Links

_UNCONFIRMED = 2  # hosts are at most one snapshot apart, so their newest two have one in common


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
    disk_error: str = ""  # on_save could not write its files

    @classmethod
    def like(cls, held: pb.HeldSnapshot) -> "Snapshot":
        return cls(held.id, held.commit_index, held.step, held.rank_files, held.loop)

    @property
    def sizes(self) -> dict[int, int]:
        return {rank_file: region.size for rank_file, region in self.regions.items()}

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
    """It holds only snapshots that have been checked."""

    def __init__(self) -> None:
        self.own: dict[int, Snapshot] = {}  # by id
        self.replicas: dict[int, Snapshot] = {}  # of the host whose buddy this one is, by id
        self._common = -1

    @property
    def newest(self) -> Snapshot | None:
        return self.own[max(self.own)] if self.own else None

    def held(self) -> list[pb.HeldSnapshot]:
        return [snapshot.held() for snapshot in (*self.own.values(), *self.replicas.values())]

    def regions_of(self, snapshot: int) -> dict[int, Region]:
        found = (kept[snapshot].regions for kept in (self.replicas, self.own) if snapshot in kept)
        return {rank_file: region for regions in found for rank_file, region in regions.items()}

    def add(self, snapshot: Snapshot) -> None:
        self.own[snapshot.id] = snapshot
        self._drop_unneeded()

    def add_replica(self, held: pb.HeldSnapshot, rank_file: int, region: Region) -> None:
        self.replicas.setdefault(held.id, Snapshot.like(held)).regions[rank_file] = region
        self._drop_unneeded()

    def note_common(self, snapshot: int) -> None:
        """Every host has this one, and so has its buddy. No older one can be needed."""
        self._common = max(self._common, snapshot)
        self._drop_unneeded()

    def keep_only(self, snapshot: int | None) -> None:
        """The job has gone back, and what came later is not its history."""
        self.own = {id_: kept for id_, kept in self.own.items() if id_ == snapshot}
        self.replicas = {id_: kept for id_, kept in self.replicas.items() if id_ == snapshot}
        self._common = -1 if snapshot is None else snapshot

    def _drop_unneeded(self) -> None:
        for kept in (self.own, self.replicas):
            current = generation_of(max(kept, default=0))
            unconfirmed = sorted(id_ for id_ in kept if id_ > self._common and generation_of(id_) == current)
            for id_ in [id_ for id_ in kept if id_ < self._common] + unconfirmed[:-_UNCONFIRMED]:
                del kept[id_]
