"""Names the rank that others wait for to form the world group, and ends their wait."""

from collections.abc import Collection
from dataclasses import dataclass

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.root_cause import Symptom

DEFAULT_ARRIVAL_SECONDS = 600.0
_FIRST_NOTICE_SECONDS = 15.0  # later ones come at twice the time of the last
_LOOK_SECONDS = (2.0, 30.0)  # between looks, at first and at most
_GONE_SECONDS = 4.0  # a rank that has exited may have done its part, with the others about to finish theirs
_HINT = "if it needs that long, raise --cluster_time_out"


@dataclass(frozen=True)
class Reminder:
    text: str
    rank: int


@dataclass
class StartupWait:
    """One wait for all ranks. Those that call the resilient function say so; others have to be looked at."""

    limit: float  # negative for ever
    began: float
    complete: bool = False  # all ranks were seen connected
    _looked: float = 0.0
    _since: float | None = None  # that somebody waits
    _reminded: float = 0.0  # how long they had waited at the last reminder

    def claim_probe(self, ranks: Collection[Rank], now: float) -> bool:
        booting = [rank.status_since for rank in ranks if rank.status is RankStatus.BOOTING]
        if len(ranks) < 2 or not booting or self.complete:
            return False
        shortest, longest = _LOOK_SECONDS
        pause = min(max(shortest, (now - self.began) / 10), self.limit / 4 if self.limit > 0 else longest, longest)
        due = max(self._looked, *booting) + pause
        if self._since is not None and self._looked < self._since + self._next_word():
            due = min(due, self._since + self._next_word())
        if now >= due:
            self._looked = now
        return now >= due

    def check(self, ranks: Collection[Rank], now: float) -> Symptom | Reminder | None:
        self.complete |= all(rank.probe_result.connected for rank in ranks)
        ready = [rank for rank in ranks if rank.status is RankStatus.READY]
        booting = [rank for rank in ranks if rank.status is RankStatus.BOOTING]
        joining = [rank for rank in booting if rank.probe_result.joining and not self.complete]
        absent = [rank for rank in booting if ready or not (rank.probe_result.joining or rank.probe_result.connected)]
        # Without a stack, a rank at the store may be long past it, and one that exited may have been there.
        certain = ready or any(rank.probe_result.stack for rank in joining)
        gone = [rank for rank in ranks if rank.status is RankStatus.EXITED and certain]
        if not ((ready or joining) and (absent or gone)):
            self._since, self._reminded = None, 0.0
            return None
        if self._since is None:
            self._since = now
        # What a look showed holds only for its own moment.
        waited = (now if ready else min(rank.probed_at for rank in joining)) - self._since
        if gone and ready and waited > 0:
            return _deserter(gone[0], "exited without calling the resilient function")
        if not absent:
            return _deserter(gone[0], "exited without joining the process group") if waited > _GONE_SECONDS else None
        if waited < self._next_word():
            return None
        waiting = len(ready) or len(booting) - len(absent)
        text = (
            f"{waiting} of {len(ranks)} ranks {'is' if waiting == 1 else 'are'} waiting for {_who(absent, waited, now)}"
        )
        if 0 <= self.limit <= waited:
            late = absent[0]
            fault = pb.Fault(kind=FaultKind.HANG, message=text, details=late.probe_result.stack, hint=_HINT, final=True)
            fault.step = late.health.step
            reason = f"a rank did not arrive in {self.limit:g} s (--cluster_time_out)"
            return Symptom(late, fault, seen_from_outside=True, why_final=reason)
        self._reminded = waited
        return Reminder(text, absent[0].number)

    def _next_word(self) -> float:
        """How long the ranks will have waited at the next reminder, or at the end."""
        if self.limit < 0:
            return 2 * self._reminded or _FIRST_NOTICE_SECONDS
        return min(2 * self._reminded or min(_FIRST_NOTICE_SECONDS, self.limit / 2), self.limit)


def _who(absent: list[Rank], waited: float, now: float) -> str:
    rank = absent[0]
    who = f"{rank_list(r.number for r in absent)}; rank {rank.number}" if absent[1:] else f"rank {rank.number}, which"
    if not rank.probe_result.place:
        return f"{who} has not come for {waited:.0f} s"
    if rank.probed_at > rank.place_since:  # it was seen there twice
        return f"{who} has been {rank.probe_result.place} for {now - rank.place_since:.0f} s"
    return f"{who} is {rank.probe_result.place} after {waited:.0f} s"


def _deserter(rank: Rank, what: str) -> Symptom:
    message = f"rank {rank.number} {what}, while other ranks waited there"
    return Symptom(rank, pb.Fault(kind=FaultKind.USER, step=rank.health.step, message=message, final=True))
