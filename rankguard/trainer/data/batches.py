"""Reads batches from a source. A rank's batch follows from a position that is the same on all ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice, pairwise, takewhile
from typing import Any

import numpy as np

from rankguard.trainer.backend import Backend
from rankguard.trainer.data.division import Division, Position, rest_of
from rankguard.trainer.errors import ConfigError
from rankguard.trainer.seeds import derive
from rankguard.trainer.trees import leaves_of, map_leaves


@dataclass(frozen=True)
class DataShare:
    """What a rank takes of a source."""

    key: str
    backend: type[Backend]
    seed: int
    batch_size: int | None  # None if the items are batches
    shuffle: bool = True
    rank: int = 0
    ranks: int = 1  # that share the source out; 1 if each has one of its own
    gather: Callable[[bool], list[bool]] | None = None  # set if each has one of its own

    @property
    def size(self) -> int:
        return self.batch_size or 1

    def batch_of(self, items: Sequence[Any]) -> Any:
        return self.backend.collate(items) if self.batch_size else items[0]


class IndexedReader:
    """Arrays of one length, or a dataset. Epochs follow each other with no gap, so every batch is full."""

    def __init__(self, source: Any, share: DataShare, division: Division) -> None:
        self.division = division
        self._source = source
        self._share = share
        self._length = length_of(source) or 0
        self._order_epoch = -1
        self._order = np.arange(0)
        if not self._length:
            raise ConfigError(f"{share.key}: the data is empty")

    def take(self, position: Position) -> tuple[Any, Position]:
        share = self._share
        taken = position[1]
        first = taken + share.rank * share.size
        indices = []
        at = first
        end = first + share.size
        while at < end:
            epoch, offset = divmod(at, self._length)
            indices.append(self._order_in(epoch)[offset : offset + end - at])
            at += len(indices[-1])
        return self._batch(np.concatenate(indices), first), (0, taken + share.ranks * share.size)

    def one_pass(self) -> Iterator[Any]:
        order = self._order_in(0)
        size = self._share.size
        return (self._batch(order[first : first + size], first) for first in range(0, self._length, size))

    def carry_over(self, saved: Division, position: Position) -> Position:
        """Converts a position that was reached under `saved`. Reads have no effect, so their sizes do not matter."""
        return self.division.resume_from(saved, position)[1]

    def seek(self, position: Position) -> None:
        pass

    def close(self) -> None:
        pass

    def _order_in(self, epoch: int) -> Any:
        if self._order_epoch != epoch:
            generator = np.random.default_rng(derive(self._share.seed, "order", epoch))
            self._order = generator.permutation(self._length) if self._share.shuffle else np.arange(self._length)
            self._order_epoch = epoch
        return self._order

    def _batch(self, indices: Any, first: int) -> Any:
        if is_arrays(self._source):
            return map_leaves(lambda _, array: array[indices], self._source)
        self._share.backend.seed(derive(self._share.seed, "items", first))  # for random augmentation
        return self._share.batch_of([self._source[index] for index in indices.tolist()])


class IterableReader:
    """Any other iterable. It finds its position again by going through the pass once more."""

    def __init__(self, begin: Callable[[], Iterable[Any]], share: DataShare, division: Division) -> None:
        self.division = division
        self.gathered: list[bool] = []  # what this rank has told the others, for the caller to reset
        self._begin = begin
        self._share = share
        self._items: Iterator[Any] = iter(())
        self._position: Position | None = None

    def take(self, position: Position) -> tuple[Any, Position]:
        self.seek(position)
        share = self._share
        epoch, taken = position
        items = list[Any]()
        wanted = share.ranks * share.size
        self._position = None  # if a fault cuts this short
        while True:
            found = self._next(self._items, (epoch, taken), wanted - len(items))
            if share.gather:
                self.gathered.append(len(found) < wanted)
                if any(share.gather(self.gathered[-1])):
                    found = []  # the pass ends for all, or their positions would part
            items += found
            taken += len(found)
            if len(items) == wanted:
                break
            if not taken:
                problem = "some rank's data is less than a batch" if share.gather else "the data is empty"
                when = " in its second pass" if epoch else ""
                raise ConfigError(f"{share.key}: {problem}{when}")
            epoch += 1
            taken = 0
            self._items = self._pass(epoch)
        self._position = epoch, taken
        first = share.rank * share.size
        return share.batch_of(items[first : first + share.size]), self._position

    def one_pass(self) -> Iterator[Any]:
        items = self._pass(0)
        size = self._share.size
        groups = (self._next(items, (0, first), size) for first in count(0, size))
        return map(self._share.batch_of, takewhile(bool, groups))

    def carry_over(self, saved: Division, position: Position) -> Position:
        """Converts a position that was reached under `saved`."""
        self.division, position = self.division.resume_from(saved, position)
        return position

    def must_replay_for(self, position: Position) -> bool:
        _, taken = position
        return taken > 0 and position != self._position

    def seek(self, position: Position) -> None:
        if position != self._position:
            epoch, taken = position
            self.close()
            self._items = self._pass(epoch)
            for start, stop in pairwise([*self.division.in_pass(epoch).read_starts(taken), taken]):
                self._next(self._items, (epoch, start), stop - start)
            self._position = position

    def close(self) -> None:
        """Left to the garbage collector, a loader would wait 5 s for its workers."""
        self._items = iter(())
        self._position = None

    def _next(self, items: Iterator[Any], position: Position, wanted: int) -> list[Any]:
        """Steps draw random numbers in between, and a replay does not, so each take has a seed of its own."""
        self._share.backend.seed(derive(self._share.seed, *position))
        return list(islice(items, wanted))

    def _pass(self, epoch: int) -> Iterator[Any]:
        seed = derive(self._share.seed, "pass", epoch)
        self._share.backend.seed(seed)
        source = self._begin()
        for member in loader_members(source):
            if set_epoch := getattr(member, "set_epoch", None):
                set_epoch(epoch)
            if manual_seed := getattr(getattr(member, "generator", None), "manual_seed", None):
                manual_seed(seed)
        batching = self.division.in_pass(epoch).batching
        return iter(rest_of(source, batching) if batching.start else source)


BatchReader = IndexedReader | IterableReader


def loader_members(source: object) -> list[Any]:
    """A loader, and those of its members that decide its order."""
    batch_sampler = getattr(source, "batch_sampler", None)
    members = [source, batch_sampler, getattr(batch_sampler, "sampler", None)]
    members += [getattr(source, name, None) for name in ("sampler", "dataset")]
    return list({id(member): member for member in members if member is not None}.values())


def is_arrays(source: object) -> bool:
    """Whether the rows of a tuple or dict of arrays are the samples."""
    return isinstance(source, tuple | dict) and all(getattr(leaf, "shape", ()) for leaf in leaves_of(source).values())


def is_indexed(source: object) -> bool:
    streams = any(kind.__name__ == "IterableDataset" for kind in type(source).__mro__)  # its __getitem__ raises
    return hasattr(source, "__len__") and hasattr(source, "__getitem__") and not streams


def length_of(source: Any) -> int | None:
    if is_arrays(source):
        return rows_in(source) if source else 0
    dataset = getattr(source, "dataset", source) if hasattr(source, "batch_sampler") else source  # a loader asks it
    return len(source) if hasattr(source, "__len__") and hasattr(dataset, "__len__") else None


def rows_in(batch: Any) -> int:
    leaves = batch.values() if isinstance(batch, Mapping) and not isinstance(batch, dict) else leaves_of(batch).values()
    return next((int(leaf.shape[0]) for leaf in leaves if getattr(leaf, "shape", ())), 1)
