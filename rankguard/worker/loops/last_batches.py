"""Keeps a step's batches until its end, so that doing the step again needs neither the loader nor its workers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.local_state.kept_batches import KeptBatches


class _Loaded(NamedTuple):
    commit_index: int
    batches: KeptBatches
    state: LocalState  # the rank-local state as loading has left it


class LastBatches:
    """As the last LocalStateOwner, it shows the state from before the loading until the step is done again."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._loaded: _Loaded | None = None
        self._shown: LocalState | None = None

    @property
    def is_waiting(self) -> bool:
        return self._shown is not None

    def keep(self, commit_index: int, batches: list[Any], read_state: Callable[[], LocalState]) -> None:
        kept = KeptBatches(batches, self._objects.version)
        self._loaded = _Loaded(commit_index, kept, read_state()) if kept.is_watched else None

    def drop(self) -> None:
        self._loaded = None
        self._shown = None

    def state_after_loading(self, commit_index: int) -> LocalState | None:
        """None unless the step after that commit can get its batches again as they were."""
        loaded = self._loaded
        if loaded and loaded.commit_index == commit_index and loaded.batches.is_unchanged:
            return loaded.state
        return None

    def offer_again(self, state_before_loading: LocalState) -> None:
        self._shown = state_before_loading

    def take_again(self) -> list[Any]:
        assert self._loaded
        self._shown = None
        return self._loaded.batches.take()

    def save(self, local_state: LocalState) -> None:
        if self._shown is not None:
            local_state.clear()
            local_state.update(self._shown)

    def load(self, local_state: LocalState) -> None:
        """It has no entries of its own."""
