"""A small character-level GPT, trained with JAX and optax under rankguard.

rankguard run --worker_num=4 examples/gpt_jax.py [--text FILE] [--steps N] [--out FOLDER]
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from inputs import CONTEXT, parse_arguments, read_passages

import rankguard

WIDTH = 96
HEADS = 4
LAYERS = 2
BATCH_SIZE = 12


def new_model(key):
    """Reads bytes, so any text file will do."""
    keys = iter(jax.random.split(key, 3 + 4 * LAYERS))

    def matrix(rows, columns):
        return jax.random.normal(next(keys), (rows, columns)) * rows**-0.5

    shapes = {"in": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    return {
        "embedding": matrix(256, WIDTH),
        "positions": matrix(CONTEXT, WIDTH),
        "blocks": [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)],
        "head": matrix(WIDTH, 256),
    }


def loss_of(model, tokens, key):
    def dropout(x, number):
        return x * jax.random.bernoulli(jax.random.fold_in(key, number), 0.9, x.shape) / 0.9

    x = model["embedding"][tokens[:, :-1]] + model["positions"]
    for number, block in enumerate(model["blocks"]):
        heads = (jax.nn.standardize(x) @ block["in"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += dropout(attended.reshape(x.shape) @ block["out"], 2 * number)
        x += dropout(jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"], 2 * number + 1)
    logits = jax.nn.standardize(x) @ model["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@rankguard.resilient(framework="jax")
def train(job, args):
    passages = job.once(lambda: read_passages(args.text).astype(np.int32))
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    everywhere = jax.NamedSharding(mesh, jax.P())
    by_rows = jax.NamedSharding(mesh, jax.P("data"))
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(args.steps + 4, 6e-3))

    @jax.jit(out_shardings=everywhere)
    def initial():
        model = new_model(jax.random.key(0))
        return model, optimizer.init(model)

    @jax.jit(out_shardings=everywhere)
    def train_step(model, moments, tokens, step):
        loss, gradients = jax.value_and_grad(loss_of)(model, tokens, jax.random.key(step))
        updates, moments = optimizer.update(gradients, moments, model)
        return optax.apply_updates(model, updates), moments, loss

    def report():
        if job.rank == 0:
            print(f"step {job.step}: loss {state.loss:.3f}")

    model, moments = initial()
    state = job.protect(model=model, moments=moments, loss=math.nan, sampler=np.random.default_rng(job.rank))
    job.every(report, steps=max(1, args.steps // 8))
    for step in job.steps(args.steps):
        with job.attempt():
            tokens = jax.make_array_from_process_local_data(by_rows, state.sampler.choice(passages, BATCH_SIZE))
            model, moments, loss = train_step(state.model, state.moments, tokens, step)
            with job.update(loss):
                state.model = model
                state.moments = moments
                state.loss = float(loss)
    return job.rank, jax.tree.leaves((state.model, state.moments))


if __name__ == "__main__":
    arguments = parse_arguments()
    rank, arrays = train(arguments)
    if arguments.out:
        np.savez(arguments.out / f"rank_{rank}.npz", *arrays)
