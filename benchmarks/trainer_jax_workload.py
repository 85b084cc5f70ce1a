"""One side of trainer.py, in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import turns
from turns import CLASSES, WIDTH

import rankguard
from rankguard.trainer import train
from rankguard.trainer.jax_backend import JaxBackend

TURNS = turns.start_turns()


def layers(widths, activation):
    def init(key):
        keys = jax.random.split(key, len(widths))
        return [
            (jax.random.normal(k, (WIDTH, n)) * WIDTH**-0.5, jnp.zeros(n)) for k, n in zip(keys, widths, strict=True)
        ]

    def apply(params, x):
        for weight, bias in params:
            x = activation(x @ weight + bias)
        return x

    return init, apply


BACKBONE = layers([WIDTH] * 3, jax.nn.relu)
HEAD = layers([CLASSES], lambda x: x)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class TakingTurns(JaxBackend):
    def compute(self, *arguments):
        TURNS.step()
        return super().compute(*arguments)


@rankguard.resilient(framework="jax")
def plain_loop(job):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    whole = jax.NamedSharding(mesh, jax.P())
    split = jax.NamedSharding(mesh, jax.P("data"))
    optimizer = optax.adamw(1e-3, weight_decay=0)
    batch = turns.own_batches(job.world_size)
    params = jax.jit(lambda: [init(jax.random.key(0)) for init, _ in (BACKBONE, HEAD)], out_shardings=whole)()
    state = job.protect(params=params, moments=jax.jit(optimizer.init, out_shardings=whole)(params))

    def loss_of(params, inputs, labels):
        for (_, apply), own in zip((BACKBONE, HEAD), params, strict=True):
            inputs = apply(own, inputs)
        return cross_entropy(inputs, labels)

    @jax.jit
    def train_step(params, moments, inputs, labels):
        loss, gradients = jax.value_and_grad(loss_of)(params, inputs, labels)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    for step in job.steps(turns.STEPS):
        arrays = batch(step)
        TURNS.step()
        arrays = [jax.make_array_from_process_local_data(split, array) for array in arrays]
        params, moments, loss = train_step(state.params, state.moments, *arrays)
        with job.update(loss):
            state.params = params
            state.moments = moments


if turns.SIDE == "trainer":
    train(turns.config(TakingTurns, lambda: BACKBONE, lambda: HEAD, lambda: cross_entropy))
else:
    plain_loop()
