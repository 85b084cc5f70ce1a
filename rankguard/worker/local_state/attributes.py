"""The plain attributes that a loader's sampler and dataset had when an epoch was opened."""

import copy
from typing import Any

import numpy as np

from rankguard.state.format.tree import Packed, pack, unpack

_SCALARS = (bool, int, float, str, type(None), np.number)
_SHORT = 64  # longer lists are compared only after an epoch's first batches
_LONGEST = 1 << 18
_EPOCH = "set_epoch()"  # in place of an attribute's name. Checkpoints have it.

_Values = dict[tuple[str, str], Any]  # by holder and attribute


def parts_of(loader: object) -> dict[str, Any]:
    """The loader, its samplers and its dataset, each once. Checkpoints store their names."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = {
        "loader": loader,
        "batch_sampler": batch_sampler,
        "batch_sampler.sampler": getattr(batch_sampler, "sampler", None),
        "sampler": getattr(loader, "sampler", None),
        "dataset": getattr(loader, "dataset", None),
    }
    return dict({id(part): (role, part) for role, part in parts.items() if part is not None}.values())


class EpochAttributes:
    """A sampler may count its epochs, or shuffle a list in place. Only attributes that have changed are stored."""

    def __init__(self, loader: object) -> None:
        self.stored = b""
        self._holders = parts_of(loader)
        sharded = getattr(self._holders.get("batch_sampler"), "batch_sampler", None)  # as in Accelerate's
        if (sampler := getattr(sharded, "sampler", None)) is not None:
            self._holders["batch_sampler.batch_sampler.sampler"] = sampler
        self._holders |= _wrapped_samplers(self._holders)
        for name, wrapped in getattr(loader, "__dict__", {}).items():
            if "batch_sampler" in getattr(wrapped, "__dict__", ()):
                self._holders |= {f"{name}.{role}": part for role, part in parts_of(wrapped).items()}
        self._changed: set[tuple[str, str]] = set()
        self._at_start = self._read()
        self._watched: _Values = {}

    def for_another_iterator(self) -> "EpochAttributes":
        """One that shares with this one which attributes change."""
        return copy.copy(self)

    def note_start(self) -> None:
        earlier = self._at_start
        self._at_start = self._read()
        self._changed.update(key for key, value in self._at_start.items() if not _same(earlier.get(key), value))
        self._watched = {key: value for key, value in self._at_start.items() if key not in self._changed}
        self._store()

    def note_changes(self) -> None:
        changed = {
            (role, name)
            for (role, name), value in self._watched.items()
            if not _same(value, vars(self._holders[role]).get(name))
        }
        if changed:
            self._watched = {key: value for key, value in self._watched.items() if key not in changed}
            self._changed.update(changed)
            self._store()

    def note_batches(self) -> None:
        self.note_changes()
        if any(map(_is_long, self._watched.values())):
            self._watched = {key: value for key, value in self._watched.items() if not _is_long(value)}

    def put_back(self) -> None:
        """Makes the holders as they were when the epoch of `stored` was opened."""
        for (role, name), value in (unpack(Packed.from_bytes(self.stored)) if self.stored else {}).items():
            if (holder := self._holders.get(role)) is None:
                continue
            if name == _EPOCH:
                if _epoch_of(holder) != value:
                    holder.set_epoch(value)
                continue
            self._changed.add((role, name))
            if isinstance(current := vars(holder).get(name), list) and isinstance(value, list):
                current[:] = value
            else:
                vars(holder)[name] = value
        self.note_start()

    def _read(self) -> _Values:
        return {
            (role, name): copy.copy(value)
            for role, holder in self._holders.items()
            for name, value in getattr(holder, "__dict__", {}).items()
            if _is_plain(value)
        }

    def _store(self) -> None:
        values = {key: value for key, value in self._at_start.items() if key in self._changed and _is_whole(value)}
        epochs = {(role, _EPOCH): _epoch_of(holder) for role, holder in self._holders.items()}
        values = {key: epoch for key, epoch in epochs.items() if epoch is not None} | values
        self.stored = pack(values).to_bytes() if values else b""


def _wrapped_samplers(parts: dict[str, Any]) -> dict[str, Any]:
    """Lightning shards a script's sampler as the dataset of a DistributedSampler."""
    wrappers = {role: getattr(parts.get(role), "dataset", None) for role in ("sampler", "batch_sampler.sampler")}
    return {
        f"{role}.dataset.{name}": sampler
        for role, wrapper in wrappers.items()
        if wrapper is not parts.get("dataset")
        for name, sampler in getattr(wrapper, "__dict__", {}).items()
        if hasattr(type(sampler), "__iter__") and hasattr(sampler, "__dict__")
    }


def _epoch_of(holder: Any) -> int | None:
    epoch = getattr(holder, "epoch", None) if hasattr(holder, "set_epoch") else None
    return epoch if type(epoch) is int else None


def _is_plain(value: object) -> bool:
    if type(value) is list:
        return len(value) <= _LONGEST and all(isinstance(member, _SCALARS) for member in value[:_SHORT])
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iu" and value.size <= _LONGEST
    return type(value) in _SCALARS or isinstance(value, np.number)


def _is_whole(value: object) -> bool:
    return not isinstance(value, list) or all(isinstance(member, _SCALARS) for member in value)


def _is_long(value: object) -> bool:
    return isinstance(value, list | np.ndarray) and len(value) > _SHORT


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, np.ndarray):
        return np.array_equal(old, new)
    return _is_plain(new) and bool(old == new)
