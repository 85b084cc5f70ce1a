"""Made the fixture jax_checkpoint_v1, on 2 ranks. With another number of steps it goes on from there."""

import sys

import jax
import jax.numpy as jnp
import optax

import rankguard


@rankguard.resilient(framework="jax")
def train(job):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    trace = optax.TraceState(jax.jit(lambda: jnp.arange(4.0), out_shardings=rows)())
    state = job.protect(trace=trace, key=jax.random.key(7), seen=0)
    for _ in job.steps(int(sys.argv[1])):
        with job.update():
            state.trace = optax.TraceState(2 * state.trace.trace)
            state.seen = state.seen + 1


train()
