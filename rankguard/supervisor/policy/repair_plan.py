"""Picks the commit index to resume from, and who gives which part of the state to whom."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from rankguard.proto import control_pb2 as pb

_ALL_OF_IT = (0,)


@dataclass(frozen=True)
class RepairPlan:
    commit_index: int = 0
    step: int = 0
    transfers: Sequence[pb.Transfer] = ()
    outvoted: tuple[int, ...] = ()  # hold the commit index, but not the same bytes as most, and get theirs
    disputed: tuple[str, ...] = ()  # the items that differ there
    writers: Mapping[int, int] = field(default_factory=dict)  # for each part, one rank that has it
    diverged: tuple[str, ...] = ()  # items whose arrays differ between replicas, and not only their settings
    odd: tuple[int, ...] = ()  # the ranks on which those differ from a majority's
    undeclared_only_copy: tuple[
        str, ...
    ] = ()  # models, neither wrapped nor declared, that come from a lone holder
    undeclared_differing: tuple[str, ...] = ()  # such models that differ between ranks
    saved: pb.SavedSnapshot | None = None  # if the state comes from a snapshot or a checkpoint
    from_buddy: bool = False

    @property
    def source(self) -> str:
        if self.saved:
            return "checkpoint" if self.saved.snapshot.path else "buddy" if self.from_buddy else "snapshot"
        return "scratch" if not self.commit_index else "replica" if self.transfers else "own"


class _Holders:
    """Of one part at one commit index."""

    def __init__(self, parts: Sequence[tuple[list[int], pb.PartSummary]], culprits: set[int], audited: bool) -> None:
        camps = _camps((ranks, part.digests) for ranks, part in parts)
        # A culprit may have stopped at any line of the step, so it never outvotes a healthy rank, or gives to one.
        agreed, donors = max(camps.items(), key=lambda camp: (not culprits.issuperset(camp[1]), len(camp[1])))
        everyone = {rank for ranks, _ in parts for rank in ranks}
        self.agreeing = set(donors)
        self.donors = sorted((len(camps) > 1 and self.agreeing - culprits) or donors)
        self.turns: Iterator[int] = cycle(self.donors)
        self.keeping = everyone if audited else self.agreeing
        self.outvoted = everyone - self.keeping
        self.disputed = {name for digests in camps for name, _ in digests ^ agreed}
        self.undeclared = set(next(part for ranks, part in parts if ranks[0] in self.agreeing).undeclared)
        by_arrays = _camps((ranks, part.arrays) for ranks, part in parts)
        usual, most = max(by_arrays.items(), key=lambda camp: len(camp[1]))
        self.diverged = {
            name for digests in by_arrays for name, digest in digests if dict(usual).get(name, digest) != digest
        }
        self.odd = everyone.difference(most) if self.diverged and 2 * len(most) > len(everyone) else set()
        self.undeclared_differing = (self.diverged if audited else self.disputed) & self.undeclared


def _camps(holdings: Iterable[tuple[list[int], Mapping[str, int]]]) -> dict[frozenset[tuple[str, int]], list[int]]:
    camps: dict[frozenset[tuple[str, int]], list[int]] = defaultdict(list)
    for ranks, digests in holdings:
        camps[frozenset(digests.items())] += ranks
    return camps


def plan_repair(ready: Mapping[int, pb.Ready], culprits: Collection[int] = (), audited: bool = False) -> RepairPlan:
    """Resumes at the highest commit index for which every part of the state exists. Ranks may share one report.

    In a job that is `audited`, a rank keeps its copy even if that differs, as it does if the rank has set a learning
    rate for the broken step and others have not. The ranks compare again once they have redone that step.
    """
    ranks_of = defaultdict(list)
    for rank, report in ready.items():
        ranks_of[id(report)].append(rank)
    reports = [(ranks, ready[ranks[0]]) for ranks in ranks_of.values()]
    copies: dict[int, dict[int, tuple[list[int], pb.CopySummary]]] = defaultdict(dict)
    for ranks, report in reports:
        for copy in report.copies:
            copies[copy.commit_index][ranks[0]] = ranks, copy
    plans = (
        _plan_at(commit_index, list(copies[commit_index].values()), reports, set(culprits), audited)
        for commit_index in sorted(copies, reverse=True)
    )
    return next(filter(None, plans), RepairPlan())


def _plan_at(
    commit_index: int,
    copies: Sequence[tuple[list[int], pb.CopySummary]],
    reports: Sequence[tuple[list[int], pb.Ready]],
    culprits: set[int],
    audited: bool,
) -> RepairPlan | None:
    found, effects = defaultdict(list), defaultdict(set)
    for ranks, copy in copies:
        for part in copy.parts:
            found[part.name].append((ranks, part))
            effects[part.name].add(copy.effect if copy.HasField("effect") else None)
    holders = {name: _Holders(parts, culprits, audited) for name, parts in found.items()}
    lacking: dict[int, list[int]] = {}
    for ranks, report in reports:
        needs = report.needs[commit_index].parts if commit_index in report.needs else _ALL_OF_IT
        # A rank that missed the update takes its effect from its kin, if that is the same for all of them.
        portable = len(effects[needs[0]]) == 1 and None not in effects[needs[0]]
        if (
            not (commit_index in report.own_commits or (portable and commit_index in report.voted_commits))
            or set(needs) - holders.keys()
        ):
            return None
        if names := [name for name in needs if ranks[0] not in holders[name].keeping]:
            lacking |= dict.fromkeys(ranks, names)
    transfers, lone = [], {name for names in lacking.values() for name in names if len(holders[name].agreeing) == 1}
    for rank in sorted(lacking):
        by_donor: dict[int, list[int]] = {}
        for name in lacking[rank]:
            donor = next((donor for donor in by_donor if donor in holders[name].agreeing), None)
            by_donor.setdefault(next(holders[name].turns) if donor is None else donor, []).append(name)
        transfers += [pb.Transfer(donor=donor, receiver=rank, parts=names) for donor, names in by_donor.items()]
    return RepairPlan(
        commit_index=commit_index,
        step=copies[0][1].step,
        transfers=transfers,
        outvoted=tuple(sorted({rank for part in holders.values() for rank in part.outvoted})),
        disputed=tuple(sorted({name for part in holders.values() for name in part.disputed})),
        writers={name: part.donors[0] for name, part in holders.items()},
        diverged=tuple(sorted({name for part in holders.values() for name in part.diverged})),
        odd=tuple(sorted({rank for part in holders.values() for rank in part.odd})),
        undeclared_only_copy=tuple(sorted({key for name in lone for key in holders[name].undeclared})),
        undeclared_differing=tuple(sorted({key for part in holders.values() for key in part.undeclared_differing})),
    )
