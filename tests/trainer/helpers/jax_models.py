"""Small JAX parts for the configs."""

import jax
import jax.numpy as jnp


def backbone(rows, columns):
    def apply(params, x, key, training):
        x = jnp.tanh(x @ params["layers"][0])
        return x * jax.random.bernoulli(key, 0.8, x.shape) / 0.8 if training else x

    return lambda key: {"layers": [jax.random.normal(key, (rows, columns)) / 2]}, apply


def head(rows, columns):
    return lambda key: {0: jax.random.normal(key, (rows, columns)) / 3}, lambda params, x: x @ params[0]
