"""The position of a loader that Accelerate has prepared.

Such a loader reads one batch ahead, to learn which is the last. So what is kept is the inner loader's place before
that batch, with the random generators as they were there. A recovery reads the batch again, and starts Accelerate's
own iterator on the rest of the epoch.
"""

import contextlib
import json
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from rankguard.common.replacing import replacing
from rankguard.state.format.local_state import LOADER_STATE, RESIZED, LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, pack, unpack
from rankguard.worker.frameworks.torch.accelerate import private
from rankguard.worker.frameworks.torch.accelerate.singletons import job_loaders
from rankguard.worker.local_state.batching import Batching, batch_size_of
from rankguard.worker.local_state.loader_position import ResumableLoader

# Checkpoints store the entries under these endings.
_PROGRESS = "/epochs" + LOADER_STATE  # which keeps it on another number of ranks
_PADDING = "/padding"
_INNER = "/inner/"

# With these attributes, a loader leaves out what it has done at the epoch's start.
_RESUMING: dict[str, object] = {"rng_types": None, "skip_batches": 0, "set_epoch": lambda epoch: None}


class ResumablePrepared(ResumableLoader):
    def __init__(self, loader: Any, key: str, inner: ResumableLoader, arrays: ArrayCodec) -> None:
        """`inner` serves the loader's `base_dataloader`."""
        super().__init__(loader, key, inner.generators)
        self._inner = inner
        self._arrays = arrays
        self._reads = private.reads_per_batch(loader)
        self._inner_place: LocalState = {}  # before the batch that was read ahead; empty if there is none
        self._read_again: deque[Any] = deque()
        self._is_at_end = False  # the last batch has been given
        # prepare() has opened the first epoch. Its workers could not give their generators, so it is opened again.
        self._opened_early = private.drop_early_iterator(inner.loader) and not (loader.num_workers or loader.iteration)
        self._padding = b""  # the samples that fill a dispatched epoch's last batch
        job_loaders[key] = loader

    @property
    def length(self) -> int | None:
        return None if self._inner.length is None else len(self.loader) - self.loader.skip_batches

    @property
    def replays(self) -> bool:
        return bool(self._reads) and self._inner.replays

    @property
    def carries_state(self) -> bool:
        return True

    @property
    def seeks_with_peers(self) -> bool:
        return private.dispatches(self.loader)

    def describe(self, per_step: int) -> Batching:
        return Batching(batch_size_of(self.loader) or batch_size_of(self.loader.batch_sampler))

    def state_outlasts_epoch(self) -> bool:
        return self._inner.state_outlasts_epoch()

    def set_epoch(self, epoch: int) -> None:
        """It counts its own epochs, and tells its sampler."""

    def begin_epoch(self, per_step: int) -> None:
        self.batching = self.describe(per_step)
        self.moves += 1
        self._is_at_end = False
        self._padding = b""
        self._iterator = self._batches(is_resumed=False)

    def next_batches(self, count: int) -> list[Any]:
        """It stops at the last batch, since Accelerate forgets that it was the last once it is asked for another."""
        if self.exhausted or self._iterator is None:
            return []
        self.moves += 1
        batches = []
        for batch in self._iterator:
            self.position += 1
            batches.append(batch)
            self._is_at_end = self.loader.end_of_dataloader
            if self._is_at_end or len(batches) == count:
                break
        self.exhausted = not batches
        if self._is_at_end or self.exhausted:
            self._inner_place = {}
            self._inner.note_state()
        self.warning = self._inner.warning
        self.problem = self._inner.problem
        return _LastBatches(batches, self.loader) if self._is_at_end and len(batches) > 1 else batches

    def end_epoch(self) -> None:
        self._opened_early = self._opened_early and not self.position
        super().end_epoch()
        self._inner.end_epoch()
        self._inner_place = {}
        self._read_again.clear()

    def restart_epoch(self) -> None:
        super().restart_epoch()
        self._inner.restart_epoch()

    def skip_rest_of_epoch(self) -> None:
        self._inner.skip_rest_of_epoch()
        self._inner_place = {}
        self._is_at_end = True

    def can_go_back_to(self, local_state: LocalState) -> bool:
        return not self._reads or self._inner.can_go_back_to(self._place_in(local_state))

    def reopen(self) -> None:
        self.moves += 1
        self._read_again.clear()
        if self._is_at_end:
            self._iterator = self._ending()
            return
        self.loader.set_epoch(self.loader.iteration)
        now = self.generators.states()
        with self._seeding():
            self._inner.reopen()
        if self._reads:
            self.generators.load(self._inner_place)
            self._read_again.extend(self._inner.next_batches(self._reads))
        self.generators.load(now)
        self.warning = self._inner.warning
        self._iterator = self._batches(is_resumed=True)

    def save(self, local_state: LocalState) -> None:
        super().save(local_state)
        progress = [self.loader.iteration, self._is_at_end, self._opened_early]
        local_state[self._key + _PROGRESS] = json.dumps(progress).encode()
        local_state[self._key + _PADDING] = self._padding
        place = self._inner_place or self._place_of_inner()
        local_state.update((self._key + _INNER + name, data) for name, data in place.items())

    def load(self, local_state: LocalState) -> None:
        if progress := local_state.get(self._key + _PROGRESS):
            self.loader.iteration, self._is_at_end, self._opened_early = json.loads(progress)
            self._padding = local_state.get(self._key + _PADDING, b"")
            place = self._place_in(local_state)
            self._inner.load(place)
            self._inner_place = place if self._inner.position and not self._is_at_end else {}
        super().load(local_state)  # the loader's own generators are ahead of that place

    def close(self) -> None:
        super().close()
        self._inner.close()

    def _batches(self, is_resumed: bool) -> Iterator[Any]:
        batches = iter(self.loader)
        waiting = self._take_first(batches, is_resumed)
        skips = {"skip_batches": 0} if is_resumed else {}
        while waiting:
            yield waiting.pop()  # this frame must not keep the batch alive
            with replacing(self.loader, **skips):
                waiting = list(islice(batches, 1))

    def _take_first(self, batches: Iterator[Any], is_resumed: bool) -> list[Any]:
        """Accelerate's iterator begins its epoch when it is asked for its first batch."""
        loader = self.loader
        changes = dict(_RESUMING) if is_resumed else {}
        if private.pads_from_first_batch(loader):
            changes["slice_fn"] = _Slicer(self, loader.slice_fn)
        open_loaders = loader.gradient_state.dataloader_references
        open_source = self._source if is_resumed else self._open_source
        with private.reading_from(loader, open_source), replacing(loader, **changes):
            first = list(islice(batches, 1))
        if is_resumed and any(other is loader for other in open_loaders):
            loader.gradient_state.dataloader_references = open_loaders
        return first

    def _ending(self) -> Iterator[Any]:
        """What Accelerate's iterator does after its last batch."""
        self.loader.iteration += 1
        self.loader.end()
        yield from ()

    def _open_source(self) -> Iterator[Any]:
        with self._seeding():
            self._inner.begin_epoch(1)
        return self._source()

    def _source(self) -> Iterator[Any]:
        inner = self._inner
        while self._read_again:
            yield self._read_again.popleft()
        while not inner.exhausted:
            if inner.position % self._reads == 0:
                inner.note_state()
                self._inner_place = self._place_of_inner() | self.generators.states()
            yield from inner.next_batches(1)

    def _seeding(self) -> contextlib.AbstractContextManager[None]:
        """An iterator draws a seed as it opens, and prepare() has drawn that of the first epoch already."""
        changes = {"generator": torch.Generator()} if self._opened_early else {}
        return replacing(self._inner.loader, **changes)

    def _place_of_inner(self) -> LocalState:
        place: LocalState = {}
        self._inner.save(place)
        return place

    def _place_in(self, local_state: LocalState) -> LocalState:
        prefix = self._key + _INNER
        names = (name for name in local_state if name.startswith(prefix) or name == RESIZED)
        return {name.removeprefix(prefix): local_state[name] for name in names}

    def keep_padding(self, samples: Any) -> Any:
        """Returns those of the epoch's first batch. In a resumed epoch, `samples` are of a later one."""
        if self._padding:
            saved = iter(unpack(Packed.from_bytes(self._padding), self._arrays))
            return private.map_tensors(lambda tensor: next(saved).to(tensor.device), samples)
        tensors: list[torch.Tensor] = []
        private.map_tensors(tensors.append, samples)
        self._padding = pack(tensors, self._arrays).to_bytes()
        return samples


class _Slicer:
    """Stands for a dispatching loader's `slice_fn` while it makes its first batch."""

    def __init__(self, resumable: ResumablePrepared, slice_batch: Any) -> None:
        self._resumable = resumable
        self._slice_batch = slice_batch
        self._is_first = True

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        samples = self._slice_batch(*arguments, **options)
        is_first = self._is_first
        self._is_first = False
        return self._resumable.keep_padding(samples) if is_first else samples


class _LastBatches(list[Any]):
    """An epoch's last step, of several batches. accumulate() sums gradients in each that it takes for the last."""

    def __init__(self, batches: list[Any], loader: Any) -> None:
        super().__init__(batches)
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        try:
            for index in range(len(self)):
                self._loader.end_of_dataloader = index == len(self) - 1
                yield self[index]
        finally:
            self._loader.end_of_dataloader = True
