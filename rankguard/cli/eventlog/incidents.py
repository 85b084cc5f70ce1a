"""Groups events into incidents. One lasts from a fault until training goes on, with any further faults meanwhile."""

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
class LoggedFault:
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
    exact: bool | None  # None in the log of a release that did not tell
    inexact: list[str]


@dataclass
class LoggedIncident:
    began: float
    ended: float | None = None  # None while it lasts, and if the launch ended in it
    faults: list[LoggedFault] = field(default_factory=list)  # none if the log begins in the middle of it
    stages: dict[str, float] = field(default_factory=dict)  # seconds, summed over the attempts
    recovery: LoggedRecovery | None = None  # None with `ended` set: a script without the API was started again
    restarted: set[int] = field(default_factory=set)  # the ranks that got a new process
    waits: list[tuple[float, float | None]] = field(default_factory=list)  # from when to when a host was missing

    @property
    def loss_is_unknown(self) -> bool:
        """The job went on, and may have lost all that it had done."""
        return self.ended is not None and (self.recovery is None or self.recovery.steps_lost is None)

    def add(self, event: LoggedEvent, world_size: int) -> None:
        match event.name:
            case FaultEvent.NAME:
                self.faults.append(_fault_in(event))
            case StageEvent.NAME:
                name = event.text("name")
                self.stages[name] = self.stages.get(name, 0.0) + event.seconds()
            case WorkerStartedEvent.NAME if (rank := event.integer("rank")) is not None:
                self.restarted.add(rank)
                if len(self.restarted) == world_size and not self.stages:  # a recovery would have had its stop by now
                    self.ended = event.time
            case WaitingEvent.NAME:
                self.waits.append((event.time, None))
            case HostJoinedEvent.NAME:
                self._end_oldest_wait(event.time)
            case RecoveredEvent.NAME:
                self.recovery = _recovery_in(event)
                self.began = event.time - self.recovery.seconds  # the fault's own event comes only after the stop
                self.ended = event.time

    def _end_oldest_wait(self, time: float) -> None:
        for index, (since, until) in enumerate(self.waits):
            if until is None:
                self.waits[index] = since, time
                return


def incidents_in(events: Iterable[LoggedEvent], world_size: int) -> list[LoggedIncident]:
    incidents: list[LoggedIncident] = []
    for event in events:
        if not incidents or incidents[-1].ended is not None:
            if not event.is_a(FaultEvent, StageEvent, RecoveredEvent):
                continue
            if event.is_a(FaultEvent) or not incidents or incidents[-1].recovery:
                incidents.append(LoggedIncident(event.time))
            incidents[-1].ended = None
        incidents[-1].add(event, world_size)
    return incidents


def _fault_in(event: LoggedEvent) -> LoggedFault:
    return LoggedFault(
        time=event.time,
        kind=event.text("kind") or "unknown",
        rank=event.integer("rank"),
        host=event.text("host"),
        step=event.integer("step"),
        message=event.text("message"),
    )


def _recovery_in(event: LoggedEvent) -> LoggedRecovery:
    steps_lost = event.integer("steps_lost")
    return LoggedRecovery(
        step=event.integer("step"),
        source=event.text("source"),
        steps_lost=None if steps_lost is None else max(0, steps_lost),
        seconds=min(event.seconds(), event.time),
        setup_seconds=event.seconds("setup_seconds"),
        exact=event.flag("exact"),
        inexact=event.texts("inexact"),
    )
