"""Sees, in health reports, that some ranks have left their loop with break or return while the others are in it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from rankguard.faults.kinds import IN_ERROR_HANDLER, FaultKind
from rankguard.faults.phrases import left_loop
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.root_cause import Symptom


@dataclass(frozen=True)
class LoopSplit:
    """That alone is no fault: the others may be about to leave too."""

    left: list[Rank]
    stayed: list[Rank]

    @classmethod
    def of(cls, ranks: Collection[Rank]) -> Self | None:
        left = [rank for rank in ranks if _has_left(rank.health)]
        stayed = [rank for rank in ranks if rank.health.warm_steps >= 0 and not _has_left(rank.health)]
        return cls._if_split(ranks, left, stayed)

    @classmethod
    def after_fault(cls, ranks: Collection[Rank]) -> Self | None:
        """An error has taken the others out of their loop too by now, but they show that they had begun a step."""
        left = [rank for rank in ranks if rank.health.phase == pb.TAIL and _has_left(rank.health)]
        return cls._if_split(ranks, left, [rank for rank in ranks if rank.health.before_update])

    @classmethod
    def _if_split(cls, ranks: Collection[Rank], left: list[Rank], stayed: list[Rank]) -> Self | None:
        positions = {rank.health.commit_index for rank in ranks}
        is_split = left and stayed and len(left) + len(stayed) == len(ranks) and len(positions) == 1
        return cls(left, stayed) if is_split else None

    @property
    def handling_errors(self) -> list[Rank]:
        """Those that an exception has taken out of the loop. It may not occur again, unlike a break."""
        return [rank for rank in self.left if rank.health.waiting_in == IN_ERROR_HANDLER]

    def symptom(self) -> Symptom:
        rank = self.left[0]
        message = left_loop([other.number for other in self.left], [other.number for other in self.stayed])
        return Symptom(rank, pb.Fault(kind=FaultKind.USER, step=rank.health.step, message=message, final=True))


def _has_left(health: pb.Health) -> bool:
    """A rank that has yet to resume, or whose loop has ended, shows no open step."""
    if health.phase == pb.VOTE:
        return health.vote_kind in (pb.RETURN, pb.START_LOOP)
    return health.warm_steps < 0 and (health.phase == pb.TAIL or (health.phase == pb.SETUP and health.before_update))
