"""Batches that the script has been given, kept so that it can be given them again as they were."""

from collections import deque
from collections.abc import Callable
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

Version = Callable[[object], object]  # of a framework's arrays: it changes with each write

_MOST_PARTS = 4096
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_CONSTANT = (np.generic, Enum, type, ModuleType, FunctionType, PurePath)


class KeptBatches:
    def __init__(self, batches: list[Any], version: Version) -> None:
        self._batches = batches
        self._version = version
        self._containers: list[tuple[Any, Any]] = []  # each with a shallow copy
        self._arrays: list[Any] = []
        self.is_watched = self._take_apart()  # else a change of some part could not be seen
        self._versions = self._read_versions() if self.is_watched else None

    @property
    def nbytes(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in self._arrays if not getattr(array, "is_sparse", False))

    @property
    def is_unchanged(self) -> bool:
        return self.is_watched and self._versions == self._read_versions()

    def take(self) -> list[Any]:
        for container, copy in self._containers:  # a step may pop the labels, or put in moved tensors
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(copy)
        return self._batches

    def _take_apart(self) -> bool:
        parts = deque([self._batches])
        for _ in range(_MOST_PARTS):
            if not parts:
                return True
            part: Any = parts.popleft()
            if isinstance(part, _CONSTANT):
                continue
            if hasattr(type(part), "shape") and hasattr(type(part), "dtype"):
                self._arrays.append(part)
                continue
            if not isinstance(part, dict | list | tuple):
                if not isinstance(getattr(part, "__dict__", None), dict):
                    return False
                part = vars(part)
            if not isinstance(part, tuple):
                self._containers.append((part, dict(part) if isinstance(part, dict) else list(part)))
            members = part.values() if isinstance(part, dict) else part
            if not _IMMUTABLE.issuperset(map(type, members)):
                parts.extend(member for member in members if type(member) not in _IMMUTABLE)
        return False

    def _read_versions(self) -> object:
        arrays = self._arrays
        digests = [xxhash.xxh3_64_intdigest(array.tobytes()) for array in arrays if isinstance(array, np.ndarray)]
        others = [array for array in arrays if not isinstance(array, np.ndarray)]
        donated = [array.is_deleted() for array in others if hasattr(array, "is_deleted")]
        return digests, self._version(others), donated, [getattr(array, "requires_grad", False) for array in others]
