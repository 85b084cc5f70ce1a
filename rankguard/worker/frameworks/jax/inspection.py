"""JAX's types, for the discovery of unnamed state."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import tree_util

from rankguard.worker.frameworks.inspection import Inspector, Kind
from rankguard.worker.frameworks.jax.nnx_objects import fields_of
from rankguard.worker.frameworks.jax.objects import JaxObjects
from rankguard.worker.local_state.stateful import is_nnx_object


class JaxInspector(Inspector):
    def __init__(self, objects: JaxObjects) -> None:
        self._objects = objects
        self._covered: set[int] = set()

    def covered(self) -> Iterable[object]:
        covered = self._objects.covered()
        self._covered = set(map(id, covered))
        return covered

    def fields(self, value: object, attributes: dict[str, Any]) -> dict[str, Any]:
        return fields_of(attributes, self._covered) if is_nnx_object(value) else attributes

    def kind_of(self, value: object) -> Kind | None:
        if isinstance(value, jax.Array):
            return Kind.PLAIN
        if isinstance(value, jax.sharding.Mesh | jax.sharding.Sharding):  # only their caches change
            return Kind.OPAQUE
        if isinstance(value, dict | list | tuple | tree_util.Partial) or value is None:
            return None
        if is_nnx_object(value) or not tree_util.all_leaves([value]):
            return Kind.OBJECT
        # A mesh has an array of devices, and fills caches as it is used.
        return Kind.OPAQUE if isinstance(value, jax.sharding.Mesh | jax.sharding.Sharding) else None
