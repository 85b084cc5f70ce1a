"""Where the wall-clock time went: each moment has one use, and at most one incident to answer for it."""

import enum
import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rankguard.cli.eventlog.incidents import Incident
from rankguard.cli.eventlog.launches import Launch
from rankguard.cli.report.step_timeline import StepTime, StepTimeline
from rankguard.faults.kinds import TRAITS
from rankguard.proto.events import JobStartedEvent, PausedEvent, ProgressEvent, ResumedEvent, WorkerStartedEvent

_FOUND_BY_TIMEOUT = {kind for kind, traits in TRAITS.items() if traits.found_by_timeout}


class Use(enum.IntEnum):
    """Of two that claim a moment, the later one here has it."""

    TRAINING = enum.auto()
    UNCERTAIN = enum.auto()
    REDONE = enum.auto()
    BETWEEN = enum.auto()
    STARTING = enum.auto()
    ENDING = enum.auto()
    PAUSED = enum.auto()
    UNNOTICED = enum.auto()
    RECOVERY = enum.auto()
    WAITING = enum.auto()


class Span(NamedTuple):
    began: float
    ended: float
    use: Use
    incident: int | None = None  # its index, over all launches


def account_for(launches: Sequence[Launch]) -> list[Span]:
    """In order, with no gap and no overlap."""
    began, ended = launches[0].began, max(launch.last_heard for launch in launches)
    claims = [Span(began, ended, Use.TRAINING)]
    claims += (Span(earlier.last_heard, later.began, Use.BETWEEN) for earlier, later in pairwise(launches))
    tells_steps = any(launch.named(ProgressEvent) for launch in launches)
    timeline, index, fatal = StepTimeline(), 0, None
    for launch in launches:
        resumed_at = launch.resumed_at
        if resumed_at is None:
            timeline = (
                StepTimeline()
            )  # the script may have loaded a checkpoint of its own, so nothing is known to be lost
        elif (lost_since := timeline.go_back_to(resumed_at)) is not None:
            claims.append(Span(lost_since, launch.began, Use.REDONE, fatal))
        start = StepTime(_start_of_training(launch, tells_steps), resumed_at or 0)
        timeline.note(start)
        claims += _costs_of(launch, timeline, index)
        claims += _course_of(launch, start.time)
        index += len(launch.incidents)
        fatal = index - 1 if launch.incidents and launch.incidents[-1].ended is None else None
    return list(_settle(claims, began, ended))


def _start_of_training(launch: Launch, tells_steps: bool) -> float:
    """No event commit indices it, so it is reckoned back from the first steps."""
    starts = [event.time for event in launch.named(WorkerStartedEvent) if not event.generation]
    ready = max(starts, default=launch.began)
    for first in launch.named(ProgressEvent)[:1]:
        steps = (first.integer("step") or 0) - (launch.resumed_at or 0)
        return max(ready, first.time - steps * first.seconds("step_seconds"))
    never_trained = tells_steps and launch.ending and launch.ending.goodput is None
    never_ran = launch.named(JobStartedEvent) and not (starts or launch.generation or launch.checkpoint)
    return launch.last_heard if never_trained or never_ran else ready


def _course_of(launch: Launch, start_of_training: float) -> Iterator[Span]:
    yield Span(launch.began, start_of_training, Use.STARTING)
    if launch.ending:
        last_step = next((event.time for event in launch.named(ProgressEvent)[-1:]), launch.ending.time)
        yield Span(last_step, launch.last_heard, Use.ENDING)
    paused_since = None
    for event in launch.events:
        if event.is_a(PausedEvent) and paused_since is None:
            paused_since = event.time
        elif event.is_a(ResumedEvent) and paused_since is not None:
            yield Span(paused_since, event.time, Use.PAUSED)
            paused_since = None
    if paused_since is not None:
        yield Span(paused_since, launch.last_heard, Use.PAUSED)


def _costs_of(launch: Launch, timeline: StepTimeline, first_index: int) -> Iterator[Span]:
    probe_results = deque(
        StepTime(event.time, step, event.seconds("step_seconds"))
        for event in launch.events
        if (event.is_a(ProgressEvent, PausedEvent) or (event.is_a(ResumedEvent) and event.text("source") == "pause"))
        and (step := event.integer("step")) is not None
    )
    for index, incident in enumerate(launch.incidents, first_index):
        ended = launch.last_heard if incident.ended is None else incident.ended
        while probe_results and probe_results[0].time <= ended:
            timeline.note(probe_results.popleft())
        yield Span(incident.began, ended, Use.ENDING if launch.ending and not incident.ended else Use.RECOVERY, index)
        yield from (Span(since, until or ended, Use.WAITING, index) for since, until in incident.waits)
        yield from _stall_and_loss(incident, timeline, index)
        if incident.loss_is_unknown:
            yield Span(launch.began, incident.began, Use.UNCERTAIN)
    for sighting in probe_results:
        timeline.note(sighting)


def _stall_and_loss(incident: Incident, timeline: StepTimeline, index: int) -> Iterator[Span]:
    stood_still = incident.began
    for fault in incident.faults[:1]:
        if fault.kind in _FOUND_BY_TIMEOUT and fault.step and (arrival := timeline.arrival_at(fault.step)):
            stood_still = min(arrival, stood_still)
            yield Span(stood_still, incident.began, Use.UNNOTICED, index)
    if (recovery := incident.recovery) and recovery.step is not None and incident.ended is not None:
        timeline.note(StepTime(stood_still, recovery.step + (recovery.steps_lost or 0)))
        if recovery.steps_lost and (lost_since := timeline.go_back_to(recovery.step)) is not None:
            yield Span(lost_since, incident.began, Use.REDONE, index)
        timeline.note(StepTime(incident.ended, recovery.step))


def _settle(claims: Iterable[Span], began: float, ended: float) -> Iterator[Span]:
    """Of equal claims the first one made wins, so steps that are lost twice count against the first loss."""
    ranked = sorted(((-claim.use, order, claim) for order, claim in enumerate(claims)), key=lambda at: at[2].began)
    edges = sorted({min(max(time, began), ended) for *_, claim in ranked for time in claim[:2]})
    coming, holder = deque(ranked), None
    active: list[tuple[int, int, Span]] = []
    for left, right in pairwise(edges):
        while coming and coming[0][2].began <= left:
            heapq.heappush(active, coming.popleft())
        while active[0][2].ended <= left:
            heapq.heappop(active)
        span = active[0][2]._replace(began=left, ended=right)
        if holder and holder[2:] == span[2:]:
            span = span._replace(began=holder.began)
        elif holder:
            yield holder
        holder = span
    if holder:
        yield holder
