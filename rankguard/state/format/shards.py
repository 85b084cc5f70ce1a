"""Who holds a copy of what. State falls into parts, each being all that the same ranks hold."""

import functools
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

Ranks = tuple[int, ...]  # in ascending order
EVERYONE: Ranks = ()
# For each dimension of a global array, the runs [start, stop) of its indices that a shard has.
Spans = Sequence[Sequence[Sequence[int]]]


class Shard(NamedTuple):
    """What a rank has of an array that is spread over a mesh of ranks."""

    mesh: Ranks
    replicas: Ranks  # those with the same bytes
    spans: Spans


def ranks_of(numbers: Iterable[int], world_size: int) -> Ranks:
    ranks = tuple(sorted(set(numbers)))
    return EVERYONE if len(ranks) == world_size else ranks


def common(groups: Iterable[Ranks]) -> Ranks:
    """They must have a rank in common."""
    limited = [set(group) for group in set(groups) if group]
    return tuple(sorted(set.intersection(*limited))) if limited else EVERYONE


@functools.lru_cache(maxsize=1024)
def replicas_within(holders: Ranks, mesh: Ranks, replicas: Ranks) -> Ranks:
    """Of a shard in an item that these ranks hold. If each of them is on another mesh, all have the same shard."""
    return holders if mesh and len(common([holders, mesh])) == 1 else common([holders, replicas])


@functools.lru_cache(maxsize=1024)
def part_name(ranks: Ranks) -> int:
    """A number that stands for these ranks in messages. It is 0 for all ranks."""
    return xxhash.xxh3_64_intdigest(array("q", ranks).tobytes()) >> 1 if ranks else 0


def extent(spans: Spans) -> list[int]:
    """The shape of the shard."""
    return [sum(stop - start for start, stop in runs) for runs in spans]
