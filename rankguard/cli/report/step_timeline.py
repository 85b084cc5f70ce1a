"""When the job reached each step. A log has the times of only some steps, so the rest are estimated."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepTime:
    time: float
    step: int
    step_seconds: float = 0.0  # the mean of the steps that led here; if it is set, `time` may be long after them


class StepTimeline:
    """Holds only the steps that no roll-back has undone."""

    def __init__(self) -> None:
        self._points: list[StepTime] = []

    def add(self, point: StepTime) -> None:
        self._points.append(point)

    def go_back_to(self, step: int) -> float | None:
        """Drops the later steps. Returns when the work on them began, or None if there are none."""
        later = None
        while self._points and self._points[-1].step > step:
            later = self._points.pop()
        if not later:
            return None
        if not self._points:
            return later.time
        earlier = self._points[-1]
        step_seconds = later.step_seconds or (later.time - earlier.time) / (later.step - earlier.step)
        return min(later.time, earlier.time + (step - earlier.step) * step_seconds)

    def arrival_at(self, step: int) -> float | None:
        """When the job reached the step that it is stuck in, if its pace is known."""
        step_seconds = 0.0
        for point in reversed(self._points):
            step_seconds = step_seconds or point.step_seconds
            if point.step < step or not point.step_seconds:
                known = step_seconds or point.step == step
                return point.time + max(0, step - point.step) * step_seconds if known else None
        return None
