"""Waits for the work that JAX has dispatched, also for that whose results were dropped."""

import jax
import numpy as np


def await_arrays() -> None:
    """After an abort. Those that have failed are deleted, since each wait for all arrays would raise again."""
    for array in jax.live_arrays():
        try:
            array.block_until_ready()
        except (jax.errors.JaxRuntimeError, ValueError):
            array.delete()


def await_all_on_cpus() -> None:
    """XLA runs the programs for one CPU device in order, and also those for several. So one more of each kind tells."""
    devices = jax.local_devices()
    groups = [[device] for device in devices]
    if len(devices) > 1:
        groups.append(devices)
    with jax.set_mesh(None), jax.transfer_guard("allow"), jax.disable_jit(False):
        for group in groups:
            everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(group), ("all",)), jax.P())
            _negated(jax.device_put(np.False_, everywhere)).block_until_ready()


_negated = jax.jit(jax.lax.bitwise_not)
