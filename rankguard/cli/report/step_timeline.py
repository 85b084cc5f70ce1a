"""When the job stood at which step. A log has only some of them, so the rest is estimated."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Sighting:
    time: float
    step: int
    step_seconds: float = 0.0  # of the steps that led here. Such a sighting may be noted long after the last of them.


class Trail:
    """Holds only the steps that still count."""

    def __init__(self) -> None:
        self._sightings: list[Sighting] = []

    def note(self, sighting: Sighting) -> None:
        self._sightings.append(sighting)

    def go_back_to(self, step: int) -> float | None:
        """When the work that is now lost began, if any is."""
        later = None
        while self._sightings and self._sightings[-1].step > step:
            later = self._sightings.pop()
        if not (later and self._sightings):
            return later.time if later else None
        earlier = self._sightings[-1]
        step_seconds = later.step_seconds or (later.time - earlier.time) / (later.step - earlier.step)
        return min(later.time, earlier.time + (step - earlier.step) * step_seconds)

    def arrival_at(self, step: int) -> float | None:
        """When the job reached the step that it is stuck in, if its pace is known."""
        step_seconds = 0.0
        for sighting in reversed(self._sightings):
            step_seconds = step_seconds or sighting.step_seconds
            if sighting.step < step or not sighting.step_seconds:
                known = step_seconds or sighting.step == step
                return sighting.time + max(0, step - sighting.step) * step_seconds if known else None
        return None
