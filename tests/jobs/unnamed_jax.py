"""A JAX job that rebinds its arrays in the loop, and names none of them."""

import os

import faults
import jax
import jax.numpy as jnp
import numpy as np
import optax

import rankguard

WIDTH = int(os.environ.get("TEST_WIDTH", "16"))
optimizer = optax.adam(0.01)


@jax.jit
def train_step(params, moments, key, batch):
    key, draw = jax.random.split(key)

    def loss_of(params):
        hidden = jnp.tanh(batch @ params["in"]) @ params["hidden"]
        return jnp.mean((hidden.sum(1) + jax.random.normal(draw) - batch[:, 0]) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(params, updates), moments, key, loss


@rankguard.resilient(framework="jax")
def train(job):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    weights = np.random.default_rng(0)
    params = {"in": weights.normal(size=(4, WIDTH)), "hidden": weights.normal(size=(WIDTH, WIDTH)) / WIDTH}
    params = jax.device_put(jax.tree.map(np.float32, params), everywhere)
    first = params
    average = params
    moments = optimizer.init(params)
    moments = (moments[0]._replace(count=jax.device_put(moments[0].count, everywhere)), moments[1])
    key = jax.random.key(0)
    samples = np.random.default_rng(job.rank)
    losses = []
    for step in job.steps(14):
        faults.at("top", step)
        local = samples.normal(size=(2, 4)).astype(np.float32)
        batch = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), local)
        params, moments, key, loss = train_step(params, moments, key, batch)
        faults.at("before", step)
        with job.update(loss):
            faults.at("block", step)
            average = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, average, params)
        losses.append(loss)
    found = {"params": params, "first": first, "average": average, "moments": moments, "losses": losses}
    found["key"] = jax.random.key_data(key)
    as_bytes = {name: [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)] for name, tree in found.items()}
    faults.save_result("unnamed", as_bytes)


train()
