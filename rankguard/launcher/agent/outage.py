"""Decides when a host that has no controller gives up. While its ranks make progress, it never does."""

from rankguard.faults.classify import signal_name
from rankguard.launcher.config.options import Options
from rankguard.launcher.controller.client import ControllerClient
from rankguard.launcher.controller.failover_record import FailoverRecorder
from rankguard.launcher.controller.stream import HostLeaving
from rankguard.launcher.workers.pool import WorkerPool
from rankguard.proto.constants import RESUMABLE, SIGNALLED

_RESTART_SECONDS = 5.0  # for a controller to be started again
_FINISHED_SECONDS = 10.0


class Outage:
    def __init__(
        self, options: Options, client: ControllerClient, pool: WorkerPool, failover_record: FailoverRecorder
    ) -> None:
        self._options = options
        self._client = client
        self._pool = pool
        self._failover_record = failover_record
        self._connecting = False
        self._commit_indices: list[int] = []
        self._progressed_at = 0.0

    def begin(self) -> None:
        """The host starts to call the controller. The time before that does not count."""
        self._connecting = True

    def reason_to_leave(self, signal: int | None, now: float) -> HostLeaving | None:
        if self._pool.commit_indices != self._commit_indices or not (self._connecting and self._progressed_at):
            self._commit_indices = self._pool.commit_indices
            self._progressed_at = now
        return self._after_signal(signal) if signal else self._after_waiting(now)

    def _after_signal(self, signal: int) -> HostLeaving | None:
        if self._client.has_answered and self._client.away_seconds < _RESTART_SECONDS:
            return None
        resumable = signal in self._options.shutdown.stop_signals and self._pool.supervised
        return HostLeaving(RESUMABLE if resumable else SIGNALLED + signal, f"the launcher got {signal_name(signal)}")

    def _after_waiting(self, now: float) -> HostLeaving | None:
        client = self._client
        pool = self._pool
        limit = self._options.rendezvous.arrival_seconds
        codes = [report.exited.code for report in self._failover_record.reports() if report.HasField("exited")]
        all_succeeded = len(codes) == len(pool.ranks) and not any(codes)
        if pool.ranks and all_succeeded and client.away_seconds > _FINISHED_SECONDS:
            return HostLeaving(0, "its ranks have finished, while the controller was away")
        # A script without the API shows no progress, so it is left alone until one of its ranks fails.
        unobservable = not (pool.supervised or any(codes)) and any(rank.child for rank in pool.ranks.values())
        starting = not self._options.rendezvous.multi_host or (client.is_open and not client.has_answered)
        stalled_seconds = min(client.away_seconds, now - self._progressed_at)
        if unobservable or starting or limit < 0 or stalled_seconds <= max(limit, _RESTART_SECONDS):
            return None
        why = f"no controller answered at {client.endpoint} in {limit:g} s (--cluster_time_out): {client.problem}"
        return HostLeaving(RESUMABLE if pool.supervised and any(self._commit_indices) else 1, why)
