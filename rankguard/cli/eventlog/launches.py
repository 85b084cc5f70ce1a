"""Splits a log into the launches that have appended to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from rankguard.cli.eventlog.incidents import LoggedIncident, incidents_in
from rankguard.cli.eventlog.reader import LoggedEvent
from rankguard.faults.kinds import FaultKind
from rankguard.proto.constants import RESUMABLE, SIGNALLED
from rankguard.proto.events import (
    CheckpointSavedEvent,
    Event,
    HostJoinedEvent,
    HostLeftEvent,
    JobEndedEvent,
    JobStartedEvent,
    RecoveredEvent,
    ResumedEvent,
    ResumedInexactEvent,
    SpareJoinedEvent,
    WaitingEvent,
    WarningEvent,
    WorkerStartedEvent,
)

_HOST_EVENTS = (JobStartedEvent.NAME, WarningEvent.NAME, HostLeftEvent.NAME)  # these say nothing of how the job stands
_START_EVENTS = (WaitingEvent.NAME, HostJoinedEvent.NAME, WorkerStartedEvent.NAME)


@dataclass(frozen=True)
class LaunchEnd:
    time: float
    exit_code: int | None
    reason: str
    goodput: float | None

    @property
    def state(self) -> str:
        """As `rankguard status` names it."""
        if self.exit_code == 0:
            return "finished"
        if self.exit_code == RESUMABLE:
            return "stopped"
        if self.exit_code is not None and self.exit_code > SIGNALLED:
            return "interrupted"
        return "failed"


@dataclass(frozen=True)
class LoggedCheckpoint:
    time: float
    step: int | None
    path: str


class Launch:
    def __init__(self, events: Sequence[LoggedEvent]) -> None:
        self.events = events
        self._by_name: dict[str, list[LoggedEvent]] = defaultdict(list)
        for event in events:
            self._by_name[event.name].append(event)
        self.began = events[0].time
        self.last_heard = max(event.time for event in events)
        self.generation = max(event.generation for event in events)
        self.script = next((event.text("script") for event in self.named(JobStartedEvent)), "")

    def named(self, event_type: type[Event]) -> Sequence[LoggedEvent]:
        return self._by_name.get(event_type.NAME, ())

    @cached_property
    def world_size(self) -> int:
        stated = next((event.integer("world_size") or 0 for event in self.named(JobStartedEvent)), 0)
        return max(stated, max(self.hosts, default=-1) + 1)

    @cached_property
    def hosts(self) -> dict[int, str]:
        """Where each rank ran last."""
        return {rank: event.text("host") for event in self.events for rank in ranks_placed_by(event)}

    @cached_property
    def incidents(self) -> list[LoggedIncident]:
        return incidents_in(self.events, self.world_size)

    @cached_property
    def inexact(self) -> list[str]:
        """What some recovery, or the resumption from a checkpoint, did not bring back."""
        events = (*self.named(RecoveredEvent), *self.named(ResumedInexactEvent))
        return sorted({name for event in events for name in event.texts("inexact")})

    @cached_property
    def resumed_at(self) -> int | None:
        """The step of the checkpoint that it began with."""
        return next((e.integer("step") for e in self.named(ResumedEvent) if e.text("source") == "checkpoint"), None)

    @cached_property
    def checkpoint(self) -> LoggedCheckpoint | None:
        """The last that was saved, else the one that the launch resumed from."""
        found = self.named(CheckpointSavedEvent) or [event for event in self.named(ResumedEvent) if event.text("path")]
        return LoggedCheckpoint(found[-1].time, found[-1].integer("step"), found[-1].text("path")) if found else None

    @cached_property
    def ending(self) -> LaunchEnd | None:
        """None if the job still runs, or its log was cut off. With no `job_ended`, the last host's exit counts."""
        last = next((event for event in reversed(self.events) if not event.is_a(WarningEvent)), self.events[-1])
        end = next(iter(self.named(JobEndedEvent)), last)
        if not end.is_a(JobEndedEvent, HostLeftEvent):
            return None
        return LaunchEnd(end.time, end.integer("exit_code"), end.text("reason"), end.number("goodput"))


def ranks_placed_by(event: LoggedEvent) -> list[int]:
    """The ranks that run on the event's `host` from now on."""
    if not event.is_a(WorkerStartedEvent, HostJoinedEvent):
        return []
    ranks = event.fields.get("ranks", [event.fields.get("rank")])
    return [rank for rank in ranks if isinstance(rank, int) and rank >= 0] if isinstance(ranks, list) else []


def launches_in(events: Sequence[LoggedEvent]) -> list[Launch]:
    """The oldest first."""
    bounds = [0, *_later_starts(events), len(events)]
    return [Launch(events[first:end]) for first, end in pairwise(bounds) if first < end]


def _later_starts(events: Sequence[LoggedEvent]) -> Iterator[int]:
    """The index at which each launch but the first begins.

    A `job_started` in a launch that has no end may also come from a further host of that launch. It is only a candidate
    until the events after it show which.
    """
    seen: set[str] = set()
    candidate: int | None = None
    host_lost_early = False  # before the first group formed, so its ranks start again in generation 0
    for index, event in enumerate(events):
        if event.is_a(JobStartedEvent) and candidate is None and seen - {*_HOST_EVENTS, WaitingEvent.NAME}:
            candidate = index
        if candidate is not None and (JobEndedEvent.NAME in seen or event.name not in _HOST_EVENTS):
            ended_without_hosts = event.is_a(JobEndedEvent) and HostJoinedEvent.NAME not in seen
            starts_anew = not (event.generation or host_lost_early) and (
                event.name in _START_EVENTS or ended_without_hosts
            )
            if starts_anew or JobEndedEvent.NAME in seen:
                yield candidate
                seen = set()
                host_lost_early = False
            candidate = None
        seen.add(event.name)
        host_lost_early = not event.generation and (host_lost_early or event.text("kind") == FaultKind.HOST)
    if candidate is not None and not seen & {HostJoinedEvent.NAME, SpareJoinedEvent.NAME}:
        yield candidate
