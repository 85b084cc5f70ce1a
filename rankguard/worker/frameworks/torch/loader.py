"""A DataLoader that resumes inside an epoch, to the same batches, without loading the earlier ones.

Each loader worker sends its generators' states along with every batch. New workers are given those
states, and the sampler skips the indices that are done.
"""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from rankguard.common.replacing import replacing
from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, pack, unpack
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.rng import any_generator, torch_generator
from rankguard.worker.frameworks.torch.samplers import batching_of, draws_only_at_first, has_lazy_indices, rest_of_epoch
from rankguard.worker.local_state.batching import Batching
from rankguard.worker.local_state.draws import DrawLog, Logged
from rankguard.worker.local_state.loader_position import OWN_GENERATOR_CURE, ResumableLoader, discard
from rankguard.worker.local_state.rng import GLOBAL, RngSet, find_generators, global_generators
from rankguard.worker.local_state.state_check import StateCheck
from rankguard.worker.local_state.stateful import LoaderState, is_stateful

_WORKER_GRACE_SECONDS = 0.05
_OWN_MODULES = ("torch.utils.data.", "torchdata.")
# Checkpoints store the entries under these endings.
_SEED_STATE = "/seeder"
_FIRST_SEED_STATE = "/birth"
_OPENINGS = "/openings"


