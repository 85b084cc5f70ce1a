"""Detects, from health reports, ranks that wait for each other for good.

A rank that skips a step or runs out of batches waits at the commit vote. The others wait for it in their
backward pass, so they never come to the vote, which would show the difference.
"""

from collections import Counter
from collections.abc import Collection

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import disagreement
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.left_loop import LoopSplit
from rankguard.supervisor.detect.root_cause import Symptom

# A status page is read while it is written, so one health report proves nothing.
_CONFIRM_SECONDS = 2.0
_OUT_OF_STEPS = (pb.START_LOOP, pb.END_EPOCH, pb.END_LOOP, pb.RETURN)
_WITHOUT_UPDATE = (pb.SKIP_STEP, pb.END_WORK)


class DeadlockDetector:
    def __init__(self) -> None:
        self._position: tuple[int, int] | None = None  # the generation and commit index at which the ranks disagree
        self._since = 0.0

    def check(self, ranks: Collection[Rank]) -> Symptom | None:
        now = min(rank.health_at for rank in ranks)
        positions = {(rank.health.generation, rank.health.commit_index) for rank in ranks}
        if (
            len(positions) > 1
            or any(rank.in_debugger for rank in ranks)
            or not _disagree([rank.health for rank in ranks])
        ):
            self._position = None
            return None
        if (position := positions.pop()) != self._position:
            self._position = position
            self._since = now
        if now - self._since < _CONFIRM_SECONDS:
            return None
        if split := LoopSplit.of(ranks):
            # Those that have left in the middle of a step may soon be followed. The hang detector sees if they are not.
            return None if any(rank.health.before_update for rank in split.left) else split.symptom()
        votes = {rank.number: rank.health.vote_kind if rank.health.phase == pb.VOTE else pb.NO_VOTE for rank in ranks}
        counts = Counter(votes.values())
        outlier = min(ranks, key=lambda rank: (counts[votes[rank.number]], votes[rank.number] == pb.NO_VOTE))
        step = outlier.health.step
        return Symptom(outlier, pb.Fault(kind=FaultKind.USER, step=step, message=disagreement(votes, step), final=True))


def _disagree(healths: Collection[pb.Health]) -> bool:
    voters = [health for health in healths if health.phase == pb.VOTE]
    others = [health for health in healths if health.phase != pb.VOTE]
    if any(other.phase == pb.STEP for other in others) and any(voter.vote_kind in _OUT_OF_STEPS for voter in voters):
        return True
    # All the others wait in a collective that a voter has not begun, and never will.
    awaited = min((other.waiting_in if other.phase in (pb.STEP, pb.WORK) else 0 for other in others), default=0)
    return any(voter.vote_kind in _WITHOUT_UPDATE and voter.collectives < awaited for voter in voters)
