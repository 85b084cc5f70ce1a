"""Names the rank that others wait for to form the world group, and ends their wait."""

from collections.abc import Collection
from dataclasses import dataclass

from rankguard.faults.kinds import FaultKind
from rankguard.faults.phrases import rank_list
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import Rank, RankStatus
from rankguard.supervisor.detect.root_cause import Symptom

DEFAULT_ARRIVAL_SECONDS = 600.0
_FIRST_REMINDER_SECONDS = 15.0  # later ones come at twice the time of the last
_SHORTEST_PROBE_INTERVAL_SECONDS = 2.0
_LONGEST_PROBE_INTERVAL_SECONDS = 30.0
_EXITED_SECONDS = 4.0  # a rank that has exited may have done its part, with the others about to finish theirs


@dataclass(frozen=True)
class Reminder:
    text: str
    rank: int


class StartupWait:
    """One wait for all ranks. Those that call the resilient function say so; others have to be probed."""

    def __init__(self, limit: float, now: float) -> None:
        self.complete = False  # all ranks were seen connected
        self._limit = limit  # seconds; negative for ever
        self._began = now
        self._probed_at = 0.0
        self._waiting_since: float | None = None  # of the ranks that have come
        self._reminded_after = 0.0  # how long they had waited at the last reminder

    def claim_probe(self, ranks: Collection[Rank], now: float) -> bool:
        """Says whether a probe is due. The caller must then order one."""
        start_times = [rank.status_since for rank in ranks if rank.status is RankStatus.BOOTING]
        if len(ranks) < 2 or not start_times or self.complete:
            return False
        due = max(self._probed_at, *start_times) + self._probe_interval(now)
        if self._waiting_since is not None:
            reminder_at = self._waiting_since + self._next_reminder()
            if self._probed_at < reminder_at:
                due = min(due, reminder_at)
        if now < due:
            return False
        self._probed_at = now
        return True

    def check(self, ranks: Collection[Rank], now: float) -> Symptom | Reminder | None:
        self.complete |= all(rank.probe_result.connected for rank in ranks)
        ready = [rank for rank in ranks if rank.status is RankStatus.READY]
        booting = [rank for rank in ranks if rank.status is RankStatus.BOOTING]
        joining = [rank for rank in booting if rank.probe_result.joining and not self.complete]
        late = [rank for rank in booting if ready or not (rank.probe_result.joining or rank.probe_result.connected)]
        # Without a stack, a rank at the store may be long past it, and one that exited may have been there.
        is_certain = ready or any(rank.probe_result.stack for rank in joining)
        exited = [rank for rank in ranks if rank.status is RankStatus.EXITED and is_certain]
        if not ((ready or joining) and (late or exited)) or any(rank.in_debugger for rank in ranks):
            self._waiting_since = None
            self._reminded_after = 0.0
            return None
        if self._waiting_since is None:
            self._waiting_since = now
        # What a probe showed holds only for its own moment.
        known_until = now if ready else min(rank.probed_at for rank in joining)
        waited = known_until - self._waiting_since
        if exited and ready and waited > 0:
            return _early_exit(exited[0], "exited without calling the resilient function")
        if not late and waited > _EXITED_SECONDS:
            return _early_exit(exited[0], "exited without joining the process group")
        if not late or waited < self._next_reminder():
            return None
        waiting = len(ready) or len(booting) - len(late)
        text = (
            f"{waiting} of {len(ranks)} ranks {'is' if waiting == 1 else 'are'} waiting for {_who(late, waited, now)}"
        )
        if 0 <= self._limit <= waited:
            return self._timeout(late[0], text)
        self._reminded_after = waited
        return Reminder(text, late[0].number)

    def _probe_interval(self, now: float) -> float:
        """It grows with the wait, but leaves several probes within the limit."""
        seconds = max(_SHORTEST_PROBE_INTERVAL_SECONDS, (now - self._began) / 10)
        if self._limit > 0:
            seconds = min(seconds, self._limit / 4)
        return min(seconds, _LONGEST_PROBE_INTERVAL_SECONDS)

    def _next_reminder(self) -> float:
        """How long the ranks will have waited at the next reminder, or at the end."""
        if self._limit < 0:
            return 2 * self._reminded_after or _FIRST_REMINDER_SECONDS
        return min(2 * self._reminded_after or min(_FIRST_REMINDER_SECONDS, self._limit / 2), self._limit)

    def _timeout(self, rank: Rank, message: str) -> Symptom:
        fault = pb.Fault(
            kind=FaultKind.HANG,
            step=rank.health.step,
            message=message,
            details=rank.probe_result.stack,
            hint="if it needs that long, raise --cluster_time_out",
            final=True,
        )
        reason = f"a rank did not arrive in {self._limit:g} s (--cluster_time_out)"
        return Symptom(rank, fault, seen_from_outside=True, why_final=reason)


def _who(late: list[Rank], waited: float, now: float) -> str:
    rank = late[0]
    if len(late) > 1:
        who = f"{rank_list(other.number for other in late)}; rank {rank.number}"
    else:
        who = f"rank {rank.number}, which"
    if not rank.probe_result.place:
        return f"{who} has not come for {waited:.0f} s"
    if rank.probed_at > rank.place_since:  # it was seen there twice
        return f"{who} has been {rank.probe_result.place} for {now - rank.place_since:.0f} s"
    return f"{who} is {rank.probe_result.place} after {waited:.0f} s"


def _early_exit(rank: Rank, what: str) -> Symptom:
    message = f"rank {rank.number} {what}, while other ranks waited there"
    return Symptom(rank, pb.Fault(kind=FaultKind.USER, step=rank.health.step, message=message, final=True))
