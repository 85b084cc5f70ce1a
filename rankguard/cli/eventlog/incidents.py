"""An incident lasts from a fault until training goes on, however many more faults strike meanwhile."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rankguard.cli.eventlog.reader import LoggedEvent
from rankguard.proto.events import (
    FaultEvent,
    HostJoinedEvent,
    RecoveredEvent,
    StageEvent,
    WaitingEvent,
    WorkerStartedEvent,
)


@dataclass(frozen=True)
class Fault:
    time: float
    kind: str
    rank: int | None  # None if no culprit is known; for a lost host, its first rank
    host: str
    step: int | None
    message: str


@dataclass(frozen=True)
class LoggedRecovery:
    step: int | None
    source: str
    steps_lost: int | None  # None if the job could not count them
    seconds: float
    setup_seconds: float


@dataclass
class Incident:
    began: float
    ended: float | None = None  # None while it lasts, and if the launch ended in it
    faults: list[Fault] = field(default_factory=list)  # none if the log begins in the middle of it
    stages: dict[str, float] = field(default_factory=dict)  # seconds, summed over the attempts
    recovery: LoggedRecovery | None = None  # None with `ended` set: a script without the API was started again
    restarted: set[int] = field(default_factory=set)  # the ranks that got a new process
    waits: list[tuple[float, float | None]] = field(default_factory=list)  # from when to when a host was missing

    @property
    def loss_is_unknown(self) -> bool:
        """The job went on, and may have lost all that it had done."""
        return self.ended is not None and (self.recovery is None or self.recovery.steps_lost is None)

    def note(self, event: LoggedEvent, world_size: int) -> None:
        match event.name:
            case FaultEvent.NAME:
                kind, rank, step = event.text("kind") or "unknown", event.integer("rank"), event.integer("step")
                self.faults.append(Fault(event.time, kind, rank, event.text("host"), step, event.text("message")))
            case StageEvent.NAME:
                self.stages[event.text("name")] = self.stages.get(event.text("name"), 0.0) + event.seconds()
            case WorkerStartedEvent.NAME if (rank := event.integer("rank")) is not None:
                self.restarted.add(rank)
                if len(self.restarted) == world_size and not self.stages:  # a recovery would have had its stop by now
                    self.ended = event.time
            case WaitingEvent.NAME:
                self.waits.append((event.time, None))
            case HostJoinedEvent.NAME if missing := [
                index for index, (_, until) in enumerate(self.waits) if until is None
            ]:
                self.waits[missing[0]] = self.waits[missing[0]][0], event.time
            case RecoveredEvent.NAME:
                step, lost = event.integer("step"), event.integer("steps_lost")
                lost = None if lost is None else max(0, lost)
                seconds, setup = min(event.seconds(), event.time), event.seconds("setup_seconds")
                self.recovery = LoggedRecovery(step, event.text("source"), lost, seconds, setup)
                self.began, self.ended = event.time - seconds, event.time  # a culprit is named only after the stop


def incidents_in(events: Iterable[LoggedEvent], world_size: int) -> list[Incident]:
    incidents: list[Incident] = []
    for event in events:
        if not incidents or incidents[-1].ended is not None:
            if not event.is_a(FaultEvent, StageEvent, RecoveredEvent):
                continue
            if event.is_a(FaultEvent) or not incidents or incidents[-1].recovery:
                incidents.append(Incident(event.time))
            incidents[-1].ended = None
        incidents[-1].note(event, world_size)
    return incidents
