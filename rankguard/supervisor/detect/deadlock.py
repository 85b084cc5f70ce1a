"""Sees, from health reports, ranks that wait for each other for good.

A rank that skips a step or runs out of batches waits at the commit vote. The others wait for it in their
backward pass, so they never come to the commit vote, where the vote would show the difference.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import disagreement
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.root_cause import Symptom

# A page is read while it is written, so one look proves nothing.
_CONFIRM_SECONDS = 2.0
_OUT_OF_STEPS = (pb.START_LOOP, pb.END_EPOCH, pb.END_LOOP, pb.RETURN)
_WITHOUT_UPDATE = (pb.SKIP_STEP, pb.END_WORK)


@dataclass
class DeadlockDetector:
    _seen: tuple[int, int] | None = None  # generation, commit index
    _since: float = 0.0

    def check(self, ranks: Collection[Rank]) -> Symptom | None:
        now = min(rank.health_at for rank in ranks)
        places = {(rank.health.generation, rank.health.commit_index) for rank in ranks}
        if len(places) > 1 or not _contradict([rank.health for rank in ranks]):
            self._seen = None
            return None
        if (place := places.pop()) != self._seen:
            self._seen, self._since = place, now
        if now - self._since < _CONFIRM_SECONDS:
            return None
        vote_kinds = {r.number: r.health.vote_kind if r.health.phase == pb.VOTE else pb.NO_VOTE for r in ranks}
        votes = Counter(vote_kinds.values())
        odd = min(ranks, key=lambda r: (votes[vote_kinds[r.number]], vote_kinds[r.number] == pb.NO_VOTE))
        step = odd.health.step
        return Symptom(
            odd, pb.Fault(kind=FaultKind.USER, step=step, message=disagreement(vote_kinds, step), final=True)
        )


def _contradict(healths: Collection[pb.Health]) -> bool:
    voters = [health for health in healths if health.phase == pb.VOTE]
    others = [health for health in healths if health.phase != pb.VOTE]
    if any(other.phase == pb.STEP for other in others) and any(voter.vote_kind in _OUT_OF_STEPS for voter in voters):
        return True
    # All the others wait in a collective that a voter has not begun, and never will.
    awaited = min((other.waiting_in if other.phase in (pb.STEP, pb.WORK) else 0 for other in others), default=0)
    return any(voter.vote_kind in _WITHOUT_UPDATE and voter.collectives < awaited for voter in voters)
