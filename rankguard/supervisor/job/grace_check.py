"""Holds the time that a save on a signal would take against the time that the job has for it, and says what to set."""

import math

from rankguard.common.quantities import format_duration
from rankguard.faults.classify import signal_name
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import USUAL_GRACE_SECONDS
from rankguard.supervisor import notices
from rankguard.supervisor.job.pending_end import STEP_SHARE_OF_GRACE

_TIGHT = 0.8  # of the grace: an estimate is not exact
_AMPLE = 0.6  # below this, a warning is taken back
_SAVES_TO_ALLOW_FOR = 2  # the signal may come while another is being written
_ROUND_TO_SECONDS = 10
_SECONDS_TO_EXIT = 20  # after the save, before the scheduler kills


class GraceCheck:
    def __init__(self) -> None:
        self._estimates: dict[int, pb.SaveEstimate] = {}  # by slot
        self._has_news = False
        self._advised = 0  # the timeout that the last notice has named
        self._has_warned = False

    def note_estimate(self, slot: int, estimate: pb.SaveEstimate) -> None:
        self._estimates[slot] = estimate
        self._has_news = True

    def check(self, step_seconds: float) -> pb.Notice | None:
        """It speaks once, and again only if its advice no longer holds."""
        if not self._has_news:
            return None
        self._has_news = False
        slowest = max(self._estimates.values(), key=lambda estimate: estimate.seconds)
        grace = min(estimate.grace_seconds for estimate in self._estimates.values())
        needed = slowest.seconds + min(step_seconds, STEP_SHARE_OF_GRACE * grace)
        timeout = _SAVES_TO_ALLOW_FOR * slowest.seconds + min(step_seconds, slowest.seconds)
        timeout = math.ceil(timeout / _ROUND_TO_SECONDS) * _ROUND_TO_SECONDS
        is_new = needed > _TIGHT * self._advised
        cost = _cost(slowest, needed)
        if needed > _TIGHT * grace and (is_new or not self._has_warned):
            self._has_warned = True
            self._advised = timeout
            return notices.warning(
                f"{cost}, and the job has {format_duration(grace)} for it. A save that is late loses all steps since "
                f"the last checkpoint. Set --shutdown_timeout={timeout}, and {_scheduler_settings(slowest, timeout)}"
            )
        if self._has_warned and needed < _AMPLE * grace and slowest.measured:
            self._has_warned = False
            self._advised = 0
            return notices.info(f"{cost}, so the {format_duration(grace)} of --shutdown_timeout are enough after all")
        if needed > _TIGHT * USUAL_GRACE_SECONDS and is_new and slowest.scheduler and not self._has_warned:
            self._advised = min(timeout, math.ceil(grace))
            return notices.info(
                f"{cost}. --shutdown_timeout allows that, but the scheduler's default of {USUAL_GRACE_SECONDS:g} s "
                f"may not: {_scheduler_settings(slowest, self._advised)}"
            )
        return None


def _cost(estimate: pb.SaveEstimate, seconds: float) -> str:
    basis = "its last checkpoint" if estimate.measured else "an estimate"
    size = f"{estimate.bytes / 1e9:,.1f} GB" if estimate.bytes >= 1e9 else f"{estimate.bytes / 1e6:,.1f} MB"
    signal = signal_name(estimate.signal)
    return f"a save on {signal} would take about {format_duration(seconds)} (by {basis}, for {size} on a host)"


def _scheduler_settings(estimate: pb.SaveEstimate, timeout: int) -> str:
    seconds = timeout + _SECONDS_TO_EXIT
    signal = signal_name(estimate.signal).removeprefix("SIG")
    slurm = (
        f"under Slurm give sbatch --signal={signal}@{seconds} for the time limit, and ask the site for "
        f"KillWait={seconds} for scancel and GraceTime={seconds} for preemption"
    )
    kubernetes = f"under Kubernetes set terminationGracePeriodSeconds: {seconds}"
    settings = {pb.SaveEstimate.SLURM: slurm, pb.SaveEstimate.KUBERNETES: kubernetes}
    return settings.get(estimate.scheduler, f"have the scheduler wait {seconds} s: {slurm}; {kubernetes}")
