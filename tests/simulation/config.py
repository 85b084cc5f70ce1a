"""What kind of job a seed runs."""

from dataclasses import dataclass
from functools import cached_property

from rankguard.common.modes import MODES
from rankguard.proto import control_pb2 as pb

AMPLE_RESTARTS = 50
_LAYOUTS = ((1, 2), (1, 3), (2, 1), (2, 1), (2, 2), (3, 1), (3, 1))  # hosts, and the ranks of each
_WIDE_LAYOUTS = ((5, 1), (6, 1), (5, 2))  # a host is told of only some of the others
TAILS = {"changes nothing": 6, "changes all ranks alike": 2, "has a collective": 1, "is rank-specific": 1}  # weights


@dataclass
class SimConfig:
    hosts: int
    host_size: int
    spares: int
    sharded: bool
    rank_specific_updates: bool  # no peer can finish them, so ranks keep an undo copy
    tail: str  # one of TAILS
    is_small: bool  # so that an undo copy is cheap
    steps: int
    snapshot_steps: int
    checkpoint_steps: int
    max_restarts: int
    latency: float
    audited: bool
    host_seconds: float = 2.5
    arrival_seconds: float = 12.0

    @classmethod
    def draw(cls, random, audited, wide=False):
        hosts, host_size = random.choice(_WIDE_LAYOUTS if wide else _LAYOUTS)
        return cls(
            hosts,
            host_size,
            spares=random.choice((0, 1, 1)) if hosts > 1 else 0,
            sharded=hosts * host_size > 2 and random.random() < 0.25,
            rank_specific_updates=random.random() < 0.2,
            tail=random.choices(list(TAILS), TAILS.values())[0],
            is_small=random.random() < 0.5,
            steps=random.randint(4, 8),
            snapshot_steps=random.choice((0, 1, 2, 3)),
            checkpoint_steps=random.choice((0, 2, 4)),
            max_restarts=random.randint(0, 1) if random.random() < 0.15 else AMPLE_RESTARTS,
            latency=random.choice((0.002, 0.02, 0.15)),
            audited=audited,
        )

    @cached_property
    def world_size(self):
        return self.hosts * self.host_size

    @property
    def effects_differ(self):
        return self.rank_specific_updates or self.tail == "is rank-specific"

    @property
    def parts(self):
        return 2 if self.sharded else 1

    def part_of(self, rank):
        return 1 + rank % 2 if self.sharded else 0

    @cached_property
    def spec(self):
        schedule = pb.Schedule(
            snapshots=bool(self.snapshot_steps),
            snapshot_steps=self.snapshot_steps,
            final_checkpoint=bool(self.checkpoint_steps),
            checkpoint_steps=self.checkpoint_steps,
            audit_auto=self.audited,
        )
        return pb.JobSpec(
            world_size=self.world_size,
            max_restarts=self.max_restarts,
            modes=MODES,
            uses_api=True,
            arrival_seconds=self.arrival_seconds,
            host_seconds=self.host_seconds,
            spares=self.spares,
            schedule=schedule,
            named_folder=True,
        )
