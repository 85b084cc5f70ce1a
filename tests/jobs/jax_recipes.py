"""JAX jobs in the styles that users write. Each returns what must end in the same bits."""

import importlib
import os
import random

import faults
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from faults import at, trace
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

WIDTH = 16
STEPS = int(os.environ.get("TEST_STEPS", "12"))
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.02, 40)))
RECIPES = {}


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def run(name, job):
    if name not in RECIPES:
        importlib.import_module("jax_nnx_recipe")  # slow to load, and it draws random numbers
    np.random.seed(job.rank)
    random.seed(job.rank)
    return {key: described(value) for key, value in RECIPES[name](job).items()} | {"draws": random.random()}


def described(tree):
    """Structure, types, shardings and bytes."""

    def describe(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        data = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        blocks = [np.asarray(shard.data).tobytes() for shard in data.addressable_shards]
        return repr(leaf.aval), repr(leaf.sharding), leaf.committed, blocks

    return [(jax.tree_util.keystr(path), describe(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


def mesh_of(*shape, kind=AxisType.Auto):
    names = ("data", "model")[: len(shape)]
    return Mesh(np.array(jax.devices()).reshape(shape), names, axis_types=(kind,) * len(shape))


def place(mesh, array, *spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*spec)), lambda index: array[index])


def layers_on(mesh, *spec):
    """Keys of digits, both as text and as numbers, and a second dtype."""
    draw = np.random.default_rng(0).standard_normal
    weights = {str(n): place(mesh, 0.3 * draw((WIDTH, WIDTH), np.float32), *spec) for n in (0, 1, 10)}
    return {"weights": weights, "biases": {1: place(mesh, np.zeros(WIDTH, jnp.bfloat16))}}


def batch_on(mesh, rows):
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P(mesh.axis_names)), rows)


def noise(rows=4):
    return np.random.standard_normal((rows, WIDTH)).astype(np.float32)


def loss_of(model, inputs, key):
    hidden = inputs * jax.random.bernoulli(key, 0.9, inputs.shape)
    for weights in model["weights"].values():
        hidden = jnp.tanh(hidden @ weights + model["biases"][1])
    return jnp.mean((hidden - inputs[:, ::-1]) ** 2)


def applied(model, moments, gradients):
    updates, moments = OPTIMIZER.update(gradients, moments, model)
    return optax.apply_updates(model, updates), moments


def stepped(model, moments, key, inputs):
    key, own = jax.random.split(key)
    loss, gradients = jax.value_and_grad(loss_of)(model, inputs, own)
    return *applied(model, moments, gradients), key, loss


train_step, evaluate = jax.jit(stepped), jax.jit(loss_of)  # these outlive a generation


def flipped(array):
    """On this rank alone."""
    block = np.array(array.addressable_data(0))
    block.view(np.int32).flat[0] ^= 1 << 12
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, [jax.device_put(block)])


@recipe
def standard(job):
    """Replicated state, with the steps, epochs and points of the torch recipe of this name."""
    at("setup")
    mesh = mesh_of(jax.device_count())
    model = layers_on(mesh)
    held_out = noise()
    data = [noise() for _ in range(8)]
    state = job.protect(
        model=model, optimizer=OPTIMIZER.init(model), key=jax.random.key(1), first=model, seen=0, scores=[],
        raw_key=jax.random.PRNGKey(2), weak=jnp.full(3, 0.5), best=None, mine=job.per_rank(jnp.zeros(2)),
    )  # fmt: skip
    at("protected")

    class Batches:
        """Like one of Grain's iterators."""

        position = 0

        def __iter__(self):
            return self

        def __next__(self):
            if self.position == len(data):
                raise StopIteration
            at("load", job.step)
            self.position += 1
            return data[self.position - 1] + 0.1 * noise()

        def get_state(self):
            return {"position": self.position}

        def set_state(self, state):
            self.position = state["position"]

    class Loader:
        def __iter__(self):
            return Batches()

    def validate():
        at("every", job.step)
        score = evaluate(state.model, batch_on(mesh, held_out), state.raw_key)
        with job.update(score):
            state.scores.append(float(score))
            state.best = state.optimizer
            at("every_update", job.step)

    job.every(validate, epochs=1)
    job.every(lambda: (at("log", job.step), trace("log", step=job.step)), steps=5)
    for step, rows in job.batches(Loader(), epochs=5):
        if faults.due("flip_top", step):
            state.model["weights"]["0"] = flipped(state.model["weights"]["0"])
        at("top", step)
        inputs = batch_on(mesh, rows * (np.nan if faults.due("nan", step) else 1))
        at("forward", step)
        *results, loss = train_step(state.model, state.optimizer, state.key, inputs)
        at("backward", step)
        state.mine += float(loss) * (job.rank + 1)
        at("vote", step)
        with job.update(loss):
            state.model = results[0]
            at("update", step)
            state.optimizer, state.key = results[1:]
            state.raw_key = jax.random.split(state.raw_key)[0]
            state.weak = state.weak * 1.5
            state.seen += len(rows)
            trace("update", step=step)
        at("tail", step)
    at("end")
    names = ("model", "optimizer", "key", "raw_key", "weak", "best", "first", "seen", "scores", "mine")
    return {name: getattr(state, name) for name in names} | {"kept": model, "place": [job.step, job.epoch]}


