"""Compares the state of two runs, commit by commit."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from rankguard.cli.drill.trial import Trial
from rankguard.faults.phrases import rank_list
from rankguard.proto.drill_folder import StateDigests

_ITEMS_SHOWN = 6
_STEP_COUNT = "the number of steps"


@dataclass(frozen=True)
class StateDifference:
    step: int  # how many were done
    time: float  # in the second of the two runs
    what: str

    def __str__(self) -> str:
        when = f"after step {self.step - 1}" if self.step else "before the first step"
        return f"{when}, in {self.what}"


@dataclass(frozen=True)
class _Pair:
    """One rank's state at one commit, in both runs."""

    rank: int
    state: StateDigests  # of the second run
    has_same_step: bool
    items: list[str]  # those that differ
    variables: list[str]  # likewise, with the generators


def differing_variables(first: Trial, second: Trial, before: float = math.inf) -> set[str]:
    """Those that differ at some commit, which the second run has made before that time."""
    pairs = (pair for at_commit in _pairs(first, second) for pair in at_commit if pair.state.time < before)
    return {name for pair in pairs for name in pair.variables}


def first_difference(first: Trial, second: Trial, left_out: Collection[str] = ()) -> StateDifference | None:
    """A rank that was killed may have no record of some commit. Its next record shows the same difference."""
    for pairs in _pairs(first, second):
        differing: dict[str, list[int]] = {}
        for pair in pairs:
            names = dict.fromkeys([*pair.items, *(name for name in pair.variables if name not in left_out)])
            for what in map(repr, names) if pair.has_same_step else [_STEP_COUNT]:
                differing.setdefault(what, []).append(pair.rank)
        if differing:
            items = [f"{what} on {rank_list(ranks)}" for what, ranks in differing.items()]
            more = f" and {len(items) - _ITEMS_SHOWN} more" if len(items) > _ITEMS_SHOWN else ""
            return StateDifference(pairs[0].state.step, pairs[0].state.time, ", ".join(items[:_ITEMS_SHOWN]) + more)
    if first.steps != second.steps:
        return StateDifference(min(first.steps, second.steps), math.inf, _STEP_COUNT)
    return None


def first_difference_in_items(first: Trial, second: Trial) -> StateDifference | None:
    return first_difference(first, second, left_out=differing_variables(first, second))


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


def _pairs(first: Trial, second: Trial) -> Iterator[list[_Pair]]:
    """Those of each commit. A global generator counts only if it began alike, since most scripts leave one unseeded."""
    ranks = [
        (rank, ours, theirs, _differing(ours[min(ours)].generators, theirs[min(theirs)].generators))
        for rank, (ours, theirs) in enumerate(zip(first.states, second.states, strict=True))
        if ours and theirs
    ]
    for commit_index in sorted({commit_index for of_rank in second.states for commit_index in of_rank}):
        yield [
            _pair(rank, ours[commit_index], theirs[commit_index], unseeded)
            for rank, ours, theirs, unseeded in ranks
            if commit_index in ours and commit_index in theirs
        ]


def _pair(rank: int, one: StateDigests, other: StateDigests, unseeded: list[str]) -> _Pair:
    generators = [f"{name} generator" for name in _differing(one.generators, other.generators) if name not in unseeded]
    # After a fault, large found state may become a shared item some steps later, and is compared from then on.
    shared_in_one = _not_yet_shared(one, other) | _not_yet_shared(other, one)
    items = [name for name in _differing(one.digests, other.digests) if name not in shared_in_one]
    variables = [name for name in _differing(one.variables, other.variables) if not _is_in(name, shared_in_one)]
    return _Pair(rank, other, one.step == other.step, items, variables + generators)


def _not_yet_shared(state: StateDigests, other: StateDigests) -> set[str]:
    """The items of the other run that are still variables in this one."""
    missing = other.digests.keys() - state.digests.keys()
    return {item for item in missing if any(_is_in(name, {item}) for name in state.variables)}


def _is_in(variable: str, items: set[str]) -> bool:
    return any(variable == item or variable.startswith(f"{item}.") for item in items)


def _differing(one: Mapping[str, int], other: Mapping[str, int]) -> list[str]:
    """With the names that only one side has."""
    return [name for name in {**one, **other} if one.get(name) != other.get(name)]
