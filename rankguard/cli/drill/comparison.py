"""Compares the protected state of two runs, commit by commit."""

import math
from dataclasses import dataclass

from rankguard.cli.drill.trial import Trial
from rankguard.faults.phrases import rank_list

_ITEMS_SHOWN = 4
_STEP_COUNT = "the number of steps"


@dataclass(frozen=True)
class StateDifference:
    step: int  # how many were done
    time: float  # in the second of the two runs
    what: str

    def __str__(self) -> str:
        when = f"after step {self.step - 1}" if self.step else "before the first step"
        return f"{when}, in {self.what}"


def first_difference(first: Trial, second: Trial) -> StateDifference | None:
    """A rank that was killed may have no record of some commit. Its next record shows the same difference."""
    for commit_index in sorted({commit_index for of_rank in second.states for commit_index in of_rank}):
        pairs = {
            rank: (ours[commit_index], theirs[commit_index])
            for rank, (ours, theirs) in enumerate(zip(first.states, second.states, strict=True))
            if commit_index in ours and commit_index in theirs
        }
        differing: dict[str, list[int]] = {}
        for rank, (one, other) in pairs.items():
            keys = [key for key in one.digests | other.digests if one.digests.get(key) != other.digests.get(key)]
            for what in map(repr, keys) if one.step == other.step else [_STEP_COUNT]:
                differing.setdefault(what, []).append(rank)
        if differing:
            _, state = next(iter(pairs.values()))
            items = [f"{what} on {rank_list(ranks)}" for what, ranks in differing.items()]
            return StateDifference(state.step, state.time, ", ".join(items[:_ITEMS_SHOWN]))
    if first.steps != second.steps:
        return StateDifference(min(first.steps, second.steps), math.inf, _STEP_COUNT)
    return None


def unseeded_generators(first: Trial, second: Trial) -> list[str]:
    """The global generators that began in another state in each run, and that the loop draws from."""
    names = set()
    for ours, theirs in zip(first.states, second.states, strict=True):
        if ours and theirs:
            at_start = ours[min(ours)].generators
            at_end = ours[max(ours)].generators
            at_other_start = theirs[min(theirs)].generators
            for name, digest in at_start.items():
                if digest not in (at_end.get(name), at_other_start.get(name)):
                    names.add(name)
    return sorted(names)
