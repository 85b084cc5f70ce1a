"""Which snapshot all hosts keep while the next is taken. A host has room for two, so it drops the other first.

The ranks exchange their hosts' holdings, and each draws the same conclusion. There is no I/O here, so the simulation
runs this code too.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

NO_SNAPSHOT = -1
MOST_HELD = 2  # of a host's own ranks, and again of the host whose buddy it is


class Holdings(NamedTuple):
    """One host's snapshots, by their ids."""

    kept: int  # the last that the hosts have agreed on
    own: frozenset[int]
    replicated: frozenset[int]  # those that its buddy has too
    unwritten: frozenset[int]  # those that it must hold on to until they are on disk

    def as_numbers(self) -> list[int]:
        """Equally many for all hosts."""
        sets = (self.own, self.replicated, self.unwritten)
        return [self.kept, *(id_ for ids in sets for id_ in [*sorted(ids), *[NO_SNAPSHOT] * MOST_HELD][:MOST_HELD])]

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> "Holdings":
        starts = range(1, len(numbers), MOST_HELD)
        return cls(numbers[0], *(frozenset(numbers[start : start + MOST_HELD]) - {NO_SNAPSHOT} for start in starts))


def snapshot_to_keep(rows: Iterable[Sequence[int]], by_steps: bool) -> int:
    """`rows` are holdings as numbers. `by_steps` says that the user has asked for a snapshot every so many steps."""
    hosts = [Holdings.from_numbers(row) for row in set(map(tuple, rows))]
    replicated = frozenset.intersection(*(host.replicated for host in hosts))
    candidates = replicated or frozenset.intersection(*(host.own for host in hosts))
    unwritten = frozenset.union(*(host.unwritten for host in hosts))
    # Keeping another means waiting for the disk. Only a bound on the steps that are redone is worth that.
    if len(unwritten) == 1 and unwritten <= candidates and not by_steps:
        return max(unwritten)
    # With no candidate, some host is new, and its share of the kept one is at its buddy.
    return max(candidates or (host.kept for host in hosts))
