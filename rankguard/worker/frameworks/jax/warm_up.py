"""Lets a standby pay ahead for JAX's first trace, lowering and compilation, which take far longer than later ones.

It cannot do that for the script's own programs: those are made for a backend, and that is made for one rank.
"""

import contextlib
import gc

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from rankguard.worker.frameworks.jax import private

_WIDTH = 8


def warm_up() -> None:
    """On a CPU backend that has no peers, and is gone afterwards."""
    # The script may have chosen settings under which these programs are refused.
    with contextlib.suppress(Exception), private.without_compilation_cache():
        _make_programs()
    private.forget_backends()
    compilation_cache.reset_cache()  # it has noted that it is not in use
    gc.collect()


def _make_programs() -> None:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("rows",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    rows = jax.make_array_from_process_local_data(everywhere, np.ones((_WIDTH, _WIDTH), np.float32))
    jax.jit(_step, out_shardings=everywhere).lower(rows)
    jax.jit(lambda x: x @ x + 1)(rows).block_until_ready()


def _step(rows: jax.Array) -> jax.Array:
    """It has what most set-ups and steps have."""

    def loss(weights: jax.Array) -> jax.Array:
        return jnp.mean((jax.nn.relu(rows @ weights) - rows[:, :1]) ** 2)

    weights = jax.random.normal(jax.random.key(0), rows.shape, rows.dtype)
    gradient: jax.Array = jax.grad(loss)(weights)
    return weights - jnp.where(gradient < 1, gradient / jnp.sqrt(gradient**2 + 1), jnp.zeros_like(gradient))
