"""The pytrees and objects that one attempt protects. Arrays are immutable, so none has rank-local state."""

import math
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from rankguard.errors import CannotStay
from rankguard.state.format.reader import SavedArray
from rankguard.state.format.shards import Ranks
from rankguard.state.format.tree import CustomNode, Packed, unpack
from rankguard.worker.frameworks.jax import device_bytes, processes
from rankguard.worker.frameworks.jax.arrays import JaxArrayCodec, blocks_of
from rankguard.worker.frameworks.jax.nnx_objects import NnxVariables
from rankguard.worker.frameworks.jax.trees import Trees, holds_arrays, order_like
from rankguard.worker.frameworks.no_framework import PlainObjects
from rankguard.worker.local_state.stateful import is_nnx_object, is_object, is_stateful

_IMMUTABLE = (jax.Array, numbers.Number, str, bytes, np.generic)


class JaxObjects(JaxArrayCodec, PlainObjects):
    warmup_steps = 2  # the first gives results with other shardings than its inputs had, so the second compiles too

    def __init__(self, has_used_client: Callable[[], bool] = lambda: False) -> None:
        super().__init__()
        self._has_used_client = has_used_client
        self._trees = Trees()
        self._nnx: dict[int, NnxVariables] = {}  # by the id of each adopted NNX object

    def members(self, value: object) -> CustomNode | None:
        return self._trees.members(value)

    def ranks_in(self, group: Any) -> Ranks:
        if isinstance(group, jax.sharding.Mesh):
            group = [processes.rank_of(device.process_index) for device in group.devices.flat]
        return super().ranks_in(group)

    def adopt(self, key: str, value: object, declared: Ranks | None) -> None:
        if is_nnx_object(value):
            self._nnx[id(value)] = NnxVariables(value)
        self._trees.learn(self._tree_of(value))

    def release(self, value: object) -> None:
        self._nnx.pop(id(value), None)

    def covered(self) -> list[object]:
        """The variables of adopted NNX objects."""
        return [variable for variables in self._nnx.values() for variable in variables]

    def note_loop_start(self, loop: int | None) -> None:
        """The script may have given a model other layers."""
        self._nnx = {key: NnxVariables(variables.value) for key, variables in self._nnx.items()}

    def is_state(self, value: object) -> bool:
        return is_object(value) or holds_arrays(value)

    def pin(self, value: object) -> Callable[[], object] | None:
        if is_nnx_object(value):
            value = self.read(value)
        leaves, structure = _flattened(value)

        def made_again() -> object:
            tree = structure.unflatten(leaves)
            order_like(value, tree)  # a repaired rank's item must equal that of a rank which has kept its own
            return tree

        return made_again if all(issubclass(kind, _IMMUTABLE) for kind in set(map(type, leaves))) else None

    def is_undeclared_model(self, value: object) -> bool:
        """Weights on a rank's own devices may be equal to its peers', but no sharding says so."""
        own = (array for array in self._arrays_in(value) if array.is_fully_addressable)
        return jax.process_count() > 1 and any(array.ndim and jnp.issubdtype(array.dtype, jnp.inexact) for array in own)

    def layout(self, value: object) -> str:
        """Checkpoints store the result, so it must stay the same for the same layout."""
        places = [(array.shape, self.place_of(array, trims_keys=False)) for array in self._arrays_in(value)]
        return xxhash.xxh3_64_hexdigest(repr([jax.device_count(), places, *processes.differences()]).encode())

    def reshard(self, value: Any, whole: Any, export: Mapping[str, Any]) -> object:
        def cut(live: object, saved: object) -> object:
            return self.cut_like(live, saved) if isinstance(saved, SavedArray) else saved

        return self._trees.shaped_like(self._tree_of(value), whole, cut)

    def read(self, value: Any) -> object:
        return self._variables_of(value).read() if is_nnx_object(value) else value.state_dict()

    def write(self, value: Any, state: Packed) -> None:
        load = self._variables_of(value).write if is_nnx_object(value) else value.load_state_dict
        load(self._trees.shaped_like(self.read(value), unpack(state, self)))

    def fill(self, target: object, source: object, nested: bool) -> object | None:
        """Never in place: the script may keep the first tree for another use, as an unbroken run would."""
        return self._trees.shaped_like(target, source) if not nested and holds_arrays(source) else None

    def inspect(self, value: object) -> tuple[bool, float | None] | None:
        if not isinstance(value, jax.Array):
            if isinstance(value, Mapping | list | tuple) or not (is_nnx_object(value) or holds_arrays(value)):
                return None
            inspected = filter(None, map(self.inspect, self._arrays_in(value)))
            return all(is_finite for is_finite, _ in inspected), None
        if not jnp.issubdtype(value.dtype, jnp.number):
            return True, None
        if value.size == 1 and not jnp.iscomplexobj(value):
            scalar = float(np.asarray(value.addressable_data(0)).item())
            return math.isfinite(scalar), scalar
        return all(device_bytes.is_finite(block) for _, block in blocks_of(value)), None

    def version(self, value: object) -> object:
        if is_nnx_object(value):
            return _Identities(_flattened(self._variables_of(value).values())[0])
        return None if is_stateful(value) else hash(tuple(map(id, _flattened(value)[0])))

    def warnings(self) -> Iterable[str]:
        return [
            f"a static field of a {kind} has changed, and a fault would reset it; make it a leaf of the pytree"
            for kind in self._trees.changed
        ]

    def abandon_step(self) -> None:
        if self._has_used_client():  # a checkpointer may keep the error of a save that the fault has cut short
            raise CannotStay("the script uses JAX's coordination service, as Orbax does")

    def _tree_of(self, value: Any) -> object:
        return self.read(value) if is_object(value) else value

    def _variables_of(self, value: object) -> NnxVariables:
        return self._nnx.get(id(value)) or NnxVariables(value)

    def _arrays_in(self, value: object) -> list[Any]:
        return [leaf for leaf in _flattened(self._tree_of(value))[0] if isinstance(leaf, jax.Array)]


class _Identities:
    """Equal while the same arrays are there. A freed array's id may be used again, so they are referred to weakly."""

    def __init__(self, leaves: list[Any]) -> None:
        self._ids = list(map(id, leaves))
        self._arrays = [weakref.ref(leaf) for leaf in leaves if isinstance(leaf, jax.Array)]

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, _Identities) and self._ids == other._ids):
            return False
        return all(ours() is theirs() for ours, theirs in zip(self._arrays, other._arrays, strict=False))


def _flattened(value: object) -> tuple[list[Any], Any]:
    try:
        return jax.tree.flatten(value)
    except (TypeError, ValueError):  # plain data, in a dict whose keys cannot be sorted
        return [value], None