class ResumableDataLoader(ResumableLoader):
    def __init__(
        self, loader: DataLoader[Any], key: str, generators: RngSet, named: Mapping[str, object], arrays: ArrayCodec
    ) -> None:
        self._named = named
        self._workers = loader.num_workers
        self._persistent = bool(loader.persistent_workers and self._workers)
        self._indexed = not isinstance(loader.dataset, IterableDataset) and not is_stateful(loader)
        # A StatefulDataLoader counts the indices of such a sampler, and skips them only as it loads its next batch.
        self._counts_indices = is_stateful(loader) and not self._workers and has_lazy_indices(loader)
        # With workers, a dataset's state moves in their copies of it, not in ours.
        candidates = [loader] if self._indexed or self._workers else [loader, loader.dataset]
        source = next(filter(is_stateful, candidates), None)
        loader_state = None if source is None else LoaderState(source, key, arrays)
        check = None
        if loader_state and isinstance(loader.dataset, IterableDataset):
            check = StateCheck(None if self._workers else loader.dataset, key, arrays, self._workers)
        super().__init__(loader, key, generators, loader_state, check)
        if self._indexed or self._counts_indices:  # only the sampler's draws decide the position
            of_dataset = f"{key}.dataset"
            members = {name: rng for name, rng in generators.members.items() if not name.startswith(of_dataset)}
            self._draws = DrawLog(RngSet(members))
        self.running: Any = None  # torch's iterator
        self._openings = 0  # of a StatefulDataLoader's sampler, as this epoch began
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
            self._latest.clear()
            self.running = None
        self._first_seed_state = self._first_seed_state or self._seed_state
        self._restart_from = dict(self._latest)

    def next_batches(self, count: int) -> list[Any]:
        if self._has_read_nothing():  # Lightning calls set_epoch() after it has opened the first epoch
            self.attributes.note_start()
        # With workers, only the sampler runs in this process. A StatefulDataLoader finds its position past our log.
        is_unlogged = self._workers and not (self._indexed or self.replays)
        before = self._global_rng_states() if is_unlogged and 0 < self.position <= 2 * count else None
        batches = super().next_batches(count)
        if before and before != self._global_rng_states():
            self.problem = (
                "its sampler draws from a global random generator as it goes, so the indices that were prefetched "
                f"cannot be repeated; {OWN_GENERATOR_CURE}"
            )
        if self.exhausted:
            self._restart_from = dict(self._latest)
        return batches

    def save(self, local_state: LocalState) -> None:
        super().save(local_state)
        local_state[self._key + _FIRST_SEED_STATE] = self._first_seed_state
        local_state[self._key + _SEED_STATE] = self._seed_state
        if self._openings:
            local_state[self._key + _OPENINGS] = b"%d" % self._openings
        self._save_workers(local_state)

    def load(self, local_state: LocalState) -> None:
        super().load(local_state)
        self._first_seed_state = local_state.get(self._key + _FIRST_SEED_STATE, b"")
        self._seed_state = local_state.get(self._key + _SEED_STATE, b"")
        self._openings = int(local_state.get(self._key + _OPENINGS, 0))
        self._load_workers(local_state)

    def close(self) -> None:
        super().close()
        private.stop_loader_workers(self.running, _WORKER_GRACE_SECONDS)
        if self.running is not None and vars(self.loader).get(private.PERSISTENT_ITERATOR) is self.running:
            vars(self.loader)[private.PERSISTENT_ITERATOR] = None
        self.running = None

    def _has_read_nothing(self) -> bool:
        """Whether the open epoch has yet to run the sampler's or the stream's code."""
        if self.position or self.start or self._workers or self.exhausted or self._draws.is_replaying:
            return False
        dataset = self.loader.dataset
        is_lazy_stream = isinstance(dataset, IterableDataset) and inspect.isgeneratorfunction(type(dataset).__iter__)
        return is_lazy_stream or has_lazy_indices(self.loader)

    def _save_workers(self, local_state: LocalState) -> None:
        local_state.update((f"{self._key}/worker {worker}", states) for worker, states in self._restart_from.items())

    def _load_workers(self, local_state: LocalState) -> None:
        found = ((worker, local_state.get(f"{self._key}/worker {worker}")) for worker in range(self._workers))
        self._restart_from = {worker: states for worker, states in found if states}
        self._latest = dict(self._restart_from)

    def _place(self) -> LocalState:
        place = super()._place()
        self._save_workers(place)
        return place

    def _go_to_place(self, place: LocalState, draws: bytes) -> None:
        super()._go_to_place(place, draws)
        self._load_workers(place)

    def _global_rng_states(self) -> LocalState:
        return {name: state for name, state in self.generators.states().items() if name.startswith(GLOBAL)}

    def _after_batch(self, batch: object) -> None:
        super()._after_batch(batch)
        # Batches go to the workers in turn, so only at the end of a round can new ones take over.
        if self._loader_state or (self._indexed and self._workers and self.position % self._workers == 0):
            self._restart_from = dict(self._latest)

    def _open(self) -> Iterator[Any]:
        done = 0 if self.replays else self.position
        if self._indexed and self._workers:
            done -= done % self._workers
        was_loaded = self._loader_state and self._loader_state.put_back()
        if was_loaded and not self._draws.is_replaying and is_stateful(self.loader):
            self._use_up_finished_state()
        self._note_start()
        with self._keeping_order(), self._altered(skip=done if self._indexed or self._counts_indices else 0):
            self.running = self._iterate()
        batches = _Unwrapped(self.running, self._latest) if self._workers else self._logged(self.running)
        return discard(batches, self.position - done)

    def _iterate(self) -> Any:
        """torch's own iterator, past a subclass's __iter__ and our hook."""
        return unhooked(torch_iter(self.loader.__class__))(self.loader)

    def _use_up_finished_state(self) -> None:
        """Given the state of a finished epoch, a StatefulDataLoader opens twice, and draws seeds for both."""
        states = self.generators.states()
        private.stop_loader_workers(self._iterate(), _WORKER_GRACE_SECONDS)
        vars(self.loader)[private.PERSISTENT_ITERATOR] = None
        self.generators.load(states)

    @contextlib.contextmanager
    def _keeping_order(self) -> Iterator[None]:
        """As it loads a state, a StatefulDataLoader opens its sampler again, and one with no state may shuffle anew."""
        batch_sampler: Any = self.loader.batch_sampler
        sampler = getattr(batch_sampler, "sampler", None)
        is_affected = type(batch_sampler).__module__.startswith("torchdata.") and not is_stateful(sampler)
        if not is_affected or isinstance(self.loader.dataset, IterableDataset):
            yield
            return
        batch_sampler.sampler = counted = _CountedOpenings(sampler, self._openings if self._draws.is_replaying else 0)
        try:
            yield
        finally:
            batch_sampler.sampler = sampler
        self._openings = counted.count

    @contextlib.contextmanager
    def _altered(self, skip: int) -> Iterator[None]:
        """An iterator takes what it needs from its loader when it is made, so the script never sees this."""
        loader = self.loader
        changes: dict[str, object] = {}
        restarts_workers = self._persistent and self.running is None and bool(self._first_seed_state)
        source = private.index_source(loader)
        sampler = getattr(loader, source)
        resumed = sampler
        if self.batching and self.start:
            resumed = rest_of_epoch(loader, self.batching)
            skip += 1  # its first item is all that is done
        blanks = skip if self._counts_indices else 0
        indices = _Indices(sampler, resumed, skip, self._draws, restarts_workers or bool(blanks), blanks)
        if self._indexed or self._counts_indices:
            changes[source] = indices
        if self._workers:
            changes["collate_fn"] = _CollateWithStates(loader.collate_fn, self._named)
            changes["worker_init_fn"] = _InitWithStates(
                loader.worker_init_fn, loader.collate_fn, self._named, self._restart_from
            )
        if self._persistent and not is_stateful(loader):
            changes[private.PERSISTENT_ITERATOR] = self.running
        if restarts_workers:  # the unbroken run draws the workers' seed in its first epoch only
            generator = torch.Generator()
            torch_generator(generator).set(self._first_seed_state)
            changes["generator"] = generator
        elif self._persistent and self.running is None:
            self._seed_state = torch_generator(loader.generator or torch.default_generator).get()
        with replacing(loader, **changes):
            yield
        indices.catch_up()


