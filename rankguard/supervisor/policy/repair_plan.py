"""Picks the commit index to resume from, and who gives which part of the state to whom."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from rankguard.proto import control_pb2 as pb

_ALL_OF_THE_STATE = (0,)  # the one part of a job whose ranks are all replicas
_MOST_DONORS = 4  # of one part to one rank; more would only wait for that rank's own link

_Digests = frozenset[tuple[str, int]]  # each item's name and digest


@dataclass(frozen=True)
class RepairPlan:
    commit_index: int = 0
    step: int = 0
    transfers: Sequence[pb.Transfer] = ()
    outvoted: tuple[int, ...] = ()  # hold the commit index, but not the same bytes as most, and get theirs
    disputed: tuple[str, ...] = ()  # the items that differ there
    inexact: tuple[str, ...] = ()  # items of which some rank gets a peer's in place of its own, which was different
    writers: Mapping[int, int] = field(default_factory=dict)  # for each part, one rank that has it
    diverged: tuple[str, ...] = ()  # items whose arrays differ between replicas, and not only their settings
    outliers: tuple[int, ...] = ()  # the ranks on which those differ from a majority's
    undeclared_only_copy: tuple[str, ...] = ()  # models, neither wrapped nor declared, that come from a lone holder
    undeclared_differing: tuple[str, ...] = ()  # such models that differ between ranks
    saved: pb.SavedSnapshot | None = None  # if the state comes from a snapshot or a checkpoint
    from_buddy: bool = False

    @property
    def source(self) -> str:
        """As the `recovered` event names it."""
        if self.saved and self.saved.snapshot.path:
            return "checkpoint"
        if self.saved:
            return "buddy" if self.from_buddy else "snapshot"
        if not self.commit_index:
            return "scratch"
        return "replica" if self.transfers else "own"


class _Holders:
    """The ranks that hold one part at one commit index, and how their copies differ."""

    def __init__(self, parts: Sequence[tuple[list[int], pb.PartSummary]], culprits: set[int], audited: bool) -> None:
        everyone = {rank for ranks, _ in parts for rank in ranks}
        versions = _group_by_digests((ranks, part.digests) for ranks, part in parts)
        # A culprit may have stopped at any line of the step, so it never outvotes a healthy rank, or gives to one.
        chosen = max(versions, key=lambda digests: (not culprits.issuperset(versions[digests]), len(versions[digests])))
        self.agreeing = set(versions[chosen])
        healthy = self.agreeing - culprits
        self.donors = sorted(healthy if healthy and len(versions) > 1 else self.agreeing)
        self.next_donors: Iterator[int] = cycle(self.donors)
        self.next_other_donors: Iterator[int] = cycle(reversed(self.donors))
        self.keeping = everyone if audited else self.agreeing  # these keep their own copy
        self.outvoted = everyone - self.keeping
        self.disputed = {name for digests in versions for name, _ in digests ^ chosen}

        by_arrays = _group_by_digests((ranks, part.arrays) for ranks, part in parts)
        commonest, its_ranks = max(by_arrays.items(), key=lambda version: len(version[1]))
        usual = dict(commonest)
        self.diverged = {name for digests in by_arrays for name, digest in digests if usual.get(name, digest) != digest}
        has_majority = 2 * len(its_ranks) > len(everyone)
        self.outliers = everyone.difference(its_ranks) if self.diverged and has_majority else set()

        given = next(part for ranks, part in parts if ranks[0] in self.agreeing)
        # Audits leave out the objects that have come to differ between the replicas.
        self.differing = set(given.digests) - set(given.arrays)
        self.undeclared = set(given.undeclared)
        self.undeclared_differing = (self.diverged if audited else self.disputed) & self.undeclared


def _group_by_digests(copies: Iterable[tuple[list[int], Mapping[str, int]]]) -> dict[_Digests, list[int]]:
    ranks_with: dict[_Digests, list[int]] = defaultdict(list)
    for ranks, digests in copies:
        ranks_with[frozenset(digests.items())] += ranks
    return ranks_with


def plan_repair(ready: Mapping[int, pb.Ready], culprits: Collection[int] = (), audited: bool = False) -> RepairPlan:
    """Resumes at the highest commit index for which every part of the state exists. Ranks may share one report.

    In a job that is `audited`, a rank keeps its copy even if that differs, as it does if the rank has set a learning
    rate for the interrupted step and others have not. The ranks compare again once they have redone that step.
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
    """None if some rank cannot get to that commit index."""
    summaries = defaultdict(list)
    effects = defaultdict(set)
    for ranks, copy in copies:
        for part in copy.parts:
            summaries[part.name].append((ranks, part))
            effects[part.name].add(copy.effect if copy.HasField("effect") else None)
    holders = {name: _Holders(parts, culprits, audited) for name, parts in summaries.items()}

    lacking: dict[int, list[int]] = {}  # by rank, the parts that it must receive
    for ranks, report in reports:
        needs = report.needs[commit_index].parts if commit_index in report.needs else _ALL_OF_THE_STATE
        # A rank that missed the update takes its effect from ranks like it, if that is the same for all of them.
        can_borrow_effect = len(effects[needs[0]]) == 1 and None not in effects[needs[0]]
        has_local_state = commit_index in report.own_commits or (
            can_borrow_effect and commit_index in report.voted_commits
        )
        if not has_local_state or any(name not in holders for name in needs):
            return None
        if names := [name for name in needs if ranks[0] not in holders[name].keeping]:
            lacking |= dict.fromkeys(ranks, names)

    sent = {name for names in lacking.values() for name in names}
    only_copies = {name for name in sent if len(holders[name].agreeing) == 1}
    inexact = {key for name in sent for key in holders[name].differing}
    inexact.update(key for part in holders.values() if part.outvoted for key in part.disputed)
    return RepairPlan(
        commit_index=commit_index,
        step=copies[0][1].step,
        transfers=[transfer for rank in sorted(lacking) for transfer in _transfers_to(rank, lacking[rank], holders)],
        outvoted=tuple(sorted({rank for part in holders.values() for rank in part.outvoted})),
        disputed=tuple(sorted({name for part in holders.values() for name in part.disputed})),
        inexact=tuple(sorted(inexact)),
        writers={name: part.donors[0] for name, part in holders.items()},
        diverged=tuple(sorted({name for part in holders.values() for name in part.diverged})),
        outliers=tuple(sorted({rank for part in holders.values() for rank in part.outliers})),
        undeclared_only_copy=tuple(sorted({key for name in only_copies for key in holders[name].undeclared})),
        undeclared_differing=tuple(sorted({key for part in holders.values() for key in part.undeclared_differing})),
    )


def _transfers_to(receiver: int, parts: Iterable[int], holders: Mapping[int, _Holders]) -> list[pb.Transfer]:
    """A donor that gives this rank one part also gives the others that it has. Otherwise donors take turns."""
    parts_from: dict[int, list[int]] = {}
    for name in parts:
        donor = next((donor for donor in parts_from if donor in holders[name].agreeing), None)
        if donor is None:
            donor = next(holders[name].next_donors)
        parts_from.setdefault(donor, []).append(name)
    chosen = set(parts_from)
    transfers = []
    for donor, names in parts_from.items():
        others = [other for name in names for other in _add_donors(chosen, holders[name])]
        transfers.append(pb.Transfer(donor=donor, receiver=receiver, parts=names, other_donors=others))
    return transfers


def _add_donors(chosen: set[int], part: _Holders) -> list[int]:
    """Adds to a rank's donors until enough of them have this part, and returns the new ones."""
    missing = min(_MOST_DONORS, len(part.donors)) - len(chosen & part.agreeing)
    added = list(islice((donor for donor in part.next_other_donors if donor not in chosen), max(0, missing)))
    chosen.update(added)
    return added
