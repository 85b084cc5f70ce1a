"""A loader's position as rank-local state, and the ways back to it."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any

from rankguard.state.format.local_state import BATCHING, POSITION, LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, pack, unpack
from rankguard.worker.local_state.batching import Batching, batch_size_of
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.local_state.stateful import LoaderState, is_stateful


class ResumableLoader:
    """Takes batches from any iterable. It finds its position again by a `LoaderState`, or by discarding batches."""

    def __init__(self, loader: Any, key: str, generators: RngSet, loader_state: LoaderState | None = None) -> None:
        """`generators` are the global ones and the loader's own."""
        self.loader = loader
        self.position = 0  # batches taken in this epoch, since its batching's start
        self.batching: Batching | None = None  # once the epoch has begun; older checkpoints have none
        self.exhausted = False
        self.warning = ""  # why a recovery would not be exact, once that is seen
        self._key = key
        self._loader_state = loader_state
        self._generators = generators
        self._own_generators = RngSet({name: rng for name, rng in generators.members.items() if name.startswith(key)})
        self._epoch_start = b""
        self._iterator: Iterator[Any] | None = None

    @property
    def length(self) -> int | None:
        """Batches in an epoch, where that is certain."""
        return None

    @property
    def replays(self) -> bool:
        return self._loader_state is None

    @property
    def carries_state(self) -> bool:
        """Whether a later loop over this loader depends on this one."""
        return bool(self._own_generators.members or self._loader_state)

    @property
    def start(self) -> int:
        """Samples of this epoch that were taken on another number of ranks, or with another batch size."""
        return self.batching.start if self.batching else 0

    def describe(self, per_step: int) -> Batching:
        """How the loader cuts a whole epoch now."""
        return Batching(batch_size_of(self.loader))

    def state_outlasts_epoch(self) -> bool:
        """After `load`: whether later epochs may depend on the state that the loader had."""
        return bool(self._loader_state and not self._epoch_setters() and self._loader_state.had_moved())

    def take(self, epoch: int, count: int) -> list[Any]:
        """The next batches: fewer at the end of the epoch, and then none."""
        if self.exhausted:
            return []
        if self._iterator is None:
            self.set_epoch(epoch)
            self.batching = self.describe(count)
            self._epoch_start = pack(self._generators.states()).to_bytes()
            self._iterator = self._open()
        batches = []
        for batch in islice(self._iterator, count):
            self.position += 1
            batches.append(batch)
            self._after_batch()
        self.exhausted = len(batches) < count
        if self._loader_state:
            self._loader_state.note()
        return batches

    def end_epoch(self) -> None:
        self.position = 0
        self.exhausted = False
        self._epoch_start = b""
        self._iterator = None
        self.batching = None

    def restart_epoch(self) -> None:
        """After `load`: forgets the position."""
        self.end_epoch()
        if self._loader_state:
            self._loader_state.forget()

    def skip_rest_of_epoch(self) -> None:
        """After `load`: the epoch has no batch left, however the loader cuts it now."""
        self.exhausted = True
        if self._loader_state:
            self._loader_state.forget()

    def continue_with(self, batching: Batching) -> None:
        """After `load`: the rest of the epoch is cut in this way."""
        self.position = 0
        self.batching = batching
        self._epoch_start = self._epoch_start or pack(self._generators.states()).to_bytes()

    def seek(self, epoch: int) -> None:
        """After `load`: goes to the position. Opening a loader draws seeds, as it did at the epoch's start."""
        if (self.position or self.start) and not self.exhausted:
            now = self._generators.states()
            self.set_epoch(epoch)
            self._generators.load(unpack(Packed.from_bytes(self._epoch_start)))
            self._iterator = self._open()
            self._generators.load(now)

    def save(self, local_state: LocalState) -> None:
        local_state[self._key + POSITION] = json.dumps([self.position, self.exhausted]).encode()
        local_state[self._key + BATCHING] = self.batching.as_entry if self.batching else b""
        local_state[f"{self._key}/epoch start"] = self._epoch_start
        self._own_generators.save(local_state)
        if self._loader_state:
            self._loader_state.save(local_state)

    def load(self, local_state: LocalState) -> None:
        if position := local_state.get(self._key + POSITION):
            self.position, self.exhausted = json.loads(position)
            batching = local_state.get(self._key + BATCHING)
            self.batching = Batching.from_stored(json.loads(batching)) if batching else None
            self._epoch_start = local_state.get(f"{self._key}/epoch start", b"")
            self._own_generators.load(local_state)
            if self._loader_state:
                self._loader_state.load(local_state)

    def set_epoch(self, epoch: int) -> None:
        for holder in self._epoch_setters():
            holder.set_epoch(epoch)

    def close(self) -> None:
        """Drops prefetched batches and loader workers."""
        self._iterator = None

    def _open(self) -> Iterator[Any]:
        """An iterator that stands at `position`."""
        if self._loader_state:
            self._loader_state.put_back()
        return discard(iter(self.loader), self.position if self.replays else 0)

    def _after_batch(self) -> None:
        pass

    def _epoch_setters(self) -> list[Any]:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        holders = [self.loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
        holders += [getattr(self.loader, name, None) for name in ("sampler", "dataset")]
        distinct = {id(holder): holder for holder in holders}.values()
        return [holder for holder in distinct if getattr(holder, "set_epoch", None)]


class ResumableSequence(ResumableLoader):
    """Serves a list or the like, whose position is an index."""

    @property
    def replays(self) -> bool:
        return False

    @property
    def length(self) -> int | None:
        return len(self.loader)

    def _open(self) -> Iterator[Any]:
        return (self.loader[index] for index in range(self.position, len(self.loader)))


class ResumableIterable(ResumableLoader):
    """Serves an iterable whose iterators may have `get_state` and `set_state`, as Grain's do."""

    def __init__(self, loader: Any, key: str, generators: RngSet, arrays: ArrayCodec) -> None:
        super().__init__(loader, key, generators)
        self._methods = SimpleNamespace()
        self._iterator_state = LoaderState(self._methods, f"{key}/iterator", arrays)

    @property
    def replays(self) -> bool:
        return self._iterator_state.is_empty

    def take(self, epoch: int, count: int) -> list[Any]:
        batches = super().take(epoch, count)
        if vars(self._methods):
            self._iterator_state.note()
        return batches

    def save(self, local_state: LocalState) -> None:
        super().save(local_state)
        self._iterator_state.save(local_state)

    def load(self, local_state: LocalState) -> None:
        super().load(local_state)
        self._iterator_state.load(local_state)

    def close(self) -> None:
        super().close()
        vars(self._methods).clear()

    def _open(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.loader)
        if not (methods := _as_stateful(iterator)):
            return discard(iterator, self.position)
        vars(self._methods).update(vars(methods))
        if self.position:
            self._iterator_state.put_back()
        return iterator


def make_resumable(loader: object, key: str, generators: RngSet, arrays: ArrayCodec) -> ResumableLoader:
    """For a loader of a kind that the framework's adapter does not know."""
    if is_stateful(loader):
        return ResumableLoader(loader, key, generators, LoaderState(loader, key, arrays))
    if isinstance(loader, Iterator) and (methods := _as_stateful(loader)):
        loader_state = LoaderState(methods, key, arrays)
        loader_state.note()  # one made outside the function may have to go back here
        return ResumableLoader(loader, key, generators, loader_state)
    if isinstance(loader, Sequence):
        return ResumableSequence(loader, key, generators)
    return ResumableIterable(loader, key, generators, arrays)


def _as_stateful(value: Any) -> SimpleNamespace | None:
    if not all(callable(getattr(value, name, None)) for name in ("get_state", "set_state")):
        return None
    return SimpleNamespace(state_dict=value.get_state, load_state_dict=value.set_state)


def discard(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    deque(islice(iterator, count), maxlen=0)
    return iterator