def simple_steps(job, mesh, model, step_function=train_step):
    state = job.protect(model=model, optimizer=OPTIMIZER.init(model), key=jax.random.key(1))
    for step in job.steps(STEPS):
        at("top", step)
        *results, loss = step_function(state.model, state.optimizer, state.key, batch_on(mesh, noise()))
        float(loss)
        at("vote", step)
        with job.update(loss):
            if step != int(os.environ.get("TEST_STILL", "-1")):
                state.model, state.optimizer, state.key = results
            at("update", step)
    return {"model": state.model, "optimizer": state.optimizer, "key": state.key}


@recipe
def replicated(job):
    return simple_steps(job, mesh := mesh_of(jax.device_count()), layers_on(mesh))


@recipe
def sharded(job):
    return simple_steps(job, mesh := mesh_of(jax.device_count()), layers_on(mesh, "data"))


@recipe
def grid(job):
    """With two devices a process, each rank has half of each matrix, in two blocks, and one other has the same."""
    return simple_steps(job, mesh := mesh_of(2, jax.device_count() // 2), layers_on(mesh, None, "model"))


@recipe
def donating(job):
    return simple_steps(
        job, mesh := mesh_of(jax.device_count()), layers_on(mesh), jax.jit(stepped, donate_argnums=(0, 1))
    )


@recipe
def sharded_by_the_step(job):
    mesh = mesh_of(jax.device_count())

    @jax.jit
    def step_function(*arguments):
        model, *others = stepped(*arguments)
        return jax.lax.with_sharding_constraint(model, NamedSharding(mesh, P("data"))), *others

    return simple_steps(job, mesh, layers_on(mesh), step_function)


CURRENT = {}


@jax.jit
def step_with_globals(*arguments):
    model, *others = stepped(*arguments)
    return jax.lax.with_sharding_constraint(model, CURRENT["sharding"]), *others


@recipe
def trace_with_devices(job):
    """A function that outlives the generation, and whose trace has that generation's mesh in it."""
    CURRENT["sharding"] = NamedSharding(mesh := mesh_of(jax.device_count()), P())
    try:
        return simple_steps(job, mesh, layers_on(mesh), step_with_globals)
    finally:
        CURRENT.clear()


@recipe
def collective_in_update(job):
    mesh = mesh_of(jax.device_count())
    model = layers_on(mesh)
    state = job.protect(model=model, optimizer=OPTIMIZER.init(model))
    for step in job.steps(STEPS):
        inputs = batch_on(mesh, noise())
        with job.update():
            at("update", step)
            state.model, state.optimizer, *_ = train_step(state.model, state.optimizer, jax.random.key(step), inputs)
    return {"model": state.model, "optimizer": state.optimizer}


@recipe
def endurance(job):
    """Most of its time is spent in large collectives. It runs until the test says stop, or for TEST_STEPS."""
    mesh = mesh_of(jax.device_count())
    first = True  # in this attempt
    job.ignore("first")
    jax.set_mesh(mesh)
    state = job.protect(weights=place(mesh, np.full((WIDTH, 1 << 16), 0.01, np.float32)))

    @jax.jit
    def step_function(weights, inputs, stop):
        loss, gradients = jax.value_and_grad(lambda weights: jnp.mean(jnp.sin(inputs @ weights)))(weights)
        return weights - gradients, loss, stop.max()

    for step in job.steps(int(os.environ.get("TEST_STEPS", 10**9))):
        stop = batch_on(mesh, np.array([(faults.OUT / "stop").exists()]))
        weights, loss, stop = step_function(state.weights, batch_on(mesh, noise()), stop)
        with job.update(loss):
            state.weights = weights
            trace("update", step=step)
            if stop:
                job.finish()
        if first:
            first = False
            me = psutil.Process()
            trace("usage", fds=me.num_fds(), threads=me.num_threads())
    trace("end", steps=job.step)
    return {"weights": state.weights}
