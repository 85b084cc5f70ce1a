"""The position of loaders that are no framework's: sequences, and any other iterable."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec
from rankguard.worker.local_state.draws import Logged
from rankguard.worker.local_state.loader_iterator import InnerLoaders
from rankguard.worker.local_state.loader_position import ResumableLoader, discard
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.local_state.state_check import StateCheck
from rankguard.worker.local_state.stateful import LoaderState, as_stateful, is_stateful

_INNER = "/inner"  # checkpoints store the entry under this ending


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
        self._inner = InnerLoaders(loader if isinstance(loader, Iterator) else None)

    @property
    def replays(self) -> bool:
        return self._iterator_state.is_empty

    def begin_epoch(self, per_step: int) -> None:
        self._inner.note_start()
        self._inner.call(super().begin_epoch, per_step)

    def next_batches(self, count: int) -> list[Any]:
        return self._inner.call(super().next_batches, count)

    def reopen(self) -> None:
        self._inner.rewind()
        self._inner.call(super().reopen)

    def save(self, local_state: LocalState) -> None:
        super().save(local_state)
        self._iterator_state.save(local_state)
        local_state[self._key + _INNER] = self._inner.stored

    def load(self, local_state: LocalState) -> None:
        super().load(local_state)
        self._iterator_state.load(local_state)
        self._inner.stored = local_state.get(self._key + _INNER, b"")

    def close(self) -> None:
        super().close()
        vars(self._methods).clear()

    def _note_state(self) -> None:
        if vars(self._methods):
            self._iterator_state.note()

    def _open(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.loader)
        if not (methods := as_stateful(iterator)):
            return discard(Logged(iterator, self._draws), self.position)
        vars(self._methods).update(vars(methods))
        if self.position:
            self._iterator_state.put_back()
        return iterator


def make_resumable(loader: object, key: str, generators: RngSet, arrays: ArrayCodec) -> ResumableLoader:
    """For a loader of a kind that the framework's adapter does not know."""
    if is_stateful(loader):
        check = StateCheck(loader, key, arrays)
        return ResumableLoader(loader, key, generators, LoaderState(loader, key, arrays), check)
    if isinstance(loader, Iterator) and (methods := as_stateful(loader)):
        loader_state = LoaderState(methods, key, arrays)
        loader_state.note()  # one made outside the function may have to go back here
        return ResumableLoader(loader, key, generators, loader_state)
    if isinstance(loader, Sequence):
        return ResumableSequence(loader, key, generators)
    return ResumableIterable(loader, key, generators, arrays)
