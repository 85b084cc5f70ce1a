"""Picks the mark to resume from, and who gives which part of the state to whom."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from rankguard.proto import control_pb2 as pb

_ALL_OF_IT = (0,)


@dataclass(frozen=True)
class Plan:
    mark: int = 0
    step: int = 0
    transfers: Sequence[pb.Transfer] = ()
    outvoted: tuple[int, ...] = ()  # hold the mark, but not the same bytes as most
    disputed: tuple[str, ...] = ()  # the items that differ there
    writers: Mapping[int, int] = field(default_factory=dict)  # for each part, one rank that has it
    unwitnessed: bool = False  # some part is handed on that no second rank has
    unconfirmed: tuple[str, ...] = ()  # the models in such parts that are neither wrapped nor declared
    parted: tuple[str, ...] = ()  # such models that are disputed
    saved: pb.Saved | None = None  # if the state comes from a snapshot or a checkpoint
    from_buddy: bool = False

    @property
    def source(self) -> str:
        if self.saved:
            return "checkpoint" if self.saved.snapshot.path else "buddy" if self.from_buddy else "snapshot"
        return "scratch" if not self.mark else "replica" if self.transfers else "own"


class _Holders:
    """Of one part at one mark."""

    def __init__(self, parts: Mapping[int, pb.Part]) -> None:
        camps = defaultdict(list)
        for rank, part in parts.items():
            camps[frozenset(part.digests.items())].append(rank)
        agreed, self.donors = max(camps.items(), key=lambda camp: len(camp[1]))
        self.agreeing = set(self.donors)
        self.turns: Iterator[int] = cycle(self.donors)
        self.outvoted = parts.keys() - self.agreeing
        self.disputed = {name for digests in camps for name, _ in digests ^ agreed}
        self.unvouched = set(parts[self.donors[0]].unvouched)


def plan_repair(ready: Mapping[int, pb.Ready]) -> Plan:
    """Resumes at the highest mark for which every part of the state exists."""
    copies: dict[int, dict[int, pb.Copy]] = defaultdict(dict)
    for rank, report in ready.items():
        for copy in report.copies:
            copies[copy.mark][rank] = copy
    plans = (_plan_at(mark, copies[mark], ready) for mark in sorted(copies, reverse=True))
    return next(filter(None, plans), Plan())


def _plan_at(mark: int, copies: Mapping[int, pb.Copy], ready: Mapping[int, pb.Ready]) -> Plan | None:
    found: dict[int, dict[int, pb.Part]] = defaultdict(dict)
    effects = defaultdict(set)
    for rank, copy in copies.items():
        for part in copy.parts:
            found[part.name][rank] = part
            effects[part.name].add(copy.effect if copy.HasField("effect") else None)
    holders = {name: _Holders(parts) for name, parts in found.items()}
    transfers, lone = [], set()
    for rank, report in ready.items():
        needs = report.needs[mark].parts if mark in report.needs else _ALL_OF_IT
        # A rank that missed the update takes its effect from its kin, if that is the same for all of them.
        portable = len(effects[needs[0]]) == 1 and None not in effects[needs[0]]
        if not (mark in report.own_marks or (portable and mark in report.voted_marks)) or set(needs) - holders.keys():
            return None
        by_donor: dict[int, list[int]] = {}
        for name in needs:
            if rank not in (part_holders := holders[name]).agreeing:
                donor = next((donor for donor in by_donor if donor in part_holders.agreeing), None)
                by_donor.setdefault(next(part_holders.turns) if donor is None else donor, []).append(name)
                lone |= {name} if len(part_holders.donors) == 1 else set()
        transfers += [pb.Transfer(donor=donor, receiver=rank, parts=names) for donor, names in by_donor.items()]
    return Plan(
        mark=mark,
        step=next(iter(copies.values())).step,
        transfers=transfers,
        outvoted=tuple(sorted({rank for part in holders.values() for rank in part.outvoted})),
        disputed=tuple(sorted({name for part in holders.values() for name in part.disputed})),
        writers={name: part.donors[0] for name, part in holders.items()},
        unwitnessed=bool(lone),
        unconfirmed=tuple(sorted({key for name in lone for key in holders[name].unvouched})),
        parted=tuple(sorted({key for part in holders.values() for key in part.disputed & part.unvouched})),
    )
