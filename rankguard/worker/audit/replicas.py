"""Compares each item's digests among the ranks that should hold the same bytes."""

import os
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import xxhash

from rankguard.errors import UsageError
from rankguard.faults.phrases import by_rank, rank_list
from rankguard.state.format.local_state import FOUND
from rankguard.state.format.shards import Ranks, part_name
from rankguard.state.format.tree import Digest
from rankguard.worker.comm.exchange import Exchange, as_int64
from rankguard.worker.monitor.base import Monitor

Digests = Mapping[str, Mapping[Ranks, Digest]]  # by item and part
_NUMBERS_PER_PART = 4  # the item's index, the part's name, its number of ranks, its digest


@dataclass(frozen=True)
class Difference:
    key: str
    part: int  # its name
    digests: dict[int, int]  # by rank, within one part

    @property
    def outliers(self) -> list[int]:
        """The ranks that differ from the majority, if there is one."""
        [(usual, count)] = Counter(self.digests.values()).most_common(1)
        if 2 * count <= len(self.digests):
            return []
        return [rank for rank, digest in self.digests.items() if digest != usual]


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
    keys_digest = as_int64(xxhash.xxh3_64_intdigest(repr(keys).encode()))
    counts, keys_digests, lengths = zip(*exchange([len(keys), keys_digest, len(row)]), strict=True)
    if len(set(keys_digests)) > 1:
        protects = by_rank({rank: f"with {count}" for rank, count in enumerate(counts)})
        raise UsageError(f"ranks pass different items to job.protect() ({protects}). All must pass the same names.")
    if not any(lengths):
        return []
    padding = [0] * (max(lengths) - len(row))
    parts: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    for rank, numbers in enumerate(exchange(row + padding)):
        for start in range(0, lengths[rank], _NUMBERS_PER_PART):
            *part, digest = numbers[start : start + _NUMBERS_PER_PART]
            parts[tuple(part)][rank] = digest
    differences = []
    for (index, name, size), found in parts.items():
        holders = size or len(counts)  # a part that names no ranks is held by all
        if len(found) != holders:
            raise UsageError(
                f"cannot protect {keys[index]!r}: on {rank_list(found)} it counts as held by {holders} "
                "ranks, but not on all of those. Each rank of a group must name the same group."
            )
        if len(set(found.values())) > 1:
            differences.append(Difference(keys[index], name, found))
    return differences


def note_difference(key: str, monitor: Monitor, warning: str) -> None:
    """For an item that may go on differing. `warning` is for one that the script has named."""
    if key.startswith(FOUND):
        why = "it has come to differ between ranks, and a repaired rank gets a peer's"
        monitor.note_inexact(key.removeprefix(FOUND), why)
    else:
        monitor.advise(f"{key!r} {warning}")


def refuse_differences(
    differences: Iterable[Difference], must_be_equal: Container[str], step: int, monitor: Monitor
) -> None:
    """For differences that are the script's doing. Those in other items, and in found ones, get only a warning."""
    for difference in differences:
        key = difference.key
        if key not in must_be_equal or key.startswith(FOUND):
            warning = "differs between ranks, but a repaired rank gets a peer's; use rankguard.per_rank()"
            note_difference(key, monitor, warning)
            continue
        first = min(difference.digests)
        others = [rank for rank, digest in difference.digests.items() if digest != difference.digests[first]]
        differs = f"on {rank_list(others)} it differs from rank {first}'s"
        if step:
            differs += f" at step {step}"
        if len(difference.digests) < int(os.environ.get("WORLD_SIZE", "1")):
            raise UsageError(
                f"cannot protect {key!r}: {differs}, though its wrapper, mesh or rankguard.per_group() says that "
                f"{rank_list(difference.digests)} hold the same. Check that group."
            )
        raise UsageError(
            f"cannot protect {key!r}: {differs}, so no rank could repair another's. Mark what is each "
            "rank's own with rankguard.per_rank(), name the ranks that share it with rankguard.per_group(), or, "
            "with torch, wrap a model in DistributedDataParallel."
        )
