"""Builds a JobStatus from the controller's answer to `Describe`."""

from typing import Any

from google.protobuf.message import Message

from rankguard.cli.status.job_status import (
    CheckpointStatus,
    GroupStatus,
    IncidentStatus,
    JobStatus,
    RankDetails,
    StackStatus,
)
from rankguard.proto import control_pb2 as pb
from rankguard.proto.enum_names import PHASE_NAMES


def from_overview(overview: pb.Overview, with_stacks: bool) -> JobStatus:
    history = overview.incident_history
    status = JobStatus(
        state=overview.state,
        detail=overview.detail,
        live=True,
        time=overview.time,
        task=overview.job.task,
        world_size=overview.job.world_size,
        generation=overview.generation,
        faults=dict(sorted(history.faults.items())),
        recovery_seconds=history.recovery_seconds,
        steps_lost=history.steps_lost,
        inexact=list(history.inexact),
        controller_restarts=history.controller_restarts,
        failed_checkpoint_step=_optional(history, "failed_step"),
        hosts={"working": overview.working_hosts, "spare": overview.spare_hosts, "missing": overview.missing_hosts},
        incidents=list(map(_incident, history.incidents)),
        groups=[GroupStatus(group.state, group.anomaly or None, list(group.ranks)) for group in overview.rank_groups],
        ranks=_ranks(overview),
        stacks=_stacks(overview) if with_stacks else None,
    )
    if overview.HasField("step"):
        status.step = overview.step
        status.training_seconds = overview.elapsed_seconds
    if overview.HasField("goodput"):
        status.goodput = overview.goodput
        status.lost_seconds = overview.lost_seconds
    elif history.faults:
        status.steps_lost = None
    if overview.HasField("step_stats"):
        status.step_time = overview.step_stats.time
        status.step_seconds = overview.step_stats.step_seconds
        status.loss = _optional(overview.step_stats, "loss")
    if history.HasField("checkpoint"):
        saved = history.checkpoint
        status.checkpoint = CheckpointStatus(saved.step, saved.path, _optional(saved, "time"))
    return status


def _incident(record: pb.IncidentRecord) -> IncidentStatus:
    return IncidentStatus(
        time=record.time,
        kind=record.kind,
        rank=_optional(record, "rank"),
        host=record.host,
        step=_optional(record, "step"),
        message=record.message,
        faults=record.faults,
        source=record.source or None,
        seconds=_optional(record, "seconds"),
        steps_lost=_optional(record, "steps_lost"),
        exact=_optional(record, "exact"),
        inexact=list(record.inexact),
    )


def _ranks(overview: pb.Overview) -> list[RankDetails]:
    slowdowns = {straggler.rank: round(straggler.slowdown, 2) for straggler in overview.stragglers}
    groups = (group for group in overview.rank_groups for _ in group.ranks)  # the rows come in the same order
    return [
        RankDetails(
            rank=row.rank,
            host=row.host,
            state=group.state,
            unusual=group.anomaly or None,
            faults=overview.incident_history.rank_faults.get(row.rank, 0),
            step=_optional(row, "step"),
            phase=PHASE_NAMES[row.phase] if row.HasField("phase") else None,
            busy=round(row.busy, 3) if row.HasField("busy") else None,
            slowdown=slowdowns.get(row.rank),
        )
        for row, group in zip(overview.ranks, groups, strict=False)
    ]


def _stacks(overview: pb.Overview) -> list[StackStatus]:
    stacks = [StackStatus(list(group.ranks), group.place, group.stack) for group in overview.stacks]
    seen = {rank for stack in stacks for rank in stack.ranks}
    unseen = sorted(rank for group in overview.rank_groups for rank in group.ranks if rank not in seen)
    if unseen:
        stacks.insert(0, StackStatus(unseen, "not seen: no process, or no answer from the host", ""))
    return stacks


def _optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
