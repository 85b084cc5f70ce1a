"""How a loader cuts an epoch's samples into batches. With it, a count of batches is a count of samples."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

# Checkpoints store the name of an order, and it is compared on resuming, so these must never change.
IN_ORDER = "in order"
SHUFFLED = "shuffled with seed {}"


@dataclass(frozen=True)
class Batching:
    """Each round of batches takes the next samples of one order, and the replicas take them in turn."""

    batch_size: int  # 0 if the loader does not tell
    samples: int = 0  # in the order; 0 if the batches are not known to be cut from one
    order: str = ""  # its name, if it is the same on any rank of any job; else each rank has its own
    replicas: int = 1
    drops_samples: bool = False  # those that do not go round the replicas, as the sampler's drop_last does
    drops_batch: bool = False  # a last one that is short, as the loader's drop_last does
    per_step: int = 1
    start: int = 0  # samples that were taken in this epoch with another batching
    pads: bool = True  # as the sampler does; otherwise the last batches differ in size

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Batching":
        return cls(
            batch_size=stored["batch_size"],
            samples=stored["samples"],
            order=stored["order"],
            replicas=stored["replicas"],
            drops_samples=stored["drops_samples"],
            drops_batch=stored["drops_batch"],
            per_step=stored["per_step"],
            start=stored["start"],
            pads=stored["pads"],
        )

    def to_stored(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "batch_size": self.batch_size,
            "samples": self.samples,
            "order": self.order,
            "replicas": self.replicas,
            "drops_samples": self.drops_samples,
            "drops_batch": self.drops_batch,
            "per_step": self.per_step,
            "start": self.start,
            "pads": self.pads,
        }

    @cached_property
    def as_entry(self) -> bytes:
        return json.dumps(self.to_stored()).encode()

    @property
    def round_size(self) -> int:
        return self.replicas * self.batch_size

    @property
    def end(self) -> int:
        """Where the epoch ends in the order. Past the last sample, that begins again."""
        rest = self.samples - self.start
        would_leave_one_out = self.batch_size == 1 or rest < self.replicas  # every replica needs a sample in each round
        if self.drops_samples:
            rest -= rest % self.replicas
        elif self.pads or (would_leave_one_out and not self.drops_batch):
            rest += -rest % self.replicas
        if self.drops_batch:
            rest -= rest % self.round_size
        return self.start + rest

    @property
    def batches(self) -> int:
        """From `start` on."""
        return _divide_up(self.end - self.start, self.round_size)

    def cuts_like(self, other: "Batching") -> bool:
        return (self.batch_size, self.replicas) == (other.batch_size, other.replicas)

    def taken_after(self, batches: int) -> int:
        """The last round borrows from the one before, if some replica would have no sample in it."""
        end = self.end
        taken = min(self.start + batches * self.round_size, end)
        return end - self.replicas if 0 < end - taken < self.replicas else taken

    def after(self, earlier: "Batching", batches: int) -> "Batching":
        """For the rest of an epoch that has had so many batches of `earlier`."""
        start = earlier.taken_after(batches)
        same_steps = self.round_size * self.per_step == earlier.round_size * earlier.per_step
        return replace(self, start=start, pads=earlier.pads and same_steps and not start % self.replicas)

    def cut(self, order: Iterable[Any], replica: int) -> Iterator[list[Any]]:
        """First all that was taken before `start`, and then a replica's batches."""
        indices = iter(order)
        yield list(islice(indices, self.start))
        for first, last in pairwise(map(self.taken_after, range(self.batches + 1))):
            if batch := list(islice(indices, last - first))[replica :: self.replicas]:
                yield batch

    def with_length(self, batches: int, replicas: int) -> "Batching | None":
        """That of so many batches in an epoch, if only one batch size gives this many."""
        whole = replace(self, replicas=replicas, batch_size=1, drops_batch=False)
        own = whole.batches
        nearest = own // batches if self.drops_batch else _divide_up(own, batches)
        sizes = (size for size in (nearest - 1, nearest, nearest + 1) if size > 0)
        candidates = (replace(self, replicas=replicas, batch_size=size) for size in sizes)
        fitting = [candidate for candidate in candidates if candidate.batches == batches]
        return fitting[0] if len(fitting) == 1 else None


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def batch_size_of(loader: object) -> int:
    size = getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else 0


def obstacle(earlier: Batching, now: Batching, same_ranks: bool) -> str:
    """Why `now` cannot go on where `earlier` stopped; empty if it can."""
    if not (earlier.samples and now.samples and (same_ranks or (earlier.order and now.order))):
        sampler = "a sampler that has a length" if same_ranks else "torch's DistributedSampler"
        return f"that takes a plain DataLoader with a map-style dataset, a batch_size and {sampler}, then and now"
    if earlier.samples != now.samples:
        return f"an epoch had {earlier.samples} samples, and now has {now.samples}"
    if earlier.order != now.order:
        unnamed = "in each rank's own order"
        return f"the samples were {earlier.order or unnamed}, and now are {now.order or unnamed}"
    return ""
