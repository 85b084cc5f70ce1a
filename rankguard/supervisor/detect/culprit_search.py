"""Finds the culprit of a script without the API, when all that has failed so far looks like a bystander.

There is no roll call, as there is with the API. The culprit may be slow to exit, may have left without an error,
or may be stuck.
"""

from collections.abc import Collection
from dataclasses import dataclass

from rankguard.faults.classify import may_come_from_elsewhere
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.root_cause import Symptom

_LOOK_SECONDS = 0.4
_HANG_TIMEOUTS_SECONDS = 1.0
_LONG_HANG_TIMEOUTS_SECONDS = 6.0  # a culprit can take that long to shut down


@dataclass
class CulpritSearch:
    first: Symptom
    began: float
    _looked: float | None = None

    def claim_probe(self, now: float) -> bool:
        if now - (self._looked or self.began) < _LOOK_SECONDS:
            return False
        self._looked = now
        return True

    def culprit(self, ranks: Collection[Rank], failed: Collection[int]) -> Symptom | None:
        """A rank that has not reported anything. `failed` are those that have."""
        others = [rank for rank in ranks if rank.number not in failed]
        living = [rank for rank in others if rank.status is RankStatus.BOOTING and rank.probed_at > self.began]
        first = self.first.fault
        if first.kind != FaultKind.COMMUNICATION:
            return None
        for rank in living:
            failing = rank.probe_result.failing
            if failing.kind and not may_come_from_elsewhere(failing):
                return Symptom(rank, failing)
        if first.timed_out:
            idle = [
                r
                for r in living
                if not (r.probe_result.failing.kind or r.probe_result.joining or r.probe_result.in_collective)
            ]
            if stuck := next((rank for rank in idle if rank.probe_result.stack or len(idle) == 1), None):
                message = (
                    f"is {stuck.probe_result.place}, and rank {self.first.rank.number} gave up waiting: {first.message}"
                )
                return Symptom(stuck, pb.Fault(kind=FaultKind.HANG, message=message, details=stuck.probe_result.stack))
        left = min(
            (rank for rank in others if rank.status is RankStatus.EXITED),
            key=lambda rank: rank.status_since,
            default=None,
        )
        if left and (first.secondary or first.timed_out):
            message = f"exited with code 0 while rank {self.first.rank.number} still needed it"
            return Symptom(
                left, pb.Fault(kind=FaultKind.EXIT, message=message, hint="all ranks must run the same collectives")
            )
        return None

    def is_over(self, ranks: Collection[Rank], now: float) -> bool:
        living = [rank for rank in ranks if rank.status is RankStatus.BOOTING]
        unseen = any(rank.probed_at <= self.began for rank in living)
        first = self.first.fault
        # A lost link always has its cause elsewhere, so the culprit's exit is still to come.
        hopeful = first.kind == FaultKind.COMMUNICATION and (unseen if first.timed_out else first.secondary)
        return not living or now - self.began > (_LONG_HANG_TIMEOUTS_SECONDS if hopeful else _HANG_TIMEOUTS_SECONDS)
