"""JAX's types, for the discovery of unnamed state."""

import jax
from jax import tree_util

from rankguard.worker.frameworks.inspection import Inspector, Kind


class JaxInspector(Inspector):
    def kind_of(self, value: object) -> Kind | None:
        if isinstance(value, jax.Array):
            return Kind.PLAIN
        if isinstance(value, jax.sharding.Mesh | jax.sharding.Sharding):  # only their caches change
            return Kind.OPAQUE
        if isinstance(value, dict | list | tuple | tree_util.Partial) or value is None:
            return None
        if not tree_util.all_leaves([value]):
            return Kind.OBJECT
        # A mesh has an array of devices, and fills caches as it is used.
        return Kind.OPAQUE if isinstance(value, jax.sharding.Mesh | jax.sharding.Sharding) else None
