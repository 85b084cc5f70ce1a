"""Where the wall-clock time went. Each moment has one use, and is charged to at most one incident."""

import enum
import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rankguard.cli.eventlog.incidents import LoggedIncident
from rankguard.cli.eventlog.launches import Launch
from rankguard.cli.report.step_timeline import StepTime, StepTimeline
from rankguard.faults.kinds import TRAITS
from rankguard.proto.events import JobStartedEvent, PausedEvent, ProgressEvent, ResumedEvent, WorkerStartedEvent

_FOUND_BY_TIMEOUT = {kind for kind, traits in TRAITS.items() if traits.found_by_timeout}


class TimeUse(enum.IntEnum):
    """Where two spans overlap, the use that is listed later wins."""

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


class TimeSpan(NamedTuple):
    began: float
    ended: float
    use: TimeUse
    incident: int | None = None  # its index, over all launches


def time_spans(launches: Sequence[Launch]) -> list[TimeSpan]:
    """In order, with no gap and no overlap."""
    began = launches[0].began
    ended = max(launch.last_heard for launch in launches)
    spans = [TimeSpan(began, ended, TimeUse.TRAINING)]
    spans += (TimeSpan(earlier.last_heard, later.began, TimeUse.BETWEEN) for earlier, later in pairwise(launches))
    has_steps = any(launch.named(ProgressEvent) for launch in launches)
    timeline = StepTimeline()
    index = 0  # of this launch's first incident
    fatal_incident = None  # the one that ended the launch before
    for launch in launches:
        resumed_at = launch.resumed_at
        if resumed_at is None:
            # The script may have loaded a checkpoint of its own, so nothing is known to be lost.
            timeline = StepTimeline()
        elif (lost_since := timeline.go_back_to(resumed_at)) is not None:
            spans.append(TimeSpan(lost_since, launch.began, TimeUse.REDONE, fatal_incident))
        start = StepTime(_start_of_training(launch, has_steps), resumed_at or 0)
        timeline.add(start)
        spans += _incident_costs(launch, timeline, index)
        spans += _start_pauses_and_end(launch, start.time)
        index += len(launch.incidents)
        fatal_incident = index - 1 if launch.incidents and launch.incidents[-1].ended is None else None
    return list(_resolve_overlaps(spans, began, ended))


def _start_of_training(launch: Launch, has_steps: bool) -> float:
    """No event records it, so it is estimated from the first `progress` event."""
    starts = [event.time for event in launch.named(WorkerStartedEvent) if not event.generation]
    ready = max(starts, default=launch.began)
    if progress := launch.named(ProgressEvent):
        first = progress[0]
        steps = (first.integer("step") or 0) - (launch.resumed_at or 0)
        return max(ready, first.time - steps * first.seconds("step_seconds"))
    never_trained = has_steps and launch.ending and launch.ending.goodput is None
    never_ran = launch.named(JobStartedEvent) and not (starts or launch.generation or launch.checkpoint)
    return launch.last_heard if never_trained or never_ran else ready


def _start_pauses_and_end(launch: Launch, start_of_training: float) -> Iterator[TimeSpan]:
    yield TimeSpan(launch.began, start_of_training, TimeUse.STARTING)
    if launch.ending:
        progress = launch.named(ProgressEvent)
        yield TimeSpan(progress[-1].time if progress else launch.ending.time, launch.last_heard, TimeUse.ENDING)
    paused_since = None
    for event in launch.events:
        if event.is_a(PausedEvent) and paused_since is None:
            paused_since = event.time
        elif event.is_a(ResumedEvent) and paused_since is not None:
            yield TimeSpan(paused_since, event.time, TimeUse.PAUSED)
            paused_since = None
    if paused_since is not None:
        yield TimeSpan(paused_since, launch.last_heard, TimeUse.PAUSED)


def _incident_costs(launch: Launch, timeline: StepTimeline, first_index: int) -> Iterator[TimeSpan]:
    points = deque(
        StepTime(event.time, step, event.seconds("step_seconds"))
        for event in launch.events
        if (event.is_a(ProgressEvent, PausedEvent) or (event.is_a(ResumedEvent) and event.text("source") == "pause"))
        and (step := event.integer("step")) is not None
    )
    for index, incident in enumerate(launch.incidents, first_index):
        ended = launch.last_heard if incident.ended is None else incident.ended
        while points and points[0].time <= ended:
            timeline.add(points.popleft())
        use = TimeUse.ENDING if launch.ending and not incident.ended else TimeUse.RECOVERY
        yield TimeSpan(incident.began, ended, use, index)
        yield from (TimeSpan(since, until or ended, TimeUse.WAITING, index) for since, until in incident.waits)
        yield from _stall_and_loss(incident, timeline, index)
        if incident.loss_is_unknown:
            yield TimeSpan(launch.began, incident.began, TimeUse.UNCERTAIN)
    for point in points:
        timeline.add(point)


def _stall_and_loss(incident: LoggedIncident, timeline: StepTimeline, index: int) -> Iterator[TimeSpan]:
    stalled_at = incident.began
    if incident.faults:
        fault = incident.faults[0]
        if fault.kind in _FOUND_BY_TIMEOUT and fault.step and (arrival := timeline.arrival_at(fault.step)):
            stalled_at = min(arrival, stalled_at)
            yield TimeSpan(stalled_at, incident.began, TimeUse.UNNOTICED, index)
    if (recovery := incident.recovery) and recovery.step is not None and incident.ended is not None:
        timeline.add(StepTime(stalled_at, recovery.step + (recovery.steps_lost or 0)))
        if recovery.steps_lost and (lost_since := timeline.go_back_to(recovery.step)) is not None:
            yield TimeSpan(lost_since, incident.began, TimeUse.REDONE, index)
        timeline.add(StepTime(incident.ended, recovery.step))


def _resolve_overlaps(spans: Iterable[TimeSpan], began: float, ended: float) -> Iterator[TimeSpan]:
    """Of spans with the same use the first wins, so steps that are lost twice are charged to the first loss."""
    upcoming = deque(sorted(enumerate(spans), key=lambda numbered: numbered[1].began))
    edges = sorted({min(max(time, began), ended) for _, span in upcoming for time in (span.began, span.ended)})
    active: list[tuple[int, int, TimeSpan]] = []  # a heap, with the winner on top
    current = None
    for left, right in pairwise(edges):
        while upcoming and upcoming[0][1].began <= left:
            order, span = upcoming.popleft()
            heapq.heappush(active, (-span.use, order, span))
        while active[0][-1].ended <= left:
            heapq.heappop(active)
        winner = active[0][-1]
        if current and (current.use, current.incident) == (winner.use, winner.incident):
            current = current._replace(ended=right)
            continue
        if current:
            yield current
        current = winner._replace(began=left, ended=right)
    if current:
        yield current
