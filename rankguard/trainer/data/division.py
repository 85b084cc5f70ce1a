"""How a source is divided among the ranks. It says what a position means to a launch that divides it otherwise."""

import json
from dataclasses import dataclass, replace
from typing import Any

from rankguard.worker.local_state.batching import Batching, batch_size_of, obstacle

Position = tuple[int, int]  # a stream's passes that are over, and the items taken since


class IncompatiblePosition(Exception):
    """A saved position cannot be converted to this launch's division. The message says why."""


@dataclass(frozen=True)
class Division:
    """It is saved beside a position, so it must be the same on all ranks."""

    ranks: int
    is_own: bool  # each rank has a source of its own
    take: int  # items that a rank reads for one batch
    batching: Batching  # of a loader, whose items are batches
    changed_in: int = -1  # the pass that `batching.start` and `earlier` are about
    earlier: tuple[tuple[int, int], ...] = ()  # the positions in it at which `take` changed, each with the old one

    @classmethod
    def from_json(cls, text: str) -> "Division":
        stored = json.loads(text)
        return cls(
            ranks=stored["ranks"],
            is_own=stored["is_own"],
            take=stored["take"],
            batching=Batching.from_stored(stored["batching"]),
            changed_in=stored["changed_in"],
            earlier=tuple((end, size) for end, size in stored["earlier"]),
        )

    def to_json(self) -> str:
        """The keys are part of the checkpoint format."""
        stored = {
            "ranks": self.ranks,
            "is_own": self.is_own,
            "take": self.take,
            "batching": self.batching.to_stored(),
            "changed_in": self.changed_in,
            "earlier": self.earlier,
        }
        return json.dumps(stored)

    def in_pass(self, number: int) -> "Division":
        if number == self.changed_in:
            return self
        return replace(self, batching=replace(self.batching, start=0, pads=True), changed_in=-1, earlier=())

    def read_starts(self, taken: int) -> list[int]:
        """Where each read began, up to this position. A pass's first may have filled a batch of the pass before."""
        starts = []
        begin = 0
        for end, size in (*self.earlier, (taken, self.take)):
            if begin < end:
                starts += [begin, *range(begin + ((end - begin) % size or size), end, size)]
            begin = end
        return starts

    def resume_from(self, saved: "Division", position: Position) -> tuple["Division", Position]:
        """Returns this division and the position in it, for a source that stood there with `saved`."""
        epoch, taken = position
        saved = saved.in_pass(epoch)
        if not (taken or saved.batching.start):
            return self, position
        same_sources = self.is_own == saved.is_own and (self.ranks == saved.ranks or not self.is_own)
        if same_sources and self.batching.cuts_like(saved.batching):
            changes = saved.earlier if self.take == saved.take else (*saved.earlier, (taken, saved.take))
            batching = saved.batching if saved.batching.start else self.batching
            changed_in = epoch if changes or batching.start else -1
            return replace(self, batching=batching, changed_in=changed_in, earlier=changes), position
        if problem := obstacle(saved.batching, self.batching, same_sources):
            raise IncompatiblePosition(problem)
        rest = self.batching.after(saved.batching, taken)
        if taken >= saved.batching.batches or not rest.batches:
            return self, (epoch + 1, 0)
        return replace(self, batching=rest, changed_in=epoch), (epoch, 0)


def batching_in(source: Any, is_own: bool, per_step: int) -> Batching:
    # By name, since a job with another backend has no torch to import.
    if not getattr(getattr(type(source), "__iter__", None), "__module__", "").startswith("torch.utils.data.dataloader"):
        return Batching(batch_size_of(source))
    from rankguard.worker.frameworks.torch.samplers import batching_of

    return batching_of(source, per_step, is_whole=not is_own)


def rest_of(source: Any, batching: Batching) -> Any:
    from rankguard.worker.frameworks.torch.samplers import loader_of_rest

    return loader_of_rest(source, batching)
