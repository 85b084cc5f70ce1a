"""A bounded record of what has happened to the job. It is part of the controller state, so it survives a failover."""

from bisect import bisect_left
from collections.abc import MutableMapping
from dataclasses import asdict
from typing import TypeVar

from rankguard.faults.classify import clip
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.proto.events import (
    BatchSkippedEvent,
    ControllerRestartedEvent,
    Event,
    FaultEvent,
    RecoveredEvent,
    ResumedEvent,
    ResumedInexactEvent,
    StageEvent,
)
from rankguard.supervisor.job.exactness import with_names

RECOVERY_BOUNDS = (0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)  # seconds
MOST_CULPRITS = 32
_MOST_INCIDENTS = 8
_MESSAGE_CHARACTERS = 200
_RESTART = "restart"  # of all ranks, which is how a script without the API recovers
_RECORDED = {
    event.NAME: event
    for event in (
        FaultEvent,
        StageEvent,
        RecoveredEvent,
        ResumedEvent,
        ResumedInexactEvent,
        BatchSkippedEvent,
        ControllerRestartedEvent,
    )
}

Key = TypeVar("Key", int, str)


class IncidentRecorder:
    def __init__(self) -> None:
        self._record = pb.IncidentHistory()
        self.unsent = False  # it has changed, and no order shows that

    @property
    def inexact(self) -> list[str]:
        """What some recovery, or the resumption from a checkpoint, did not bring back."""
        return list(self._record.inexact)

    def shifted_by(self, seconds: float) -> pb.IncidentHistory:
        """A copy, for a clock that is that far ahead of this controller's."""
        return _shifted(self._record, seconds)

    def inherit(self, incident_history: pb.IncidentHistory, written_at: float) -> None:
        """The times in a controller state count from its writing."""
        self._record = _shifted(incident_history, written_at)

    def note_order(self, order: pb.Order, now: float) -> None:
        if order.notice.event in _RECORDED:
            self._note_event(_RECORDED[order.notice.event].from_notice(order.notice), now)
        elif order.start.restart_count > self._record.recoveries.get(_RESTART, 0):
            self._note_recovery(pb.IncidentRecord(source=_RESTART))

    def note_save_result(self, result: pb.SaveResult, now: float) -> None:
        record = self._renewed()
        if not result.on_disk:
            record.snapshot.CopyFrom(pb.SaveRecord(step=result.step, time=now))
        elif not result.error:
            record.checkpoint.CopyFrom(
                pb.SaveRecord(step=result.step, path=result.path, time=now, seconds=result.work_seconds)
            )
            record.checkpoints += 1
            record.ClearField("failed_step")
            self.unsent = True
        elif not record.HasField("failed_step") or record.failed_step != result.step:  # each host may tell of it
            record.failed_step = result.step
            record.failed_checkpoints += 1
            self.unsent = True

    def _renewed(self) -> pb.IncidentHistory:
        """protobuf keeps every value that a message has had, until the message goes."""
        self._record = self.shifted_by(0.0)
        return self._record

    def _note_event(self, event: Event, now: float) -> None:
        record = self._renewed()
        match event:
            case FaultEvent():
                self._note_fault(event, now)
            case StageEvent():
                record.stage_seconds[event.name] += event.seconds
            case RecoveredEvent():
                outcome = pb.IncidentRecord(
                    source=event.source,
                    seconds=event.seconds,
                    steps_lost=event.steps_lost,
                    exact=event.exact,
                    inexact=event.inexact,
                )
                self._note_recovery(outcome)
                record.inexact[:] = with_names(record.inexact, outcome.inexact)
                record.steps_lost += outcome.steps_lost
                record.recovery_seconds += outcome.seconds
                record.recoveries_by_bound[bisect_left(RECOVERY_BOUNDS, outcome.seconds)] += 1
            case ResumedEvent() if event.path is not None:
                record.checkpoint.CopyFrom(pb.SaveRecord(step=event.step, path=event.path))
            case ResumedInexactEvent():
                record.inexact[:] = with_names(record.inexact, event.inexact)
            case BatchSkippedEvent():
                record.skipped_batches += 1
            case ControllerRestartedEvent():
                record.controller_restarts += 1

    def _note_fault(self, fault: FaultEvent, now: float) -> None:
        record = self._record
        record.faults[fault.kind] += 1
        if fault.rank is not None and fault.host is not None:
            _count(record.host_faults, fault.host)
            if fault.kind != FaultKind.HOST:
                _count(record.rank_faults, fault.rank)
        if not record.incidents or record.incidents[-1].source:
            record.incidents.add(**asdict(fault) | {"time": now, "message": clip(fault.message, _MESSAGE_CHARACTERS)})
            del record.incidents[:-_MOST_INCIDENTS]
        record.incidents[-1].faults += 1

    def _note_recovery(self, outcome: pb.IncidentRecord) -> None:
        self._record.recoveries[outcome.source] += 1
        if (incidents := self._record.incidents) and not incidents[-1].source:
            incidents[-1].MergeFrom(outcome)


def _count(counts: MutableMapping[Key, int], key: Key) -> None:
    """A newcomer to a full table takes the place of one with the fewest."""
    if key not in counts and len(counts) >= MOST_CULPRITS:
        del counts[min(counts, key=lambda known: (counts[known], known))]
    counts[key] += 1


def _shifted(history: pb.IncidentHistory, seconds: float) -> pb.IncidentHistory:
    shifted = pb.IncidentHistory()
    shifted.CopyFrom(history)
    for incident in shifted.incidents:
        incident.time += seconds
    for save in (shifted.checkpoint, shifted.snapshot):
        if save.HasField("time"):
            save.time += seconds
    return shifted
