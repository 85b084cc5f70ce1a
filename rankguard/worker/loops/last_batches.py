"""Keeps a step's batches until its end, so that doing the step again needs neither the loader nor its workers."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.interface import Objects

_MOST_PARTS = 4096  # of a step's batches; with more they are loaded again
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})


@dataclass
class _Loaded:
    commit_index: int
    batches: list[Any]
    state: LocalState  # the rank-local state as loading has left it
    containers: list[tuple[Any, Any]] = field(default_factory=list)  # each with a shallow copy
    arrays: list[Any] = field(default_factory=list)
    versions: object = None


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
        loaded = _Loaded(commit_index, batches, {})
        self._loaded = None
        if self._take_apart(loaded):
            loaded.state = read_state()
            loaded.versions = self._versions(loaded.arrays)
            self._loaded = loaded

    def drop(self) -> None:
        self._loaded = None
        self._shown = None

    def state_after_loading(self, commit_index: int) -> LocalState | None:
        """None unless the step after that commit can get its batches again as they were."""
        loaded = self._loaded
        if loaded and loaded.commit_index == commit_index and loaded.versions == self._versions(loaded.arrays):
            return loaded.state
        return None

    def offer_again(self, state_before_loading: LocalState) -> None:
        self._shown = state_before_loading

    def take_again(self) -> list[Any]:
        assert self._loaded
        self._shown = None
        for container, copy in self._loaded.containers:  # a step may pop the labels, or put in moved tensors
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(copy)
        return self._loaded.batches

    def save(self, local_state: LocalState) -> None:
        if self._shown is not None:
            local_state.clear()
            local_state.update(self._shown)

    def load(self, local_state: LocalState) -> None:
        """It has no entries of its own."""

    def _take_apart(self, loaded: _Loaded) -> bool:
        """False if a change of some part could not be seen."""
        parts = deque([loaded.batches])
        for _ in range(_MOST_PARTS):
            if not parts:
                return True
            part: Any = parts.popleft()
            if isinstance(part, np.generic):
                continue
            if hasattr(type(part), "shape") and hasattr(type(part), "dtype"):
                loaded.arrays.append(part)
                continue
            if not isinstance(part, dict | list | tuple):
                if not hasattr(part, "__dict__"):
                    return False
                part = vars(part)
            if not isinstance(part, tuple):
                loaded.containers.append((part, dict(part) if isinstance(part, dict) else list(part)))
            members = part.values() if isinstance(part, dict) else part
            if not _IMMUTABLE.issuperset(map(type, members)):
                parts.extend(member for member in members if type(member) not in _IMMUTABLE)
        return False

    def _versions(self, arrays: list[Any]) -> object:
        digests = [xxhash.xxh3_64_intdigest(array.tobytes()) for array in arrays if isinstance(array, np.ndarray)]
        others = [array for array in arrays if not isinstance(array, np.ndarray)]
        return digests, self._objects.version(others), [getattr(array, "requires_grad", False) for array in others]
