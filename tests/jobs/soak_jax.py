"""For `make soak`: `soak_jax.py jax STEPS`, data parallel with Adam and dropout."""

import sys

import jax
import numpy as np
import optax

import rankguard

OPTIMIZER = optax.adam(1e-2)


@jax.jit
def train_step(params, moments, key, batch):
    key, own = jax.random.split(key)

    def loss(params):
        hidden = jax.nn.relu(batch @ params[0]) * jax.random.bernoulli(own, 0.9, (64,))
        return ((hidden @ params[1] - batch) ** 2).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    updates, moments = OPTIMIZER.update(gradients, moments)
    return optax.apply_updates(params, updates), moments, key, value


@rankguard.resilient(framework="jax")
def train(job, steps):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    whole = jax.NamedSharding(mesh, jax.P())
    split = jax.NamedSharding(mesh, jax.P("data"))

    def start():
        params = [jax.random.normal(jax.random.key(0), shape) / 8 for shape in ((32, 64), (64, 32))]
        return {"params": params, "moments": OPTIMIZER.init(params), "key": jax.random.key(1)}

    state = job.protect(**jax.jit(start, out_shardings=whole)())
    for step in job.steps(steps):
        with job.attempt():
            own = np.random.default_rng([step, job.rank]).standard_normal((8, 32), np.float32)
            *new, loss = train_step(
                state.params, state.moments, state.key, jax.make_array_from_process_local_data(split, own)
            )
            with job.update(loss):
                state.params, state.moments, state.key = new


train(int(sys.argv[2]))
