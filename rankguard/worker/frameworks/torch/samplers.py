"""Reads from a DataLoader's samplers how it cuts an epoch, and cuts the rest of one in another way."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from rankguard.worker.frameworks.torch import private
from rankguard.worker.local_state.batching import IN_ORDER, SHUFFLED, Batching, batch_size_of
from rankguard.worker.local_state.stateful import is_stateful


def batching_of(loader: DataLoader[Any], per_step: int, is_whole: bool) -> Batching:
    """`is_whole` says that the dataset is known to be all of the data, and not a share of this rank's."""
    unknown = Batching(batch_size_of(loader) or batch_size_of(loader.batch_sampler))
    out_of_order = loader.num_workers and not getattr(loader, "in_order", True)
    if isinstance(loader.dataset, IterableDataset) or is_stateful(loader) or out_of_order:
        return unknown
    source = getattr(loader, private.index_source(loader))
    if _iterates_as(source, BatchSampler):
        sampler = source.sampler
        batching = Batching(source.batch_size, drops_batch=source.drop_last, per_step=per_step)
    elif source is loader.sampler and _iterates_as(source, DistributedSampler):
        sampler = source
        batching = Batching(1, per_step=per_step)
    else:
        return unknown
    if _iterates_as(sampler, DistributedSampler):
        order = SHUFFLED.format(sampler.seed) if sampler.shuffle else IN_ORDER
        samples = len(sampler.dataset)
        replicas = int(sampler.num_replicas)
        if abs(sampler.total_size - samples) >= replicas:  # a subclass has set an epoch's length
            return Batching(batching.batch_size)
        return replace(batching, samples=samples, order=order, replicas=replicas, drops_samples=bool(sampler.drop_last))
    order = IN_ORDER if is_whole and _iterates_as(sampler, SequentialSampler) else ""
    return replace(batching, samples=_length(sampler), order=order)


def draws_only_at_first(source: Any) -> bool:
    """Whether a source of indices is known to leave the script's generators alone after its first item."""
    sampler = source.sampler if _iterates_as(source, BatchSampler) else source
    if _iterates_as(sampler, RandomSampler):
        return sampler.generator is None
    return _iterates_as(sampler, DistributedSampler) or _iterates_as(sampler, SequentialSampler)


def has_lazy_indices(loader: DataLoader[Any]) -> bool:
    """Whether they come from a generator, which has no state to save and draws nothing until it is advanced."""
    source = getattr(loader, private.index_source(loader))
    if isinstance(loader.dataset, IterableDataset) or is_stateful(source):
        return False
    is_sharded = isinstance(source, BatchSampler) and hasattr(source, "batch_sampler")  # as Accelerate's is
    return is_sharded or inspect.isgeneratorfunction(getattr(type(source), "__iter__", None))


def rest_of_epoch(loader: DataLoader[Any], batching: Batching) -> Iterable[Any]:
    """Stands for the source of the loader's indices. Its first item is all that is done, and must be discarded."""
    return _Rest(getattr(loader, private.index_source(loader)), batching)


def loader_of_rest(loader: DataLoader[Any], batching: Batching) -> DataLoader[Any]:
    """A copy that gives the rest of one epoch."""
    source = private.index_source(loader)
    rest = copy.copy(loader)
    vars(rest).update({source: _Rest(getattr(loader, source), batching, first=1), private.PERSISTENT_ITERATOR: None})
    return rest


@dataclass
class _Rest:
    source: Any
    batching: Batching
    first: int = 0

    def __iter__(self) -> Iterator[Any]:
        is_batched = _iterates_as(self.source, BatchSampler)
        sampler = self.source.sampler if is_batched else self.source
        if _iterates_as(sampler, DistributedSampler):
            batches = self.batching.cut(cycle(_whole_order(sampler)), sampler.rank)
        else:
            batches = self.batching.cut(sampler, 0)
        for number, batch in enumerate(batches):
            if number >= self.first:
                yield batch if is_batched else batch[0]


def _whole_order(sampler: Any) -> Iterable[int]:
    """The order does not depend on the number of replicas, so it is what a single one would get."""
    alone = copy.copy(sampler)
    alone.num_replicas = 1
    alone.rank = 0
    alone.num_samples = len(sampler.dataset)
    alone.total_size = len(sampler.dataset)
    return list(alone)


def _length(sampler: object) -> int:
    try:
        return len(sampler) if isinstance(sampler, Sized) else 0
    except (TypeError, NotImplementedError):  # a wrapper's, around something that has none
        return 0


def _iterates_as(sampler: object, kind: Any) -> bool:
    """A subclass with an __iter__ of its own may give any order."""
    return getattr(type(sampler), "__iter__", None) is kind.__iter__
