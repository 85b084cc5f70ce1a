"""What the controller knows about each rank."""

import enum
from dataclasses import dataclass, field

from rankguard.proto import control_pb2 as pb


class Status(enum.Enum):
    VACANT = enum.auto()
    ORDERED = enum.auto()  # a new process was ordered; whatever the old one still says is void
    BOOTING = enum.auto()  # runs the script, and has not called the resilient function
    READY = enum.auto()  # has no group, and waits for one
    WORKING = enum.auto()  # forms the group, or is in the function
    STOPPING = enum.auto()  # was told to stop, and has not reported Ready
    EXITED = enum.auto()


@dataclass
class Rank:
    number: int
    host: str
    address: str
    log: str
    status: Status = Status.VACANT
    since: float = 0.0  # of the status
    heard: float = 0.0  # when its side thread last showed life
    health: pb.Health = field(default_factory=pb.Health)
    ready: pb.Ready = field(default_factory=pb.Ready)
    steps_reported: int = 0

    def become(self, status: Status, now: float) -> None:
        self.status, self.since, self.heard = status, now, now

    def note_health(self, health: pb.Health, now: float) -> None:
        if health.beat != self.health.beat:
            self.heard = now
        self.health = health
        self.steps_reported += len(health.steps)
