"""The guard of --spike_factor: a value passed to update() that is far above its recent ones."""

import statistics
from array import array
from collections.abc import Sequence

from rankguard.state.format.local_state import LocalState
from rankguard.worker.step.vote import Spiked

_WINDOW = 32
_WARM_UP = 5
_ENTRY_NAME = "recent values/"


class Spikes:
    """Its memory is rank-local state, so a step that is redone is judged as it was the first time."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: dict[int, array[float]] = {}

    def judge(self, scalars: Sequence[float]) -> Spiked | None:
        for index, value in enumerate(scalars):
            recent = self._recent.setdefault(index, array("d"))
            usual = statistics.median(recent) if len(recent) >= _WARM_UP else 0.0
            if usual and abs(value) > self._factor * usual:
                what = f"scalar {index + 1} of job.update() is {value:.4g}"
                return Spiked(index + 1, f"{what}, over {self._factor:g} times its usual {usual:.4g}")
            recent.append(abs(value))
            del recent[:-_WINDOW]
        return None

    def save(self, local_state: LocalState) -> None:
        local_state.update({f"{_ENTRY_NAME}{index}": recent.tobytes() for index, recent in self._recent.items()})

    def load(self, local_state: LocalState) -> None:
        self._recent = {
            int(name[len(_ENTRY_NAME) :]): array("d", data)
            for name, data in local_state.items()
            if name.startswith(_ENTRY_NAME)
        }