def torch_iter(kind: type) -> Any:
    """The __iter__ that a kind of DataLoader has from torch or torchdata."""
    methods = (vars(base).get("__iter__") for base in kind.__mro__)
    return next(method for method in methods if method and method.__module__.startswith(_OWN_MODULES))


def unhooked(method: Any) -> Any:
    return getattr(method, "unhooked", method)


class _Delivery(NamedTuple):
    batch: Any
    worker: int
    states: bytes  # of its generators


class _Unwrapped:
    """No generator, which a worker's exception would end."""

    def __init__(self, iterator: Iterator[Any], latest: dict[int, bytes]) -> None:
        self._iterator = iterator
        self._latest = latest

    def __iter__(self) -> "_Unwrapped":
        return self

    def __next__(self) -> Any:
        delivery = next(self._iterator)
        if not isinstance(delivery, _Delivery):  # StatefulDataLoader.state_dict() has started the workers itself
            return delivery
        self._latest[delivery.worker] = delivery.states
        return delivery.batch


class _Indices:
    """Stands for the sampler. It logs its draws, and leaves out its first indices in the epoch that is resumed."""

    def __init__(
        self, sampler: Any, resumed: Iterable[Any], skip: int, log: DrawLog, idle_first: bool, blanks: int
    ) -> None:
        """`resumed` stands for the sampler in that epoch. Persistent workers keep this object for later ones.

        So many `blanks` come first, for a loader that leaves out the first indices itself.
        """
        self._blanks = blanks
        self._sampler = sampler
        self._current = resumed
        self._skip = skip
        self._log = log
        self._idle_first = idle_first  # a new iterator opens its sampler twice, a persistent one only once
        self._indices: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if not self._idle_first:
            indices = self._log.call(iter, self._current)
            self._indices = _logged(indices, self._log, draws_only_at_first(self._sampler))
        self._idle_first = False
        return self._rest()

    def catch_up(self) -> None:
        """The indices that are done must be drawn within the replay."""
        discard(self._indices, self._skip)
        self._skip = 0
        self._current = self._sampler

    def _rest(self) -> Iterator[Any]:
        self.catch_up()
        yield from repeat(None, self._blanks)
        yield from self._indices


class _CountedOpenings:
    """Stands for a sampler. With a `fixed` count it opens that so often, and always gives the last iterator."""

    def __init__(self, sampler: Any, fixed: int) -> None:
        self.count = 0
        self._sampler = sampler
        self._fixed = fixed
        self._indices: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._fixed - self.count if self._fixed else 1):
            self._indices = iter(self._sampler)
            self.count += 1
        return self._indices


def _logged(indices: Iterator[Any], log: DrawLog, only_first: bool) -> Iterator[Any]:
    logged = Logged(indices, log)
    return chain(islice(logged, 1), indices) if only_first else logged


def _worker_generators(named: Mapping[str, object], collate: object) -> RngSet:
    """In a forked worker, the objects in `named` are its own copies."""
    info = get_worker_info()
    assert info is not None
    generators = global_generators({"torch": torch_generator(torch.default_generator)})
    generators.members |= find_generators(info.dataset, "dataset", any_generator)
    generators.members |= find_generators([collate], "collate", any_generator)
    generators.members |= find_generators(named, "named", any_generator)
    return generators


@dataclass
class _CollateWithStates:
    collate: Callable[[Any], Any]
    named: Mapping[str, object]
    generators: RngSet | None = None

    def __call__(self, samples: Any) -> _Delivery:
        batch = self.collate(samples)
        info = get_worker_info()
        assert info is not None
        self.generators = self.generators or _worker_generators(self.named, self.collate)
        return _Delivery(batch, info.id, pack(self.generators.states()).to_bytes())


@dataclass
class _InitWithStates:
    initialize: Callable[[int], None] | None
    collate: Callable[[Any], Any]
    named: Mapping[str, object]
    states: dict[int, bytes]

    def __call__(self, worker: int) -> None:
        if self.initialize:
            self.initialize(worker)
        if worker in self.states:
            _worker_generators(self.named, self.collate).load(unpack(Packed.from_bytes(self.states[worker])))
