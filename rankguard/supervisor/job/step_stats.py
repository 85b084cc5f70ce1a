"""Step time and loss as the job goes, and when they are written down."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import notices
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.job.goodput import Goodput

# The interval is a share of the job's age, so a short job gets a curve and a long one a small log.
_SHARE_OF_AGE = 0.02
_LONGEST_INTERVAL_SECONDS = 60.0
_RECENT_STEPS = 20


@dataclass
class _Totals:
    steps: int = 0
    seconds: float = 0.0
    loss: float = 0.0

    def add(self, report: pb.StepReport) -> None:
        self.steps += 1
        self.seconds += report.seconds
        self.loss += report.value


class StepTracker:
    def __init__(self, outbox: Outbox, goodput: Goodput) -> None:
        self._outbox = outbox
        self._goodput = goodput
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)  # seconds and loss
        self._step = 0
        self._stepped_at = 0.0
        self._announced_at = -math.inf
        self._all = _Totals()
        self._unannounced = _Totals()

    def note(self, reports: Iterable[pb.StepReport], now: float) -> None:
        """Each step once, from the rank that tells of it first."""
        for report in reports:
            self._step = report.step + 1
            self._stepped_at = now
            self._recent.append((report.seconds, report.value))
            self._all.add(report)
            self._unannounced.add(report)

    @property
    def step_seconds(self) -> float:
        """The mean of the last few steps, or 0."""
        return fmean(seconds for seconds, _ in self._recent) if self._recent else 0.0

    def is_due(self, now: float) -> bool:
        return now - self._announced_at >= min(self._goodput.elapsed(now) * _SHARE_OF_AGE, _LONGEST_INTERVAL_SECONDS)

    def announce(self, now: float) -> None:
        """The means since the last time, if there were any steps."""
        totals = self._unannounced
        if not totals.steps:
            return
        seconds = totals.seconds / totals.steps
        loss = _finite(totals.loss / totals.steps)
        self._outbox.announce(notices.progress(self._step, seconds, loss, self._goodput.share_so_far(now)))
        self._announced_at = now
        self._unannounced = _Totals()

    def recent(self, epoch: float) -> pb.StepStats | None:
        if not self._recent:
            return None
        return pb.StepStats(
            step_seconds=self.step_seconds,
            loss=_finite(sum(loss for _, loss in self._recent) / len(self._recent)),
            time=epoch + self._stepped_at,
            steps=self._all.steps,
            seconds=self._all.seconds,
        )


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
