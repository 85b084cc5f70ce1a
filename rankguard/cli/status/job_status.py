"""What `rankguard status` knows of a job. `--json` prints it as it is, so the names of the fields are public."""

from dataclasses import dataclass, field


@dataclass
class CheckpointStatus:
    step: int | None
    path: str
    time: float | None  # None if an earlier launch saved it


@dataclass
class IncidentStatus:
    time: float
    kind: str  # this and the next four are of its first fault
    rank: int | None
    host: str
    step: int | None
    message: str
    faults: int
    source: str | None  # None until the job has recovered
    seconds: float | None
    steps_lost: int | None
    exact: bool | None  # None also where that is not known
    inexact: list[str]


@dataclass
class GroupStatus:
    """Ranks that are in the same state."""

    state: str | None
    unusual: str | None
    ranks: list[int]


@dataclass
class RankDetails:
    rank: int
    host: str
    state: str | None
    unusual: str | None
    faults: int
    step: int | None = None
    phase: str | None = None
    busy: float | None = None
    slowdown: float | None = None


@dataclass
class StackStatus:
    ranks: list[int]
    place: str
    stack: str


@dataclass
class JobStatus:
    state: str
    detail: str
    live: bool  # it comes from the controller, and not from the log
    time: float  # of the controller's answer, or of the log's last event
    task: str
    world_size: int
    generation: int
    exit_code: int | None = None
    step: int | None = None
    step_time: float | None = None  # when the last one was done
    step_seconds: float | None = None
    loss: float | None = None
    goodput: float | None = None
    training_seconds: float | None = None
    lost_seconds: float | None = None
    faults: dict[str, int] = field(default_factory=dict)
    recovery_seconds: float = 0.0
    steps_lost: int | None = 0
    inexact: list[str] = field(default_factory=list)  # what a recovery or the resumption did not bring back
    controller_restarts: int = 0
    checkpoint: CheckpointStatus | None = None
    failed_checkpoint_step: int | None = None  # if the last attempt failed
    hosts: dict[str, int] = field(default_factory=dict)
    incidents: list[IncidentStatus] = field(default_factory=list)
    groups: list[GroupStatus] = field(default_factory=list)
    ranks: list[RankDetails] = field(default_factory=list)
    stacks: list[StackStatus] | None = None
