"""Builds a JobStatus from the last launch in a log, for a job whose controller does not answer."""

from collections import Counter
from itertools import islice

from rankguard.cli.eventlog.incidents import LoggedIncident
from rankguard.cli.eventlog.launches import Launch
from rankguard.cli.status.job_status import CheckpointStatus, GroupStatus, IncidentStatus, JobStatus, RankDetails
from rankguard.faults.kinds import FaultKind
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

STATES_WITH_A_LAUNCHER = ("joining", "unreachable")
_INCIDENTS_SHOWN = 8
_NO_END = "its log has no end, and no launcher holds the folder"


def from_launch(launch: Launch, most_ranks: int, why_no_answer: str | None) -> JobStatus:
    """`why_no_answer` says why the controller gave no answer, if a launcher still runs."""
    faults = [fault for incident in launch.incidents for fault in incident.faults]
    recoveries = [incident.recovery for incident in launch.incidents if incident.recovery]
    state, detail = _state_of(launch, why_no_answer)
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
        inexact=launch.inexact,
        controller_restarts=len(launch.named(ControllerRestartedEvent)),
        incidents=[_incident(incident) for incident in launch.incidents[-_INCIDENTS_SHOWN:] if incident.faults],
    )
    unprotected = any(recovery.step and recovery.steps_lost is None for recovery in recoveries)
    if faults and (status.step is None or unprotected):
        status.steps_lost = None
    if progress := launch.named(ProgressEvent):
        last = progress[-1]
        status.step_time = last.time
        status.step_seconds = last.seconds("step_seconds")
        status.loss = last.number("loss")
        status.goodput = last.number("goodput")
    if launch.ending and state not in STATES_WITH_A_LAUNCHER:
        status.exit_code = launch.ending.exit_code
        if launch.ending.goodput is not None:
            status.goodput = launch.ending.goodput
    if unprotected:
        status.goodput = None
    if saved := launch.checkpoint:
        status.checkpoint = CheckpointStatus(
            saved.step, saved.path, saved.time if launch.named(CheckpointSavedEvent) else None
        )
    failures = launch.named(CheckpointFailedEvent)
    if failures and not (saved and saved.time > failures[-1].time):
        status.failed_checkpoint_step = failures[-1].integer("step")
    _add_ranks(status, launch, Counter(fault.rank for fault in faults if fault.kind != FaultKind.HOST), most_ranks)
    return status


def _state_of(launch: Launch, why_no_answer: str | None) -> tuple[str, str]:
    # Hosts may share a folder, so one that has left need not have been the last.
    if launch.ending and (why_no_answer is None or launch.named(JobEndedEvent)):
        return launch.ending.state, launch.ending.reason
    if why_no_answer is None:
        return "killed", _NO_END
    if launch.hosts or launch.named(ProgressEvent):
        return "unreachable", why_no_answer
    return "joining", next((event.text("message") for event in reversed(launch.named(WaitingEvent))), "")


def _step(launch: Launch) -> int | None:
    """The log of a killed job may have a save or a fault after its last `progress` event."""
    step = None
    for event in launch.events:
        if (logged := event.integer("step")) is None:
            continue
        if event.is_a(ProgressEvent, RecoveredEvent, ResumedEvent, PausedEvent):
            step = logged
        elif event.is_a(CheckpointSavedEvent) or (event.is_a(FaultEvent) and logged):
            step = max(step or 0, logged)
    return step


def _incident(incident: LoggedIncident) -> IncidentStatus:
    first = incident.faults[0]
    recovery = incident.recovery
    source = None
    if recovery:
        source = recovery.source
    elif incident.ended is not None:
        source = "restart"
    return IncidentStatus(
        time=first.time,
        kind=first.kind,
        rank=first.rank,
        host=first.host,
        step=first.step,
        message=first.message,
        faults=len(incident.faults),
        source=source,
        seconds=recovery.seconds if recovery else None,
        steps_lost=recovery.steps_lost if recovery else None,
        exact=recovery.exact if recovery else None,
        inexact=recovery.inexact if recovery else [],
    )


def _add_ranks(status: JobStatus, launch: Launch, faults: Counter[int | None], most: int) -> None:
    slowdowns = {event.integer("rank"): event.number("slowdown") for event in launch.named(StragglerEvent)}
    by_anomaly: dict[str | None, list[int]] = {"faulted": [], "straggler": [], None: []}
    for rank in sorted(launch.hosts, key=lambda rank: (-faults[rank], rank)):
        if faults[rank]:
            by_anomaly["faulted"].append(rank)
        elif rank in slowdowns:
            by_anomaly["straggler"].append(rank)
        else:
            by_anomaly[None].append(rank)
    status.groups = [GroupStatus(None, anomaly, ranks) for anomaly, ranks in by_anomaly.items() if ranks]
    rows = (
        RankDetails(rank, launch.hosts[rank], None, group.unusual, faults[rank], slowdown=slowdowns.get(rank))
        for group in status.groups
        for rank in group.ranks
    )
    status.ranks = list(islice(rows, most))
