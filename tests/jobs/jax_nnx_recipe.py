"""A JAX job with Flax's NNX and Grain."""

import grain
import jax
import jax.numpy as jnp
from faults import at
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax_recipes import OPTIMIZER, STEPS, WIDTH, batch_on, mesh_of, noise, recipe


@recipe
def nnx_with_grain(job):
    """Explicit sharding, under a mesh that is set and never unset."""
    layers = [nnx.Linear(WIDTH, WIDTH, rngs=(rngs := nnx.Rngs(0))), nnx.BatchNorm(WIDTH, rngs=rngs)]
    net = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs))
    graph, first = nnx.split((net, nnx.Optimizer(net, OPTIMIZER, wrt=nnx.Param)))
    jax.set_mesh(mesh := mesh_of(jax.device_count(), kind=AxisType.Explicit))

    @jax.jit
    def step_function(state, inputs):
        net, optimizer = nnx.merge(graph, state, copy=True)
        loss, gradients = nnx.value_and_grad(lambda net: jnp.mean((net(inputs) - inputs) ** 2))(net)
        optimizer.update(net, gradients)
        return nnx.state((net, optimizer)), loss

    samples = grain.MapDataset.source(list(noise(4 * STEPS))).shuffle(seed=3).batch(4)
    state = job.protect(all=first)
    for step, rows in job.batches(iter(samples.to_iter_dataset(grain.ReadOptions(num_threads=0)))):
        at("top", step)
        result, loss = step_function(state.all, batch_on(mesh, rows))
        at("vote", step)
        with job.update(loss):
            state.all = result
            at("update", step)
    return {"all": state.all}


class Net(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, inputs):
        return self.dropout(self.norm(self.linear(inputs)))


@nnx.jit
def train_step(net, optimizer, metrics, inputs):
    loss, gradients = nnx.value_and_grad(lambda net: jnp.mean((net(inputs) - inputs) ** 2))(net)
    optimizer.update(net, gradients)
    metrics.update(loss=loss)
    return loss


def train_in_place(job, names):
    """As Flax's guides do. The step changes the objects before the vote, and dropout ends with step 6."""
    mesh = mesh_of(jax.device_count())
    net = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, OPTIMIZER, wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    replicate = jax.jit(lambda state: state, out_shardings=NamedSharding(mesh, PartitionSpec()))
    nnx.update((net, optimizer, metrics), replicate(nnx.state((net, optimizer, metrics))))
    job.protect(**{name: value for name, value in (("net", net), ("optimizer", optimizer)) if name in names})
    for step in job.steps(STEPS):
        at("top", step)
        if step == 6:
            net.eval()
        loss = train_step(net, optimizer, metrics, batch_on(mesh, noise()))
        at("vote", step)
        with job.update(loss):
            at("update", step)
    return {"all": nnx.state((net, optimizer, metrics))}


@recipe
def nnx_objects(job):
    return train_in_place(job, ["net", "optimizer"])


@recipe
def nnx_unnamed_optimizer(job):
    return train_in_place(job, ["net"])
