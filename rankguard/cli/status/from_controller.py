"""The picture of a job whose controller answers."""

from itertools import chain
from typing import Any

from google.protobuf.message import Message

from rankguard.cli.status.job_status import Checkpoint, Group, Incident, Picture, Rank, Stack
from rankguard.proto import control_pb2 as pb
from rankguard.proto.names import PHASE_NAMES


def from_overview(overview: pb.Overview, with_stacks: bool) -> Picture:
    annals, pace = overview.annals, overview.pace
    picture = Picture(
        state=overview.state,
        detail=overview.detail,
        live=True,
        time=overview.time,
        task=overview.job.task,
        world_size=overview.job.world_size,
        generation=overview.generation,
        faults=dict(sorted(annals.faults.items())),
        recovery_seconds=annals.recovery_seconds,
        steps_lost=annals.steps_lost,
        controller_restarts=annals.controller_restarts,
        failed_checkpoint_step=_optional(annals, "failed_step"),
        hosts={"working": overview.working_hosts, "spare": overview.spare_hosts, "missing": overview.missing_hosts},
        incidents=list(map(_incident, annals.episodes)),
        groups=[Group(cohort.state, cohort.oddity or None, list(cohort.ranks)) for cohort in overview.cohorts],
        ranks=_ranks(overview),
        stacks=_stacks(overview) if with_stacks else None,
    )
    if overview.HasField("step"):
        picture.step, picture.training_seconds = overview.step, overview.elapsed_seconds
    if overview.HasField("goodput"):
        picture.goodput, picture.lost_seconds = overview.goodput, overview.lost_seconds
    elif annals.faults:
        picture.steps_lost = None
    if overview.HasField("pace"):
        picture.step_time, picture.step_seconds, picture.loss = pace.time, pace.step_seconds, _optional(pace, "loss")
    if annals.HasField("checkpoint"):
        saved = annals.checkpoint
        picture.checkpoint = Checkpoint(saved.step, saved.path, _optional(saved, "time"))
    return picture


def _incident(episode: pb.Episode) -> Incident:
    return Incident(
        time=episode.time,
        kind=episode.kind,
        rank=_optional(episode, "rank"),
        host=episode.host,
        step=_optional(episode, "step"),
        message=episode.message,
        faults=episode.faults,
        source=episode.source or None,
        seconds=_optional(episode, "seconds"),
        steps_lost=_optional(episode, "steps_lost"),
    )


def _ranks(overview: pb.Overview) -> list[Rank]:
    slowdowns = {straggler.rank: round(straggler.slowdown, 2) for straggler in overview.stragglers}
    cohorts = chain.from_iterable([cohort] * len(cohort.ranks) for cohort in overview.cohorts)
    return [
        Rank(
            rank=row.rank,
            host=row.host,
            state=cohort.state,
            unusual=cohort.oddity or None,
            faults=overview.annals.rank_faults.get(row.rank, 0),
            step=_optional(row, "step"),
            phase=PHASE_NAMES[row.phase] if row.HasField("phase") else None,
            busy=round(row.busy, 3) if row.HasField("busy") else None,
            slowdown=slowdowns.get(row.rank),
        )
        for row, cohort in zip(overview.ranks, cohorts, strict=False)
    ]


def _stacks(overview: pb.Overview) -> list[Stack]:
    stacks = [Stack(list(group.ranks), group.place, group.stack) for group in overview.stacks]
    seen = {rank for stack in stacks for rank in stack.ranks}
    unseen = sorted(rank for cohort in overview.cohorts for rank in cohort.ranks if rank not in seen)
    return [Stack(unseen, "not seen: no process, or no answer from the host", "")] * bool(unseen) + stacks


def _optional(message: Message, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
