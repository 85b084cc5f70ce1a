"""Compares the replicas' digests, to find a change that nothing reported."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from rankguard.checkpoint.tree import Packed
from rankguard.errors import Corruption
from rankguard.faults.wording import divergence
from rankguard.worker.vote import PeerBadResult, as_int64


def audit(
    items: Mapping[str, Packed], exchange: Callable[[Sequence[int]], list[list[int]]], rank: int, step: int
) -> None:
    """Raises on every rank, or on none."""
    rows = [tuple(row) for row in exchange([as_int64(packed.digest()) for packed in items.values()])]
    if len(camps := Counter(rows)) == 1:
        return
    common, supporters = camps.most_common(1)[0]
    odd = [number for number, row in enumerate(rows) if row != common] if 2 * supporters > len(rows) else []
    keys = [key for index, key in enumerate(items) if len({row[index] for row in rows}) > 1]
    message = divergence(keys, odd, step)
    raise Corruption(message, anonymous=not odd) if rank == min(odd, default=0) else PeerBadResult(message)
