"""The picture that a log gives of its last launch."""

from collections import Counter
from itertools import islice

from rankguard.cli.eventlog import incidents
from rankguard.cli.eventlog.launches import Launch
from rankguard.cli.status.job_status import Checkpoint, Group, Incident, JobStatus, Rank
from rankguard.faults.kinds import FaultKind
from rankguard.proto.constants import RESUMABLE, SIGNALLED
from rankguard.proto.events import (
    CheckpointFailedEvent,
    CheckpointSavedEvent,
    ControllerRestartedEvent,
    FaultEvent,
    JobEndedEvent,
    PausedEvent,
    ProgressEvent,
    RecoveredEvent,
    ResumedEvent,
    StragglerEvent,
    WaitingEvent,
)

UNDECIDED = ("joining", "unreachable")  # the states of a job that still has a launcher
_INCIDENTS = 8
_NO_END = "its log has no end, and no launcher holds the folder"


def from_launch(launch: Launch, most_ranks: int, unanswered: str | None) -> JobStatus:
    """`unanswered` says why the controller was not heard, if a launcher still runs."""
    faults = [fault for incident in launch.incidents for fault in incident.faults]
    recoveries = [incident.recovery for incident in launch.incidents if incident.recovery]
    state, detail = _state_of(launch, unanswered)
    status = JobStatus(
        state=state,
        detail=detail,
        live=False,
        time=launch.last_heard,
        task=launch.script,
        world_size=launch.world_size,
        generation=launch.generation,
        step=_step(launch),
        faults=dict(sorted(Counter(fault.kind for fault in faults).items())),
        recovery_seconds=sum(recovery.seconds for recovery in recoveries),
        steps_lost=sum(recovery.steps_lost or 0 for recovery in recoveries),
        controller_restarts=len(launch.named(ControllerRestartedEvent)),
        incidents=[_incident(incident) for incident in launch.incidents[-_INCIDENTS:] if incident.faults],
    )
    unprotected = any(recovery.step and recovery.steps_lost is None for recovery in recoveries)
    if faults and (status.step is None or unprotected):
        status.steps_lost = None
    for last in launch.named(ProgressEvent)[-1:]:
        status.step_time, status.step_seconds = last.time, last.seconds("step_seconds")
        status.loss, status.goodput = last.number("loss"), last.number("goodput")
    if ending := launch.ending if state not in UNDECIDED else None:
        status.exit_code = ending.exit_code
        status.goodput = status.goodput if ending.goodput is None else ending.goodput
    if unprotected:
        status.goodput = None
    if saved := launch.checkpoint:
        status.checkpoint = Checkpoint(
            saved.step, saved.path, saved.time if launch.named(CheckpointSavedEvent) else None
        )
    for failed in launch.named(CheckpointFailedEvent)[-1:]:
        status.failed_checkpoint_step = None if saved and saved.time > failed.time else failed.integer("step")
    _add_ranks(status, launch, Counter(fault.rank for fault in faults if fault.kind != FaultKind.HOST), most_ranks)
    return status


def _state_of(launch: Launch, unanswered: str | None) -> tuple[str, str]:
    # Hosts may share a folder, so one that has left need not have been the last.
    if launch.ending and (unanswered is None or launch.named(JobEndedEvent)):
        code = launch.ending.exit_code
        other = "interrupted" if code and code > SIGNALLED else "failed"
        return "finished" if code == 0 else "stopped" if code == RESUMABLE else other, launch.ending.reason
    if unanswered is None:
        return "killed", _NO_END
    if launch.hosts or launch.named(ProgressEvent):
        return "unreachable", unanswered
    return "joining", next((event.text("message") for event in reversed(launch.named(WaitingEvent))), "")


def _step(launch: Launch) -> int | None:
    """The log of a killed job may have a save or a fault after its last word on progress."""
    step = None
    for event in launch.events:
        if (told := event.integer("step")) is None:
            continue
        if event.is_a(ProgressEvent, RecoveredEvent, ResumedEvent, PausedEvent):
            step = told
        elif event.is_a(CheckpointSavedEvent) or (event.is_a(FaultEvent) and told):
            step = max(step or 0, told)
    return step


def _incident(incident: incidents.Incident) -> Incident:
    first, recovery = incident.faults[0], incident.recovery
    return Incident(
        time=first.time,
        kind=first.kind,
        rank=first.rank,
        host=first.host,
        step=first.step,
        message=first.message,
        faults=len(incident.faults),
        source=recovery.source if recovery else None if incident.ended is None else "restart",
        seconds=recovery.seconds if recovery else None,
        steps_lost=recovery.steps_lost if recovery else None,
    )


def _add_ranks(status: JobStatus, launch: Launch, faults: Counter[int | None], most: int) -> None:
    slowdowns = {event.integer("rank"): event.number("slowdown") for event in launch.named(StragglerEvent)}
    by_anomaly: dict[str | None, list[int]] = {"faulted": [], "straggler": [], None: []}
    for rank in sorted(launch.hosts, key=lambda rank: (-faults[rank], rank)):
        by_anomaly["faulted" if faults[rank] else "straggler" if rank in slowdowns else None].append(rank)
    status.groups = [Group(None, anomaly, ranks) for anomaly, ranks in by_anomaly.items() if ranks]
    rows = (
        Rank(rank, launch.hosts[rank], None, group.unusual, faults[rank], slowdown=slowdowns.get(rank))
        for group in status.groups
        for rank in group.ranks
    )
    status.ranks = list(islice(rows, most))
