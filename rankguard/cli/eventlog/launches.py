"""Splits a log into the launches that have appended to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from rankguard.cli.eventlog.incidents import Incident, incidents_in
from rankguard.cli.eventlog.reader import LoggedEvent
from rankguard.faults.kinds import FaultKind
from rankguard.proto.events import (
    CheckpointSavedEvent,
    Event,
    HostJoinedEvent,
    HostLeftEvent,
    JobEndedEvent,
    JobStartedEvent,
    ResumedEvent,
    SpareJoinedEvent,
    WaitingEvent,
    WarningEvent,
    WorkerStartedEvent,
)

_OF_ONE_HOST = (JobStartedEvent.NAME, WarningEvent.NAME, HostLeftEvent.NAME)  # these say nothing of how the job stands
_OF_A_START = (WaitingEvent.NAME, HostJoinedEvent.NAME, WorkerStartedEvent.NAME)


@dataclass(frozen=True)
class LaunchEnd:
    time: float
    exit_code: int | None
    reason: str
    goodput: float | None


@dataclass(frozen=True)
class Checkpoint:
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
        told = next((event.integer("world_size") or 0 for event in self.named(JobStartedEvent)), 0)
        return max(told, max(self.hosts, default=-1) + 1)

    @cached_property
    def hosts(self) -> dict[int, str]:
        """Where each rank ran last."""
        return {rank: event.text("host") for event in self.events for rank in ranks_placed_by(event)}

    @cached_property
    def incidents(self) -> list[Incident]:
        return incidents_in(self.events, self.world_size)

    @cached_property
    def resumed_at(self) -> int | None:
        """The step of the checkpoint that it began with."""
        return next((e.integer("step") for e in self.named(ResumedEvent) if e.text("source") == "checkpoint"), None)

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The last that was saved, else the one that the launch resumed from."""
        found = self.named(CheckpointSavedEvent) or [event for event in self.named(ResumedEvent) if event.text("path")]
        return Checkpoint(found[-1].time, found[-1].integer("step"), found[-1].text("path")) if found else None

    @cached_property
    def ending(self) -> LaunchEnd | None:
        """None if the job still runs, or its log was cut off. Where no controller ended it, the last host's leaving."""
        last = next((event for event in reversed(self.events) if not event.is_a(WarningEvent)), self.events[-1])
        for event in self.named(JobEndedEvent) or [last] * (last.is_a(HostLeftEvent)):
            return LaunchEnd(event.time, event.integer("exit_code"), event.text("reason"), event.number("goodput"))
        return None


def ranks_placed_by(event: LoggedEvent) -> list[int]:
    """Those that now run on the event's `host`."""
    if not event.is_a(WorkerStartedEvent, HostJoinedEvent):
        return []
    ranks = event.fields.get("ranks", [event.fields.get("rank")])
    return [rank for rank in ranks if isinstance(rank, int) and rank >= 0] if isinstance(ranks, list) else []


def launches_in(events: Sequence[LoggedEvent]) -> list[Launch]:
    """The oldest first."""
    bounds = [0, *_later_starts(events), len(events)]
    return [Launch(events[first:end]) for first, end in pairwise(bounds) if first < end]


def _later_starts(events: Sequence[LoggedEvent]) -> Iterator[int]:
    """A launcher that starts in a launch with no end may be a further host of it. What follows tells."""
    seen: set[str] = set()
    newcomer: int | None = None
    early_loss = False  # of a host, before the first group: its ranks start again in generation 0
    for index, event in enumerate(events):
        if event.is_a(JobStartedEvent) and newcomer is None and seen - {*_OF_ONE_HOST, WaitingEvent.NAME}:
            newcomer = index
        if newcomer is not None and (JobEndedEvent.NAME in seen or event.name not in _OF_ONE_HOST):
            alone = event.is_a(JobEndedEvent) and HostJoinedEvent.NAME not in seen
            afresh = not (event.generation or early_loss) and (event.name in _OF_A_START or alone)
            if afresh or JobEndedEvent.NAME in seen:
                yield newcomer
                seen, early_loss = set(), False
            newcomer = None
        seen.add(event.name)
        early_loss = not event.generation and (early_loss or event.text("kind") == FaultKind.HOST)
    if newcomer is not None and not seen & {HostJoinedEvent.NAME, SpareJoinedEvent.NAME}:
        yield newcomer
