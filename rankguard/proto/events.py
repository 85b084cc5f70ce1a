"""The events of events.jsonl, a type for each. docs/operating.md says what they mean.

The log is a stored format: `NAME` and the names of the fields are written to it as they stand here, so none may be
renamed. A field that is None is written as null, unless it has a default: then it is left out.
"""

import json
from dataclasses import MISSING, dataclass, fields
from typing import ClassVar, Self

from rankguard.proto import control_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class Event:
    NAME: ClassVar[str]

    def notice(self, sentence: str) -> pb.Notice:
        """The message that carries it to the logs. The sentence is for the console, and may be empty."""
        stored = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is MISSING:
                stored[field.name] = value
        return pb.Notice(event=self.NAME, sentence=sentence, fields_json=json.dumps(stored))

    @classmethod
    def from_notice(cls, notice: pb.Notice) -> Self:
        """For a notice that this program has made. cli/eventlog reads logs, which may hold anything."""
        return cls(**json.loads(notice.fields_json))


@dataclass(frozen=True, kw_only=True)
class JobStartedEvent(Event):
    NAME = "job_started"
    script: str
    world_size: int
    modes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class HostJoinedEvent(Event):
    NAME = "host_joined"
    host: str
    address: str
    node: int
    ranks: list[int]


@dataclass(frozen=True, kw_only=True)
class SpareJoinedEvent(Event):
    NAME = "spare_joined"
    host: str
    address: str


@dataclass(frozen=True, kw_only=True)
class WaitingEvent(Event):
    NAME = "waiting"
    message: str
    node: int | None = None
    ranks: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerStartedEvent(Event):
    NAME = "worker_started"
    rank: int
    host: str
    pid: int


@dataclass(frozen=True, kw_only=True)
class ProgressEvent(Event):
    NAME = "progress"
    step: int
    step_seconds: float
    loss: float | None
    goodput: float | None


@dataclass(frozen=True, kw_only=True)
class FaultEvent(Event):
    NAME = "fault"
    kind: str
    rank: int | None
    host: str | None
    step: int | None
    message: str


@dataclass(frozen=True, kw_only=True)
class StageEvent(Event):
    NAME = "stage"
    name: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class RecoveredEvent(Event):
    NAME = "recovered"
    step: int | None
    source: str
    steps_lost: int | None
    seconds: float
    setup_seconds: float
    exact: bool
    inexact: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class SpikeEvent(Event):
    NAME = "spike"
    rank: int
    step: int
    message: str


@dataclass(frozen=True, kw_only=True)
class BatchSkippedEvent(Event):
    NAME = "batch_skipped"
    step: int


@dataclass(frozen=True, kw_only=True)
class StragglerEvent(Event):
    NAME = "straggler"
    rank: int
    host: str
    step: int
    slowdown: float
    own_seconds: float
    usual_seconds: float


@dataclass(frozen=True, kw_only=True)
class HostRetiredEvent(Event):
    NAME = "host_retired"
    host: str
    node: int
    message: str


@dataclass(frozen=True, kw_only=True)
class HostLeftEvent(Event):
    NAME = "host_left"
    host: str
    exit_code: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class ControllerRestartedEvent(Event):
    NAME = "controller_restarted"
    hosts: int


@dataclass(frozen=True, kw_only=True)
class CheckpointSavedEvent(Event):
    NAME = "checkpoint_saved"
    step: int
    path: str
    bytes: int
    linked_bytes: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class CheckpointFailedEvent(Event):
    NAME = "checkpoint_failed"
    step: int
    message: str


@dataclass(frozen=True, kw_only=True)
class AdviceEvent(Event):
    NAME = "advice"
    checkpoint_every: int
    seconds: float
    save_seconds: float
    faults: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class RequestedEvent(Event):
    NAME = "requested"
    command: str
    by: str


@dataclass(frozen=True, kw_only=True)
class PausedEvent(Event):
    NAME = "paused"
    step: int


@dataclass(frozen=True, kw_only=True)
class ResumedEvent(Event):
    NAME = "resumed"
    step: int
    source: str
    path: str | None = None


@dataclass(frozen=True, kw_only=True)
class ResumedInexactEvent(Event):
    NAME = "resumed_inexact"
    step: int
    inexact: list[str]


@dataclass(frozen=True, kw_only=True)
class InfoEvent(Event):
    NAME = "info"
    message: str


@dataclass(frozen=True, kw_only=True)
class WarningEvent(Event):
    NAME = "warning"
    message: str
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class JobEndedEvent(Event):
    NAME = "job_ended"
    exit_code: int
    reason: str
    goodput: float | None
    steps_reported: int | None = None
    inexact: list[str] | None = None
