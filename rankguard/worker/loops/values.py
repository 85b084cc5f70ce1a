"""Checks the values that a script passes to `job.update()`: whether they are finite, and whether one spikes."""

import math
import numbers
import statistics
from array import array
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.interface import Objects

_WINDOW = 32
_WARM_UP = 5
_ENTRY_NAME = "recent values/"


def inspect_values(values: Sequence[object], objects: Objects) -> tuple[int, list[float]]:
    """The `bad_value` of a vote, and the scalars among the values."""
    scalars = []
    for position, value in enumerate(values, start=1):
        for finite, scalar in _inspect(value, objects):
            if not finite:
                return position, []
            if scalar is not None:
                scalars.append(scalar)
    return 0, scalars


def _inspect(value: object, objects: Objects) -> Iterator[tuple[bool, float | None]]:
    if found := objects.inspect(value):
        yield found
    elif isinstance(value, numbers.Real):
        yield math.isfinite(value), float(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield bool(np.isfinite(value).all()), None
    elif isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from _inspect(member, objects)
    elif value is not None:
        raise UsageError(f"job.update() takes tensors and numbers, not a {type(value).__qualname__}")


class SpikeDetector:
    """For --spike_factor. Its history is rank-local state, so a step that is redone is judged as it was at first."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._recent: dict[int, array[float]] = {}

    def check(self, scalars: Sequence[float]) -> tuple[int, str]:
        """The `spike` of a vote, and a message about it."""
        for index, value in enumerate(scalars):
            recent = self._recent.setdefault(index, array("d"))
            usual = statistics.median(recent) if len(recent) >= _WARM_UP else 0.0
            if usual and abs(value) > self._factor * usual:
                what = f"scalar {index + 1} of job.update() is {value:.4g}"
                return index + 1, f"{what}, over {self._factor:g} times its usual {usual:.4g}"
            recent.append(abs(value))
            del recent[:-_WINDOW]
        return 0, ""

    def save(self, local_state: LocalState) -> None:
        local_state.update({f"{_ENTRY_NAME}{index}": recent.tobytes() for index, recent in self._recent.items()})

    def load(self, local_state: LocalState) -> None:
        self._recent = {
            int(name.removeprefix(_ENTRY_NAME)): array("d", data)
            for name, data in local_state.items()
            if name.startswith(_ENTRY_NAME)
        }
