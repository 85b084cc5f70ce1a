"""When a host that has no controller gives up. While its ranks get on, it never does."""

from rankguard.faults.classify import signal_name
from rankguard.launcher.config.resolve import Options
from rankguard.launcher.controller.client import Uplink
from rankguard.launcher.controller.failover_record import Recollection
from rankguard.launcher.controller.stream import Parting
from rankguard.launcher.workers.pool import Crew
from rankguard.proto.constants import RESUMABLE, SIGNALLED

_RESTART_SECONDS = 5.0  # for a controller to be started again
_FINISHED_SECONDS = 10.0


class Absence:
    def __init__(self, options: Options, uplink: Uplink, crew: Crew, recollection: Recollection) -> None:
        self._options, self._uplink = options, uplink
        self._crew, self._recollection = crew, recollection
        self._calling = False
        self._marks: list[int] = []
        self._moved_at = 0.0

    def begin(self) -> None:
        self._calling = True

    def judge(self, signal: int | None, now: float) -> Parting | None:
        if self._crew.marks != self._marks or not (self._calling and self._moved_at):
            self._marks, self._moved_at = self._crew.marks, now
        return self._after_signal(signal) if signal else self._after_waiting(now)

    def _after_signal(self, signal: int) -> Parting | None:
        if self._uplink.has_answered and self._uplink.away_seconds < _RESTART_SECONDS:
            return None
        resumable = signal in self._options.stop_signals and self._crew.supervised
        return Parting(RESUMABLE if resumable else SIGNALLED + signal, f"the launcher got {signal_name(signal)}")

    def _after_waiting(self, now: float) -> Parting | None:
        uplink, crew, limit = self._uplink, self._crew, self._options.rendezvous.arrival_seconds
        codes = [report.exited.code for report in self._recollection.reports() if report.HasField("exited")]
        if crew.ranks and codes == [0] * len(crew.ranks) and uplink.away_seconds > _FINISHED_SECONDS:
            return Parting(0, "its ranks have finished, while the controller was away")
        # A script without the API shows no progress, so it is left alone until one of its ranks fails.
        unseen = not (crew.supervised or any(codes)) and any(rank.child for rank in crew.ranks.values())
        starting = not self._options.rendezvous.spread or (uplink.is_open and not uplink.has_answered)
        if (
            unseen
            or starting
            or limit < 0
            or min(uplink.away_seconds, now - self._moved_at) <= max(limit, _RESTART_SECONDS)
        ):
            return None
        why = f"no controller answered at {uplink.endpoint} in {limit:g} s (--cluster_time_out): {uplink.problem}"
        return Parting(RESUMABLE if crew.supervised and any(self._marks) else 1, why)
