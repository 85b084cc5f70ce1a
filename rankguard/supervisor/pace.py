"""Step time and loss as the job goes, and when they are written down."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rankguard.proto import control_pb2 as pb

# The interval is a share of the job's age, so a short job gets a curve and a long one a small log.
_SHARE_OF_AGE = 0.02
_LONGEST_INTERVAL_SECONDS = 60.0


@dataclass(frozen=True)
class Stretch:
    """The means over some steps in a row."""

    step: int  # how many are done
    step_seconds: float
    loss: float | None


class Pace:
    def __init__(self) -> None:
        self._closed_at = -math.inf
        self._step = self._steps = 0
        self._seconds = self._loss = 0.0

    def note(self, reports: Iterable[pb.StepReport]) -> None:
        """Each step once, from the rank that tells of it first."""
        for report in reports:
            self._step, self._steps = report.step + 1, self._steps + 1
            self._seconds += report.seconds
            self._loss += report.value

    def is_due(self, now: float, age: float) -> bool:
        return now - self._closed_at >= min(age * _SHARE_OF_AGE, _LONGEST_INTERVAL_SECONDS)

    def close(self, now: float) -> Stretch | None:
        """The steps since the last call, if there were any."""
        if not self._steps:
            return None
        loss = self._loss / self._steps
        stretch = Stretch(self._step, self._seconds / self._steps, loss if math.isfinite(loss) else None)
        self._closed_at, self._steps, self._seconds, self._loss = now, 0, 0.0, 0.0
        return stretch
