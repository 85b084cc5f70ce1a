"""The tasks' sources of data, each made once a process, and their batch readers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from rankguard.trainer.backend import Backend
from rankguard.trainer.config.factories import Factories, taken_by
from rankguard.trainer.config.schema import Config, Data
from rankguard.trainer.config.validation import data_of, loss_of
from rankguard.trainer.data.batches import (
    BatchReader,
    DataShare,
    IndexedReader,
    IterableReader,
    is_arrays,
    is_indexed,
    length_of,
    loader_members,
)
from rankguard.trainer.data.division import Division, batching_in
from rankguard.trainer.errors import ConfigError
from rankguard.trainer.seeds import derive
from rankguard.trainer.trees import leaves_of

TRAINING = "training_data"
VALIDATION = "validation_data"
OFFERED = ("rank", "world_size")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    gather: Callable[[bool], list[bool]] = lambda value: [value]


ALONE = Ranks()


class Sources:
    def __init__(
        self, config: Config, backend: type[Backend], factories: Factories, made: dict[str, Any], ranks: Ranks = ALONE
    ) -> None:
        """`made` caches the sources, and lasts as long as the process."""
        self._config = config
        self._backend = backend
        self._factories = factories
        self._made = made
        self._ranks = ranks
        self._seed = config.training.seed or 0

    def source(self, task: str, split: str) -> Any:
        """An iterator is made anew each time."""
        key, spec = self._spec(task, split)
        if key in self._made:
            return self._made[key]
        self._backend.seed(derive(self._seed, "data"))  # so that two factories can make one random split
        source = self._make(task, split)
        _check(key, spec, source)
        if not isinstance(source, Iterator):
            self._made[key] = source
        return source

    def reader(self, task: str, split: str) -> BatchReader:
        key, spec = self._spec(task, split)
        source = self.source(task, split)
        ranks = self._ranks if split == TRAINING else ALONE
        share = DataShare(key, self._backend, derive(self._seed, key), spec.batch_size, getattr(spec, "shuffle", True))
        has_sampler = any(getattr(member, "num_replicas", 1) > 1 for member in loader_members(source))
        if has_sampler and split == VALIDATION:
            raise ConfigError(f"{key}: rank 0 alone validates, so the loader must not have a distributed sampler")
        if has_sampler or "rank" in taken_by(self._factories.find(key, spec.factory), {"rank": 0}):
            own_seed = derive(share.seed, ranks.rank)
            share = replace(share, seed=own_seed, gather=ranks.gather)
        else:
            share = replace(share, rank=ranks.rank, ranks=ranks.world_size)
        is_own = share.gather is not None
        batching = batching_in(source, is_own, self._config.training.accumulation_steps)
        division = Division(ranks.world_size, is_own, share.ranks * share.size, batching)
        if is_indexed(source) and (spec.batch_size or isinstance(source, list)):
            return IndexedReader(source, share, division)
        return IterableReader(
            lambda: self._make(task, split) if isinstance(source, Iterator) else source, share, division
        )

    def example(self, task: str) -> Any:
        """A training batch, which does not count as read."""
        if (batch := next(self.reader(task, TRAINING).one_pass(), None)) is None:
            raise ConfigError(f"{self._spec(task, TRAINING)[0]}: the data is empty")
        return batch

    def weight(self, task: str) -> int:
        source = self.source(task, TRAINING)
        size = getattr(source, "dataset_count", None) or length_of(source)
        if size == 0:
            raise ConfigError(f"{self._spec(task, TRAINING)[0]}: the data is empty")
        return size or 1

    def summary(self, task: str, split: str, probability: float | None) -> str:
        source = self.source(task, split)
        spec = self._spec(task, split)[1]
        if summary := getattr(source, "summary", None):
            return str(summary(**taken_by(summary, {"probability": probability})))
        length = length_of(source)
        size = "a stream of" if length is None else f"{length:,}"
        items = f"samples, {spec.batch_size} in a rank's batch" if spec.batch_size else "batches"
        return f"{size} {items}" if probability is None else f"{size} {items}, probability {probability:.3g}"

    def _spec(self, task: str, split: str) -> tuple[str, Data]:
        key, data = data_of(self._config, task)
        return f"{key}.{split}", getattr(data, split)

    def _make(self, task: str, split: str) -> Any:
        key, spec = self._spec(task, split)
        ranks = self._ranks if split == TRAINING else ALONE
        source = self._factories.call(key, spec.factory, spec.args, rank=ranks.rank, world_size=ranks.world_size)
        if register := getattr(source, "require_labels", None):
            key, loss = loss_of(self._config, task)
            register(list(getattr(self._factories.call(key, loss.factory, loss.args), "labels", ())))
        return self._backend.adopt(source)


def _check(key: str, spec: Data, source: Any) -> None:
    gave = f"{key}: {spec.factory} gave a {type(source).__name__}"
    if is_arrays(source):
        if len(lengths := {len(array) for array in leaves_of(source).values()}) > 1:
            raise ConfigError(f"{gave} of arrays with different numbers of rows: {sorted(lengths)}")
    elif isinstance(source, str | Mapping) or not (is_indexed(source) or isinstance(source, Iterable)):
        raise ConfigError(f"{gave}, which is neither a tuple or dict of arrays, a dataset nor an iterable")
    if isinstance(source, list) and 0 < len(source) < (spec.batch_size or 0) and hasattr(source[0], "shape"):
        raise ConfigError(f"{gave} of {len(source)} arrays; if their rows are the samples, return a tuple")
    holds_samples = is_arrays(source) or hasattr(source, "shape") or not isinstance(source, Iterable)
    if holds_samples and not spec.batch_size:
        raise ConfigError(f"{gave} of samples, so batch_size is needed")
    if spec.batch_size and getattr(source, "batch_sampler", None):
        raise ConfigError(f"{gave}, which makes batches itself; leave batch_size out")
