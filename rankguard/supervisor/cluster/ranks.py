"""What the controller knows about each rank."""

import enum
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from rankguard.proto import control_pb2 as pb

SILENCE_SECONDS = 10.0
_AWAY_SECONDS = 2.0
_FROZEN_SECONDS = 1.5
_UNSEEN = pb.ProbeResult()


class Status(enum.Enum):
    VACANT = enum.auto()  # has no process; at the job's end, its agent is about to report for it
    ORDERED = enum.auto()  # a new process was ordered; whatever the old one still says is void
    BOOTING = enum.auto()  # runs the script, and has not called the resilient function
    READY = enum.auto()  # has no group, and waits for one
    WORKING = enum.auto()  # forms the group, or is in the function
    STOPPING = enum.auto()  # was told to stop, and has not reported Ready
    EXITED = enum.auto()
    ABSENT = enum.auto()  # has no host


STATUS_OF = {
    pb.UNSTARTED: Status.VACANT,
    pb.ORDERED: Status.ORDERED,
    pb.BOOTING: Status.BOOTING,
    pb.WORKING: Status.WORKING,
    pb.STOPPING: Status.STOPPING,
    pb.GONE: Status.EXITED,
}


@dataclass
class Rank:
    number: int
    host: str = ""
    address: str = ""
    log: str = ""
    status: Status = Status.VACANT
    since: float = 0.0  # of the status
    heard: float = 0.0  # when its monitor thread last showed life
    looked: float = 0.0  # when its agent last looked; an agent that is held up says nothing about its ranks
    health: pb.Health = field(default_factory=pb.Health)
    ready: pb.Ready = field(default_factory=pb.Ready)
    endpoint: pb.Endpoint = field(default_factory=pb.Endpoint)  # where its peers reach it, as of that report
    store_port: int = 0
    steps_reported: int = 0
    moved: float = 0.0  # when it was last seen to get on, or its agent came back from a suspension
    exit_code: int = 0
    probe_result: pb.ProbeResult = field(default_factory=pb.ProbeResult)  # of its current process
    sighted: float = 0.0
    placed: float = 0.0  # when it was first seen at the sighting's place

    def move_to(self, hello: pb.Hello) -> None:
        log = PurePosixPath(hello.log_dir, f"{hello.log_stem or 'worker'}_{self.number}.log")
        self.host, self.address, self.log = hello.host, hello.address, str(log) if hello.log_dir else "not kept"

    def become(self, status: Status, now: float) -> None:
        self.status, self.since, self.heard, self.moved = status, now, now, now
        self.probe_result = _UNSEEN

    def note_probe_result(self, probe_result: pb.ProbeResult, now: float) -> None:
        if probe_result.place != self.probe_result.place:
            self.placed = now
        self.probe_result, self.sighted = probe_result, now

    @property
    def silent(self) -> bool:
        return self.status is Status.STOPPING and self.looked - self.heard > SILENCE_SECONDS

    @property
    def frozen(self) -> bool:
        """Its monitor thread has just missed many beats."""
        return self.looked - self.heard > _FROZEN_SECONDS

    @property
    def may_donate(self) -> bool:
        return bool(self.ready.copies) if self.status is Status.READY else self.status is Status.STOPPING

    def note_health(self, health: pb.Health, now: float) -> None:
        if health.heartbeat != self.health.heartbeat:
            self.heard = now
        if _position(health) != _position(self.health) or now - self.looked > _AWAY_SECONDS:
            self.moved = now
        self.health, self.looked = health, now
        self.steps_reported += len(health.steps)


def _position(health: pb.Health) -> tuple[int, ...]:
    return health.generation, health.commit_index, health.phase, health.phase_changes
