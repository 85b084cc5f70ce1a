"""A DataLoader that resumes inside an epoch, to the same batches, without loading the earlier ones.

Each loader worker sends its generators' states along with every batch. New workers are given those
states, and the sampler skips the indices that are done.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, pack, unpack
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.rng import any_generator, torch_generator
from rankguard.worker.frameworks.torch.samplers import batching_of, rest_of_epoch
from rankguard.worker.local_state.batching import Batching
from rankguard.worker.local_state.loader_position import ResumableLoader, discard
from rankguard.worker.local_state.rng import GLOBAL, RngSet, find_generators, global_generators
from rankguard.worker.local_state.stateful import LoaderState, is_stateful

_WORKER_GRACE_SECONDS = 0.05
# Checkpoints store the entries under these endings.
_SEED_STATE = "/seeder"
_FIRST_SEED_STATE = "/birth"


class ResumableDataLoader(ResumableLoader):
    def __init__(
        self, loader: DataLoader[Any], key: str, generators: RngSet, named: Mapping[str, object], arrays: ArrayCodec
    ) -> None:
        self._named = named
        self._workers = loader.num_workers
        self._persistent = bool(loader.persistent_workers and self._workers)
        self._indexed = not isinstance(loader.dataset, IterableDataset) and not is_stateful(loader)
        # With workers, a dataset's state moves in their copies of it, not in ours.
        candidates = [loader] if self._indexed or self._workers else [loader, loader.dataset]
        source = next(filter(is_stateful, candidates), None)
        super().__init__(loader, key, generators, None if source is None else LoaderState(source, key, arrays))
        self._running: Any = None  # torch's iterator
        self._seed_state = b""  # of the generator that seeded the running workers, as it was then
        self._first_seed_state = b""  # the same, once persistent workers have outlived their first epoch
        self._latest: dict[int, bytes] = {}  # each worker's generators after its last batch
        self._restart_from: dict[int, bytes] = {}  # the same, at the position that new workers would start at

    @property
    def length(self) -> int | None:
        with contextlib.suppress(TypeError):  # a sampler need not have one
            return None if isinstance(self.loader.dataset, IterableDataset) else len(self.loader)
        return None

    @property
    def replays(self) -> bool:
        return super().replays and not self._indexed

    @property
    def carries_state(self) -> bool:
        return super().carries_state or self._persistent

    def describe(self, per_step: int) -> Batching:
        return batching_of(self.loader, per_step, is_whole=os.environ.get("WORLD_SIZE", "1") == "1")

    def state_outlasts_epoch(self) -> bool:
        # A StatefulDataLoader's own state is only its place in the epoch.
        return is_stateful(self.loader.dataset) and super().state_outlasts_epoch()

    def end_epoch(self) -> None:
        super().end_epoch()
        if not self._persistent:
            self._latest = {}
            self._running = None
        self._first_seed_state = self._first_seed_state or self._seed_state
        self._restart_from = dict(self._latest)

    def take(self, epoch: int, count: int) -> list[Any]:
        # With workers, only the sampler runs in this process, and it runs ahead of the position.
        before = self._global_rng_states() if self._workers and 0 < self.position <= 2 * count else None
        batches = super().take(epoch, count)
        if before and before != self._global_rng_states():
            self.warning = (
                "the loader's sampler draws from a global random generator as it goes, so a recovery cannot repeat "
                "the indices that were prefetched; give the sampler a generator of its own"
            )
        if self.exhausted:
            self._restart_from = dict(self._latest)
        return batches

    def save(self, local_state: LocalState) -> None:
        super().save(local_state)
        local_state[self._key + _FIRST_SEED_STATE] = self._first_seed_state
        local_state[self._key + _SEED_STATE] = self._seed_state
        local_state.update((f"{self._key}/worker {worker}", states) for worker, states in self._restart_from.items())

    def load(self, local_state: LocalState) -> None:
        super().load(local_state)
        self._first_seed_state = local_state.get(self._key + _FIRST_SEED_STATE, b"")
        self._seed_state = local_state.get(self._key + _SEED_STATE, b"")
        found = ((worker, local_state.get(f"{self._key}/worker {worker}")) for worker in range(self._workers))
        self._restart_from = {worker: states for worker, states in found if states}
        self._latest = dict(self._restart_from)

    def close(self) -> None:
        super().close()
        private.stop_loader_workers(self._running, _WORKER_GRACE_SECONDS)
        if self._running is not None and vars(self.loader).get(private.PERSISTENT_ITERATOR) is self._running:
            vars(self.loader)[private.PERSISTENT_ITERATOR] = None
        self._running = None

    def _global_rng_states(self) -> LocalState:
        return {name: state for name, state in self._generators.states().items() if name.startswith(GLOBAL)}

    def _after_batch(self) -> None:
        # Batches go to the workers in turn, so only at the end of a round can new ones take over.
        if self._loader_state or (self._indexed and self._workers and self.position % self._workers == 0):
            self._restart_from = dict(self._latest)

    def _open(self) -> Iterator[Any]:
        done = 0 if self.replays else self.position
        if self._indexed and self._workers:
            done -= done % self._workers
        was_loaded = self._loader_state and self._loader_state.put_back()
        if was_loaded and not self.position and is_stateful(self.loader):
            self._use_up_finished_state()
        with self._altered(skip=done if self._indexed else 0):
            self._running = iter(self.loader)
        batches = self._unwrapped(self._running) if self._workers else self._running
        return discard(batches, self.position - done)

    def _use_up_finished_state(self) -> None:
        """Given the state of a finished epoch, a StatefulDataLoader opens twice, and draws seeds for both."""
        states = self._generators.states()
        private.stop_loader_workers(iter(self.loader), _WORKER_GRACE_SECONDS)
        vars(self.loader)[private.PERSISTENT_ITERATOR] = None
        self._generators.load(states)

    @contextlib.contextmanager
    def _altered(self, skip: int) -> Iterator[None]:
        """An iterator takes what it needs from its loader when it is made, so the script never sees this."""
        loader = self.loader
        changes: dict[str, object] = {}
        restarts_workers = self._persistent and self._running is None and bool(self._first_seed_state)
        source = private.index_source(loader)
        sampler = getattr(loader, source)
        resumed = sampler
        if self.batching and self.start:
            resumed = rest_of_epoch(loader, self.batching)
            skip += 1  # its first item is all that is done
        skipping = _Skipping(sampler, resumed, skip, idle_first=restarts_workers)
        if skip or (restarts_workers and self._indexed):
            changes[source] = skipping
        if self._workers:
            changes["collate_fn"] = _CollateWithStates(loader.collate_fn, self._named)
            changes["worker_init_fn"] = _InitWithStates(loader.worker_init_fn, self._named, self._restart_from)
        if self._persistent and not is_stateful(loader):
            changes[private.PERSISTENT_ITERATOR] = self._running
        if restarts_workers:  # the unbroken run draws the workers' seed in its first epoch only
            generator = torch.Generator()
            torch_generator(generator).set(self._first_seed_state)
            changes["generator"] = generator
        elif self._persistent and self._running is None:
            self._seed_state = torch_generator(loader.generator or torch.default_generator).get()
        original = {name: vars(loader)[name] for name in changes}
        vars(loader).update(changes)
        try:
            yield
        finally:
            vars(loader).update(original)
        skipping.catch_up()

    def _unwrapped(self, iterator: Iterator[Any]) -> Iterator[Any]:
        # Not a `for` loop: that would call iter() on it, and a subclass may restart there.
        while (delivery := next(iterator, None)) is not None:
            batch, worker, states = delivery
            self._latest[worker] = states
            yield batch


class _Skipping:
    """Leaves out a sampler's first indices, in the epoch that is resumed."""

    def __init__(self, sampler: Iterable[Any], resumed: Iterable[Any], skip: int, idle_first: bool) -> None:
        """`resumed` stands for the sampler in that epoch. Persistent workers keep this object for later ones."""
        self._sampler = sampler
        self._current = resumed
        self._skip = skip
        self._idle_first = idle_first  # a new iterator opens its sampler twice, a persistent one only once
        self._indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        if not self._idle_first:
            self._indices = iter(self._current)
        self._idle_first = False
        return self._rest()

    def catch_up(self) -> None:
        """A sampler may draw its seed at the first index, which must come while the epoch's generators are set."""
        discard(self._indices, self._skip)
        self._skip = 0
        self._current = self._sampler

    def _rest(self) -> Iterator[Any]:
        self.catch_up()
        yield from self._indices


def _worker_generators(named: Mapping[str, object]) -> RngSet:
    """In a forked worker, the objects in `named` are its own copies."""
    info = get_worker_info()
    assert info is not None
    generators = global_generators({"torch": torch_generator(torch.default_generator)})
    generators.members |= find_generators(info.dataset, "dataset", any_generator)
    generators.members |= find_generators(named, "named", any_generator)
    return generators


@dataclass
class _CollateWithStates:
    collate: Callable[[Any], Any]
    named: Mapping[str, object]
    generators: RngSet | None = None

    def __call__(self, samples: Any) -> list[Any]:
        batch = self.collate(samples)
        info = get_worker_info()
        assert info is not None
        self.generators = self.generators or _worker_generators(self.named)
        return [batch, info.id, pack(self.generators.states()).to_bytes()]


@dataclass
class _InitWithStates:
    initialize: Callable[[int], None] | None
    named: Mapping[str, object]
    states: dict[int, bytes]

    def __call__(self, worker: int) -> None:
        if self.initialize:
            self.initialize(worker)
        if worker in self.states:
            _worker_generators(self.named).load(unpack(Packed.from_bytes(self.states[worker])))
