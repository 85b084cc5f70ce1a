"""When the job stood at which step. A log has only some of them, so the rest is estimated."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepTime:
    time: float
    step: int
    step_seconds: float = 0.0  # of the steps that led here. Such a sighting may be noted long after the last of them.


class StepTimeline:
    """Holds only the steps that still count."""

    def __init__(self) -> None:
        self._probe_results: list[StepTime] = []

    def note(self, sighting: StepTime) -> None:
        self._probe_results.append(sighting)

    def go_back_to(self, step: int) -> float | None:
        """When the work that is now lost began, if any is."""
        later = None
        while self._probe_results and self._probe_results[-1].step > step:
            later = self._probe_results.pop()
        if not (later and self._probe_results):
            return later.time if later else None
        earlier = self._probe_results[-1]
        step_seconds = later.step_seconds or (later.time - earlier.time) / (later.step - earlier.step)
        return min(later.time, earlier.time + (step - earlier.step) * step_seconds)

    def arrival_at(self, step: int) -> float | None:
        """When the job reached the step that it is stuck in, if its pace is known."""
        step_seconds = 0.0
        for sighting in reversed(self._probe_results):
            step_seconds = step_seconds or sighting.step_seconds
            if sighting.step < step or not sighting.step_seconds:
                known = step_seconds or sighting.step == step
                return sighting.time + max(0, step - sighting.step) * step_seconds if known else None
        return None
