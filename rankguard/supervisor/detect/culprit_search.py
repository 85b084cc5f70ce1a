"""Finds the culprit of a script without the API, when all that has failed so far looks like a bystander.

Such ranks do not answer an order to stop, so they are probed. The culprit may be slow to exit, may have left without
an error, or may be stuck.
"""

from collections.abc import Collection

from rankguard.faults.classify import may_come_from_elsewhere
from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.root_cause import Symptom

_PROBE_INTERVAL_SECONDS = 0.4
_SEARCH_SECONDS = 1.0
_LONG_SEARCH_SECONDS = 6.0  # a culprit can take that long to shut down


class CulpritSearch:
    def __init__(self, first: Symptom, now: float) -> None:
        self.first = first
        self._began = now
        self._probed_at = now

    def claim_probe(self, now: float) -> bool:
        """Says whether a probe is due. The caller must then order one."""
        if now - self._probed_at < _PROBE_INTERVAL_SECONDS:
            return False
        self._probed_at = now
        return True

    def culprit(self, ranks: Collection[Rank], failed: Collection[int]) -> Symptom | None:
        """A rank that has not reported anything. `failed` are those that have."""
        if self.first.fault.kind != FaultKind.COMMUNICATION:
            return None
        others = [rank for rank in ranks if rank.number not in failed]
        living = [rank for rank in others if rank.status is RankStatus.BOOTING and rank.probed_at > self._began]
        return _failing_rank(living) or self._stuck_rank(living) or self._rank_that_left(others)

    def is_over(self, ranks: Collection[Rank], now: float) -> bool:
        living = [rank for rank in ranks if rank.status is RankStatus.BOOTING]
        limit = _LONG_SEARCH_SECONDS if self._expects_more(living) else _SEARCH_SECONDS
        return not living or now - self._began > limit

    def _expects_more(self, living: list[Rank]) -> bool:
        fault = self.first.fault
        if fault.kind != FaultKind.COMMUNICATION:
            return False
        if fault.timed_out:
            return any(rank.probed_at <= self._began for rank in living)
        return fault.secondary  # a lost link always has its cause elsewhere, so the culprit's exit is still to come

    def _stuck_rank(self, living: list[Rank]) -> Symptom | None:
        if not self.first.fault.timed_out:
            return None
        idle = [rank for rank in living if not _fails_or_waits(rank.probe_result)]
        for rank in idle:
            found = rank.probe_result
            if found.stack or len(idle) == 1:
                gave_up = f"rank {self.first.rank.number} gave up waiting: {self.first.fault.message}"
                fault = pb.Fault(kind=FaultKind.HANG, message=f"is {found.place}, and {gave_up}", details=found.stack)
                return Symptom(rank, fault)
        return None

    def _rank_that_left(self, others: list[Rank]) -> Symptom | None:
        exited = [rank for rank in others if rank.status is RankStatus.EXITED]
        if not (exited and (self.first.fault.secondary or self.first.fault.timed_out)):
            return None
        message = f"exited with code 0 while rank {self.first.rank.number} still needed it"
        fault = pb.Fault(kind=FaultKind.EXIT, message=message, hint="all ranks must run the same collectives")
        return Symptom(min(exited, key=lambda rank: rank.status_since), fault)


def _failing_rank(living: list[Rank]) -> Symptom | None:
    for rank in living:
        fault = rank.probe_result.failing
        if fault.kind and not may_come_from_elsewhere(fault):
            return Symptom(rank, fault)
    return None


def _fails_or_waits(found: pb.ProbeResult) -> bool:
    return bool(found.failing.kind) or found.joining or found.in_collective
