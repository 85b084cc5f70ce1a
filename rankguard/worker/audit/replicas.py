"""Compares each item's digests among the ranks that should hold the same bytes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import xxhash

from rankguard.errors import UsageError
from rankguard.faults.phrases import by_rank, rank_list
from rankguard.state.format.shards import Ranks, part_name
from rankguard.state.format.tree import Digest
from rankguard.worker.comm.exchange import Exchange
from rankguard.worker.step.vote import as_int64

Digests = Mapping[str, Mapping[Ranks, Digest]]  # by item and part
_WIDTH = 4  # item, part, the part's number of ranks, digest


@dataclass(frozen=True)
class Difference:
    key: str
    part: int  # its name
    digests: dict[int, int]  # by rank, within one part

    @property
    def odd(self) -> list[int]:
        """Those that differ from the majority, if there is one."""
        usual, supporters = Counter(self.digests.values()).most_common(1)[0]
        return [rank for rank, digest in self.digests.items() if digest != usual] * (2 * supporters > len(self.digests))


def compare(digests: Digests, exchange: Exchange) -> list[Difference]:
    """Every rank gets the same answer, or raises the same UsageError."""
    keys = sorted(digests)
    row = [
        number
        for index, key in enumerate(keys)
        for ranks, (settings, arrays) in digests[key].items()
        if len(ranks) != 1
        for number in (index, part_name(ranks), len(ranks), as_int64(settings ^ arrays))
    ]
    names = as_int64(xxhash.xxh3_64_intdigest(repr(keys).encode()))
    counts, all_names, lengths = zip(*exchange([len(keys), names, len(row)]), strict=True)
    if len(set(all_names)) > 1:
        protects = by_rank({rank: f"with {count}" for rank, count in enumerate(counts)})
        raise UsageError(f"ranks pass different items to job.protect() ({protects}). All must pass the same names.")
    if not max(lengths):
        return []
    parts: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    for rank, numbers in enumerate(exchange(row + [0] * (max(lengths) - len(row)))):
        for start in range(0, lengths[rank], _WIDTH):
            *part, digest = numbers[start : start + _WIDTH]
            parts[tuple(part)][rank] = digest
    for (index, _, size), found in parts.items():
        if len(found) != (size or len(counts)):
            raise UsageError(
                f"cannot protect {keys[index]!r}: on {rank_list(found)} it counts as held by {size or len(counts)} "
                "ranks, but not on all of those. Each rank of a group must name the same group."
            )
    return [Difference(keys[at], name, found) for (at, name, _), found in parts.items() if len(set(found.values())) > 1]
