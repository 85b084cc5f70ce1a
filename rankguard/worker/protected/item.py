"""One protected item: reading its state as bytes, and writing state back into it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankguard.errors import UsageError
from rankguard.state.format.shards import Ranks, common
from rankguard.state.format.tree import ArrayLost, Packed, Unpackable, pack, unpack
from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.local_state.rng import Rng
from rankguard.worker.local_state.stateful import is_object, is_stateful
from rankguard.worker.protected.frozen import FrozenHashes

_WHAT_CAN = (
    "An item is an object with state_dict() and load_state_dict(), a random generator, or data: "
    "tensors, arrays, numbers and strings, alone or in lists, dicts and JAX's pytrees."
)


@dataclass
class Item:
    key: str  # its name, numbered if an earlier protect() used that too
    value: Any
    is_rank_local: bool
    generator: Rng | None
    is_state: bool = False  # an object, or a pytree that held JAX's arrays from the start
    was_read: bool = False  # through the State
    audited: bool = False  # an object, or data that held arrays from the start; a history of losses is neither
    is_large: bool = False  # when it was protected
    holders: Ranks | None = None  # None if only its shards can tell
    layout: str = ""
    frozen: FrozenHashes = field(default_factory=FrozenHashes)

    @property
    def entry_name(self) -> str:
        return f"item/{self.key}"

    def read(self, objects: Objects) -> Packed:
        """The result views the item's own memory, which may be a device's."""
        try:
            packed = pack(objects.read(self.value) if is_object(self.value) else self.value, objects, fetch=False)
        except Unpackable as error:
            path = f".state_dict(){error.path}" if is_stateful(self.value) else error.path
            where = self.key + path if path else "it"
            raise UsageError(f"cannot protect {self.key!r}: {where} is {error.what}. {_WHAT_CAN}") from None
        except ArrayLost as error:
            raise ArrayLost(f"cannot save {self.key!r}: {error}") from None
        meshes = (shard.mesh for shard in packed.shards.values())
        packed.holders = common(meshes) if self.holders is None else self.holders
        return packed

    def write(self, objects: Objects, packed: Packed) -> None:
        if is_object(self.value):
            objects.write(self.value, packed)
        else:
            self.value = _fill(objects, self.value, unpack(packed, objects), nested=False)


def _fill(objects: Objects, target: Any, source: Any, nested: bool) -> Any:
    """Writes in place where it can: the script may hold the item under another name too."""
    if (filled := objects.fill(target, source, nested)) is not None:
        return filled
    if type(target) is not type(source):
        return source
    if isinstance(target, np.ndarray):
        if nested or not target.flags.writeable or (target.shape, target.dtype) != (source.shape, source.dtype):
            return source
        target[...] = source
    elif isinstance(target, dict):
        members = {key: _fill(objects, target.get(key), value, nested=True) for key, value in source.items()}
        target = source if nested else target  # nested ones may be one object twice, as in [{}] * 2
        target.clear()
        target.update(members)
    elif isinstance(target, list | tuple):
        merged = [_fill(objects, old, new, nested=True) for old, new in zip(target, source, strict=False)]
        merged += source[len(target) :]
        if nested or isinstance(target, tuple):
            return type(target)(merged)
        target[:] = merged
    elif isinstance(target, set) and not nested:
        target.clear()
        target.update(source)
    elif isinstance(target, deque) and not nested:
        target.clear()
        target.extend(source)
    else:
        return source
    return target
