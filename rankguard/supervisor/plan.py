"""Picks the mark to resume from, and who gives state to whom."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle

from rankguard.proto import control_pb2 as pb


@dataclass(frozen=True)
class Plan:
    mark: int = 0
    step: int = 0
    transfers: tuple[tuple[int, int], ...] = ()  # donor, receiver
    outvoted: tuple[int, ...] = ()  # hold the mark, but not the same bytes as most
    disputed: tuple[str, ...] = ()  # the items that differ there
    donor: int = 0  # one rank that has the state
    witnesses: int = 0  # ranks whose copies agree
    recalled: str = ""  # the source, if the state comes from a snapshot or a checkpoint

    @property
    def source(self) -> str:
        if not self.mark:
            return "scratch"
        return self.recalled or ("replica" if self.transfers else "own")


def plan_repair(ready: Mapping[int, pb.Ready]) -> Plan:
    """Resumes at the highest mark for which every part of the state exists."""
    holders: dict[int, dict[int, pb.Copy]] = defaultdict(dict)
    for rank, report in ready.items():
        for copy in report.copies:
            holders[copy.mark][rank] = copy
    for mark in sorted(holders, reverse=True):
        # A rank that missed the update takes its effect from a peer, if that is the same for everyone.
        effects = {copy.effect if copy.HasField("effect") else None for copy in holders[mark].values()}
        portable = len(effects) == 1 and None not in effects
        if all(mark in r.own_marks or (portable and mark in r.voted_marks) for r in ready.values()):
            return _plan_from(mark, holders[mark], ready)
    return Plan()


def _plan_from(mark: int, copies: Mapping[int, pb.Copy], ready: Mapping[int, pb.Ready]) -> Plan:
    camps = defaultdict(list)
    for rank, copy in copies.items():
        camps[frozenset(copy.digests.items())].append(rank)
    agreed, donors = max(camps.items(), key=lambda camp: len(camp[1]))
    receivers = sorted(ready.keys() - donors)
    return Plan(
        mark=mark,
        step=copies[donors[0]].step,
        transfers=tuple(zip(cycle(donors), receivers)),
        donor=donors[0],
        witnesses=len(donors),
        outvoted=tuple(rank for rank in receivers if rank in copies),
        disputed=tuple(sorted({name for digests in camps for name, _ in digests ^ agreed})),
    )
