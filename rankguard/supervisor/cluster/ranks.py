"""What the controller knows about each rank."""

import enum
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from rankguard.proto import control_pb2 as pb

SILENCE_SECONDS = 10.0
_SUSPENDED_SECONDS = 2.0  # between two health reports
_FROZEN_SECONDS = 1.5
_NOT_PROBED = pb.ProbeResult()


class RankStatus(enum.Enum):
    NO_PROCESS = enum.auto()  # at the job's end, its agent is about to report for it
    ORDERED = enum.auto()  # a new process was ordered; whatever the old one still says is void
    BOOTING = enum.auto()  # runs the script, and has not called the resilient function
    READY = enum.auto()  # has no group, and waits for one
    WORKING = enum.auto()  # forms the group, or is in the function
    STOPPING = enum.auto()  # was told to stop, and has not reported Ready
    EXITED = enum.auto()
    NO_HOST = enum.auto()


STATUS_OF = {
    pb.UNSTARTED: RankStatus.NO_PROCESS,
    pb.ORDERED: RankStatus.ORDERED,
    pb.BOOTING: RankStatus.BOOTING,
    pb.WORKING: RankStatus.WORKING,
    pb.STOPPING: RankStatus.STOPPING,
    pb.GONE: RankStatus.EXITED,
}


@dataclass
class Rank:
    number: int
    host: str = ""
    address: str = ""
    log: str = ""
    status: RankStatus = RankStatus.NO_PROCESS
    status_since: float = 0.0
    exit_code: int = 0

    health: pb.Health = field(default_factory=pb.Health)
    health_at: float = 0.0  # deadlines count up to this, since an agent that is held up says nothing of its ranks
    heartbeat_at: float = 0.0  # when its monitor thread last showed life
    progress_at: float = 0.0  # when it was last seen to get on or in a debugger, or its agent came back
    steps_reported: int = 0

    ready: pb.Ready = field(default_factory=pb.Ready)
    endpoint: pb.Endpoint = field(default_factory=pb.Endpoint)  # where its peers reach it, as of that report
    store_port: int = 0

    probe_result: pb.ProbeResult = field(default_factory=pb.ProbeResult)  # of its current process
    probed_at: float = 0.0
    place_since: float = 0.0  # when a probe first found it at that place

    @property
    def in_function(self) -> bool:
        return self.status in (RankStatus.WORKING, RankStatus.STOPPING)

    @property
    def in_debugger(self) -> bool:
        return self.health.in_debugger and (self.in_function or self.status is RankStatus.BOOTING)

    @property
    def seconds_without_heartbeat(self) -> float:
        return self.health_at - self.heartbeat_at

    @property
    def silent(self) -> bool:
        return self.status is RankStatus.STOPPING and self.seconds_without_heartbeat > SILENCE_SECONDS

    @property
    def frozen(self) -> bool:
        return self.seconds_without_heartbeat > _FROZEN_SECONDS

    @property
    def may_donate(self) -> bool:
        if self.status is RankStatus.READY:
            return bool(self.ready.copies)
        return self.status is RankStatus.STOPPING

    def move_to(self, hello: pb.Hello) -> None:
        self.host = hello.host
        self.address = hello.address
        name = f"{hello.log_stem or 'worker'}_{self.number}.log"
        self.log = str(PurePosixPath(hello.log_dir, name)) if hello.log_dir else "not kept"

    def set_status(self, status: RankStatus, now: float) -> None:
        self.status = status
        self.status_since = self.heartbeat_at = self.progress_at = now
        self.probe_result = _NOT_PROBED

    def note_probe_result(self, result: pb.ProbeResult, now: float) -> None:
        if result.place != self.probe_result.place:
            self.place_since = now
        self.probe_result = result
        self.probed_at = now

    def note_health(self, health: pb.Health, now: float) -> None:
        if health.heartbeat != self.health.heartbeat:
            self.heartbeat_at = now
        if now - self.health_at > _SUSPENDED_SECONDS or health.in_debugger:
            self.progress_at = now
        elif _position(health) != _position(self.health):
            self.progress_at = max(self.progress_at, self.health_at, now - health.seconds_since_progress)
        self.health = health
        self.health_at = now
        self.steps_reported += len(health.steps)


def _position(health: pb.Health) -> tuple[int, ...]:
    return health.generation, health.commit_index, health.phase, health.phase_changes
