"""The tasks of a job, and which of them a step trains."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from rankguard.trainer.errors import nearest
from rankguard.trainer.seeds import derive

DEFAULT = "Default"
RANDOM = "RANDOM"


class TaskSampler:
    def __init__(self, names: Sequence[str], weights: Mapping[str, float] | Sequence[float] | None = None) -> None:
        """Raises ValueError. Without weights, all are equally likely."""
        if not names:
            raise ValueError("there is no task")
        if RANDOM in names:
            raise ValueError(f"a task cannot be named {RANDOM}, which asks for a new head in fine-tuning")
        if len(set(names)) < len(names):
            raise ValueError(f"the task {Counter(names).most_common(1)[0][0]!r} is given twice")
        self.names = list(names)
        self.probabilities = _normalised(self.names, [1.0] * len(names) if weights is None else weights)
        self._drawn = [name for name, probability in self.probabilities.items() if probability]
        self._cumulative = list(accumulate(self.probabilities[name] for name in self._drawn))

    def draw(self, seed: int, step: int) -> str:
        """The same on all ranks, and after any recovery or restart."""
        if len(self._drawn) == 1:
            return self._drawn[0]
        return random.Random(derive(seed, "task", step)).choices(self._drawn, cum_weights=self._cumulative)[0]


def _normalised(names: list[str], weights: Mapping[str, float] | Sequence[float]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        if len(weights) != len(names):
            raise ValueError(f"{len(names)} tasks need {len(names)} weights, not {len(weights)}")
        weights = dict(zip(names, weights, strict=True))
    problems = [f"unknown task {name!r}; {nearest(name, names)}" for name in weights if name not in names]
    problems += [f"the task {name!r} has no weight" for name in names if name not in weights]
    problems += [
        f"the weight of {name!r} should be a finite number from 0 up, not {weight}"
        for name, weight in weights.items()
        if not 0 <= weight < math.inf
    ]
    if problems:
        raise ValueError(", and ".join(problems[:4]))
    largest = max(weights.values())
    if not largest:
        raise ValueError("all weights are 0")
    total = sum(weight / largest for weight in weights.values())  # their own sum may overflow
    return {name: weights[name] / largest / total for name in names}
