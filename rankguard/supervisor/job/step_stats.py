"""Step time and loss as the job goes, and when they are written down."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor import events
from rankguard.supervisor.cluster.outbox import Outbox
from rankguard.supervisor.job.recovery_round import Goodput

# The interval is a share of the job's age, so a short job gets a curve and a long one a small log.
_SHARE_OF_AGE = 0.02
_LONGEST_INTERVAL_SECONDS = 60.0
_RECENT_STEPS = 20


class StepTracker:
    def __init__(self, outbox: Outbox, goodput: Goodput) -> None:
        self._out, self._goodput = outbox, goodput
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)  # seconds and loss
        self._step, self._stepped_at = 0, 0.0
        self._all_steps, self._all_seconds = 0, 0.0
        self._announced_at = -math.inf
        self._steps, self._seconds, self._loss = 0, 0.0, 0.0  # since then

    def note(self, reports: Iterable[pb.StepReport], now: float) -> None:
        """Each step once, from the rank that tells of it first."""
        for report in reports:
            self._step, self._stepped_at = report.step + 1, now
            self._recent.append((report.seconds, report.value))
            self._steps += 1
            self._seconds += report.seconds
            self._loss += report.value
            self._all_steps += 1
            self._all_seconds += report.seconds

    def account(self, now: float) -> tuple[float, float | None]:
        """The seconds since training began, and the goodput so far if that is known."""
        self._goodput.write(counters := pb.Counters(), now)
        elapsed = counters.elapsed_seconds
        if not self._goodput.known:
            return elapsed, None
        return elapsed, min(max(counters.useful_seconds / elapsed, 0.0), 1.0) if elapsed else 1.0

    def is_due(self, now: float) -> bool:
        age, _ = self.account(now)
        return now - self._announced_at >= min(age * _SHARE_OF_AGE, _LONGEST_INTERVAL_SECONDS)

    def announce(self, now: float) -> None:
        """The means since the last time, if there were any steps."""
        if steps := self._steps:
            loss, (_, goodput) = _finite(self._loss / steps), self.account(now)
            self._out.announce(events.progress(self._step, self._seconds / steps, loss, goodput))
            self._announced_at, self._steps, self._seconds, self._loss = now, 0, 0.0, 0.0

    def lately(self, epoch: float) -> pb.StepStats | None:
        if not self._recent:
            return None
        return pb.StepStats(
            step_seconds=fmean(seconds for seconds, _ in self._recent),
            loss=_finite(sum(loss for _, loss in self._recent) / len(self._recent)),
            time=epoch + self._stepped_at,
            steps=self._all_steps,
            seconds=self._all_seconds,
        )


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
