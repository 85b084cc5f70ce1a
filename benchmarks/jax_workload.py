"""The JAX benchmark's job: an MLP of about 1M parameters, replicated, as a plain script or with rankguard.

The plain form saves with Orbax every 10 steps if it is to be killed, and resumes from the newest.
"""

import argparse
import json
import os
import signal
import time
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import rankguard

KILLED_RANK = 2
CHECKPOINT_EVERY = 10
WIDTHS = (256, 768, 768, 256)
OPTIMIZER = optax.adamw(1e-3)

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--coordinator", help="for the plain form")
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--kill_at", type=int)
args = parser.parse_args()


def initial():
    layers = [
        jax.random.normal(jax.random.key(n), shape) * shape[0] ** -0.5 for n, shape in enumerate(pairwise(WIDTHS))
    ]
    return layers, OPTIMIZER.init(layers)


def loss_of(layers, inputs):
    hidden = inputs
    for weights in layers[:-1]:
        hidden = jax.nn.relu(hidden @ weights)
    return jnp.mean((hidden @ layers[-1] - inputs[:, ::-1]) ** 2)


@jax.jit
def train_step(state, inputs):
    layers, moments = state
    loss, gradients = jax.value_and_grad(loss_of)(layers, inputs)
    updates, moments = OPTIMIZER.update(gradients, moments, layers)
    return (optax.apply_updates(layers, updates), moments), loss


def build():
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    return jax.jit(initial, out_shardings=jax.NamedSharding(mesh, jax.P()))(), jax.NamedSharding(mesh, jax.P("data"))


def run_step(state, by_rows, step):
    rank = jax.process_index()
    rows = np.random.default_rng(1000 * step + rank).standard_normal((64, WIDTHS[0]), np.float32)
    killed = args.out / "killed"
    if (step, rank) == (args.kill_at, KILLED_RANK) and not killed.exists():
        killed.write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    return train_step(state, jax.make_array_from_process_local_data(by_rows, rows))


def finished(step, loss):
    float(loss)
    with (args.out / f"steps_{jax.process_index()}.jsonl").open("a") as log:
        print(json.dumps([step, time.monotonic()]), file=log)


def plain():
    settings = {"cluster_detection_method": "deactivate", "coordinator_bind_address": args.coordinator}
    jax.distributed.initialize(args.coordinator, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]), **settings)
    state, by_rows = build()
    first = 0
    if args.kill_at:
        import orbax.checkpoint as ocp

        checkpoints = ocp.CheckpointManager(args.out / "checkpoints")
        if first := checkpoints.latest_step() or 0:
            state = checkpoints.restore(first, args=ocp.args.StandardRestore(state))
    for step in range(first, args.steps):
        state, loss = run_step(state, by_rows, step)
        finished(step, loss)
        if args.kill_at and (step + 1) % CHECKPOINT_EVERY == 0:
            checkpoints.save(step + 1, args=ocp.args.StandardSave(state))
            checkpoints.wait_until_finished()


@rankguard.resilient(framework="jax")
def protected(job):
    first, by_rows = build()
    state = job.protect(all=first)
    for step in job.steps(args.steps):
        with job.attempt():
            result, loss = run_step(state.all, by_rows, step)
            with job.update(loss):
                state.all = result
            finished(step, loss)


if args.coordinator:
    plain()
else:
    protected()
