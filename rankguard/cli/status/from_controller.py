"""The picture of a job whose controller answers."""

from itertools import chain
from typing import Any

from google.protobuf.message import Message

from rankguard.cli.status.job_status import Checkpoint, Group, Incident, JobStatus, Rank, Stack
from rankguard.proto import control_pb2 as pb
from rankguard.proto.enum_names import PHASE_NAMES


def from_overview(overview: pb.Overview, with_stacks: bool) -> JobStatus:
    incident_history, step_stats = overview.incident_history, overview.step_stats
    status = JobStatus(
        state=overview.state,
        detail=overview.detail,
        live=True,
        time=overview.time,
        task=overview.job.task,
        world_size=overview.job.world_size,
        generation=overview.generation,
        faults=dict(sorted(incident_history.faults.items())),
        recovery_seconds=incident_history.recovery_seconds,
        steps_lost=incident_history.steps_lost,
        controller_restarts=incident_history.controller_restarts,
        failed_checkpoint_step=_optional(incident_history, "failed_step"),
        hosts={"working": overview.working_hosts, "spare": overview.spare_hosts, "missing": overview.missing_hosts},
        incidents=list(map(_incident, incident_history.incidents)),
        groups=[
            Group(rank_group.state, rank_group.anomaly or None, list(rank_group.ranks))
            for rank_group in overview.rank_groups
        ],
        ranks=_ranks(overview),
        stacks=_stacks(overview) if with_stacks else None,
    )
    if overview.HasField("step"):
        status.step, status.training_seconds = overview.step, overview.elapsed_seconds
    if overview.HasField("goodput"):
        status.goodput, status.lost_seconds = overview.goodput, overview.lost_seconds
    elif incident_history.faults:
        status.steps_lost = None
    if overview.HasField("step_stats"):
        status.step_time, status.step_seconds, status.loss = (
            step_stats.time,
            step_stats.step_seconds,
            _optional(step_stats, "loss"),
        )
    if incident_history.HasField("checkpoint"):
        saved = incident_history.checkpoint
        status.checkpoint = Checkpoint(saved.step, saved.path, _optional(saved, "time"))
    return status


def _incident(incident_record: pb.IncidentRecord) -> Incident:
    return Incident(
        time=incident_record.time,
        kind=incident_record.kind,
        rank=_optional(incident_record, "rank"),
        host=incident_record.host,
        step=_optional(incident_record, "step"),
        message=incident_record.message,
        faults=incident_record.faults,
        source=incident_record.source or None,
        seconds=_optional(incident_record, "seconds"),
        steps_lost=_optional(incident_record, "steps_lost"),
    )


def _ranks(overview: pb.Overview) -> list[Rank]:
    slowdowns = {straggler.rank: round(straggler.slowdown, 2) for straggler in overview.stragglers}
    rank_groups = chain.from_iterable([rank_group] * len(rank_group.ranks) for rank_group in overview.rank_groups)
    return [
        Rank(
            rank=row.rank,
            host=row.host,
            state=rank_group.state,
            unusual=rank_group.anomaly or None,
            faults=overview.incident_history.rank_faults.get(row.rank, 0),
            step=_optional(row, "step"),
            phase=PHASE_NAMES[row.phase] if row.HasField("phase") else None,
            busy=round(row.busy, 3) if row.HasField("busy") else None,
            slowdown=slowdowns.get(row.rank),
        )
        for row, rank_group in zip(overview.ranks, rank_groups, strict=False)
    ]


def _stacks(overview: pb.Overview) -> list[Stack]:
    stacks = [Stack(list(group.ranks), group.place, group.stack) for group in overview.stacks]
    seen = {rank for stack in stacks for rank in stack.ranks}
    unseen = sorted(rank for rank_group in overview.rank_groups for rank in rank_group.ranks if rank not in seen)
    return [Stack(unseen, "not seen: no process, or no answer from the host", "")] * bool(unseen) + stacks


def _optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
