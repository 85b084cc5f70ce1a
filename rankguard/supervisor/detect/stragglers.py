"""Detects a rank that is steadily slower in its own work. Ranks run in lockstep, so it shows in how little it waits."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from rankguard.supervisor.cluster.ranks import Rank

# Samples in a window, and the difference in the share of them that is beyond chance. A small one takes longer to see.
_SCALES = ((60, 0.25), (600, 0.1))
_LEAST_STEPS = 3
_LEAST_RATIO = 1.2
_WINDOWS_IN_A_ROW = 2


@dataclass(frozen=True)
class Straggler:
    rank: Rank
    own_seconds: float  # in a step
    usual_seconds: float

    @property
    def slowdown(self) -> float:
        return self.own_seconds / self.usual_seconds


@dataclass
class _Window:
    samples: int
    difference: float
    began: float = 0.0
    first_step: int = 0
    start: dict[int, tuple[int, int]] = field(default_factory=dict)  # by rank: all samples, and those at work
    streaks: Counter[int] = field(default_factory=Counter)
    found: list[Straggler] = field(default_factory=list)  # when it last closed

    def close_if_full(self, ranks: Collection[Rank], now: float) -> list[Straggler]:
        if self.start and not all(map(self._is_full_for, ranks)):
            return []
        step = min(rank.health.step for rank in ranks)
        found = []
        if self.start:
            found = self._stragglers(ranks, (now - self.began) / (step - self.first_step))
            self.found = found
        self.start = {rank.number: (rank.health.samples, rank.health.working_samples) for rank in ranks}
        self.first_step = step
        self.began = now
        return found

    def _stragglers(self, ranks: Collection[Rank], step_seconds: float) -> list[Straggler]:
        # A rank takes no samples in declared work, while its peers wait.
        total = max(rank.health.samples - self.start[rank.number][0] for rank in ranks)
        shares = {rank.number: (rank.health.working_samples - self.start[rank.number][1]) / total for rank in ranks}
        usual = max(statistics.median_low(shares.values()), 1 / self.samples)
        threshold = max(usual + self.difference, usual * _LEAST_RATIO)
        self.streaks = Counter({rank: self.streaks[rank] + 1 for rank, share in shares.items() if share > threshold})
        steady = (rank for rank in ranks if self.streaks[rank.number] >= _WINDOWS_IN_A_ROW)
        return [Straggler(rank, shares[rank.number] * step_seconds, usual * step_seconds) for rank in steady]

    def _is_full_for(self, rank: Rank) -> bool:
        samples = rank.health.samples - self.start[rank.number][0]
        return samples >= self.samples and rank.health.step - self.first_step >= _LEAST_STEPS


class StragglerDetector:
    def __init__(self) -> None:
        self._windows = [_Window(*scale) for scale in _SCALES]
        self._reported: dict[int, float] = {}

    def restart(self) -> None:
        for window in self._windows:
            window.start = {}

    def slowdowns(self) -> dict[int, float]:
        """Of the ranks that are stragglers now."""
        return {found.rank.number: found.slowdown for window in reversed(self._windows) for found in window.found}

    def check(self, ranks: Collection[Rank], now: float) -> Iterator[Straggler]:
        """Each is named once, and again if it gets twice as slow."""
        if len(ranks) < 2:
            return
        for window in self._windows:
            for straggler in window.close_if_full(ranks, now):
                if straggler.own_seconds > 2 * self._reported.get(straggler.rank.number, 0.0):
                    self._reported[straggler.rank.number] = straggler.own_seconds
                    yield straggler
