"""What `rankguard status` knows of a job. `--json` prints it as it is, so its names are public."""

from dataclasses import dataclass, field


@dataclass
class Checkpoint:
    step: int | None
    path: str
    time: float | None  # None if an earlier launch saved it


@dataclass
class Incident:
    time: float
    kind: str  # this and the next four are of its first fault
    rank: int | None
    host: str
    step: int | None
    message: str
    faults: int
    source: str | None  # None until it is mended
    seconds: float | None
    steps_lost: int | None


@dataclass
class Group:
    """Ranks that stand alike."""

    state: str | None
    unusual: str | None
    ranks: list[int]


@dataclass
class Rank:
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
class Stack:
    ranks: list[int]
    place: str
    stack: str


@dataclass
class JobStatus:
    state: str
    detail: str
    live: bool  # the controller has told it
    time: float  # of that, or of the log's last event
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
    controller_restarts: int = 0
    checkpoint: Checkpoint | None = None
    failed_checkpoint_step: int | None = None  # if the last attempt failed
    hosts: dict[str, int] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    stacks: list[Stack] | None = None
