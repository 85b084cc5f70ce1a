"""Pytrees as bytes and back, and what is refused."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct

import rankguard
from rankguard.state.format.tree import ArrayLost, Packed, Unpackable, pack, unpack
from rankguard.worker.frameworks.jax.inspection import JaxInspector
from rankguard.worker.frameworks.jax.objects import JaxObjects

Pair = collections.namedtuple("Pair", "left right")


@struct.dataclass
class Carry:
    value: object
    name: str = struct.field(pytree_node=False)


def trees(number):
    weights = {"0": jnp.full((2, 3), number, jnp.bfloat16), "1": jnp.full(0, number, jnp.int4)}
    return {
        "optimizer": jax.tree.map(lambda zero: zero + number, optax.adam(0.1).init({"w": jnp.ones(2)})),
        "digits": {2: weights, 10: None},
        "keys": Pair(jax.random.key(number, impl="rbg"), jax.random.split(jax.random.PRNGKey(number))),
        "nnx": nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(number))),
        "carry": Carry([jnp.asarray(number + 0.5), np.arange(number), number, jnp.bool_(number)], "static"),
        "placed": jax.device_put(jnp.arange(4) * number, jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P("x"))),
    }


def adopted(value):
    objects = JaxObjects()
    objects.adopt("item", value, None)
    return objects


def test_a_tree_comes_back_with_its_structure_types_and_shardings():
    saved = trees(3)
    live = trees(0)
    data = pack(saved, adopted(saved)).to_bytes()
    objects = adopted(live)
    restored = objects.fill(live, unpack(Packed.from_bytes(data), objects), nested=False)
    assert jax.tree.structure(restored) == jax.tree.structure(saved) and pack(restored, objects).to_bytes() == data
    for ours, theirs in zip(*map(jax.tree.leaves, (restored, saved)), strict=True):
        assert type(ours) is type(theirs) and np.all(ours == theirs)
        if isinstance(theirs, jax.Array):
            assert (ours.aval, ours.sharding, ours.committed) == (theirs.aval, theirs.sharding, theirs.committed)
    assert live["digits"][2]["0"][0, 0] == 0


def test_reading_an_array_does_not_keep_it_from_being_donated():
    array = jnp.ones(1000) + 1
    pack(array, objects := JaxObjects())
    address = array.unsafe_buffer_pointer()
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(array).unsafe_buffer_pointer() == address
    with pytest.raises(ArrayLost):
        pack(array, objects)


def test_a_node_that_could_not_be_made_again_is_refused():
    with pytest.raises(Unpackable, match="a Pair with other members than any"):
        pack(Pair(1, 2), adopted(None))


@pytest.mark.parametrize(
    ("item", "said"),
    [
        (lambda: {"net": nnx.Linear(1, 1, rngs=nnx.Rngs(0))}, "a name of its own"),
        (lambda: Carry(len, ""), "builtin_function"),
    ],
)
def test_what_cannot_be_protected_is_named(item, said):
    with pytest.raises(rankguard.UsageError, match=f"cannot protect 'mine'.*{said}"):
        rankguard.resilient(framework="jax")(lambda job: job.protect(mine=item()))()


def test_a_bad_leaf_stops_the_step():
    @rankguard.resilient(framework="jax")
    def train(job):
        state = job.protect(weights={"w": jnp.ones(2)})
        for step in job.steps(3):
            state.weights = {"w": state.weights["w"] * 2}
            with job.update(1.0, Carry(jnp.ones(2) / (2 - step), "")):
                pass

    with pytest.raises(rankguard.ResultError, match="argument 2"):
        train()


def test_training_on_the_scripts_own_variable_is_refused():
    @rankguard.resilient(framework="jax")
    def train(job):
        state = job.protect(weights=(weights := jnp.ones(2)))
        for _ in job.steps(3):
            weights = weights * 2
            with job.update():
                state.weights = weights

    with pytest.raises(rankguard.UsageError, match=r"state\.weights is assigned, but was not read"):
        train()


def test_a_changed_static_field_gets_a_warning():
    pack(Carry(1, "same"), objects := adopted(Carry(0, "same")))
    assert not objects.warnings()
    pack(Carry(1, "other"), objects)
    assert "static field of a Carry" in objects.warnings()[0]


def test_an_iterator_cannot_serve_a_second_epoch():
    import grain

    batches = iter(grain.MapDataset.range(2))
    with pytest.raises(rankguard.UsageError, match="used up; pass the dataset"):
        rankguard.resilient(framework="jax")(lambda job: list(job.batches(batches, epochs=2)))()


def test_a_pinned_tree_keeps_the_order_of_its_keys():
    tree = {"b": Pair({"z": jnp.ones(2), "y": 1}, None), "a": [{"d": 2, "c": 3}]}
    objects = adopted(tree)
    assert pack(objects.pin(tree)(), objects).digests() == pack(tree, objects).digests()


def test_an_nnx_module_is_loaded_into_its_own_variables():
    saved, live = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (1, 2))
    objects = adopted(live)
    kernel = live.kernel
    version = objects.version(live)
    at_start = objects.pin(live)
    objects.write(live, pack(objects.read(saved), objects))
    assert live.kernel is kernel and np.array_equal(kernel[...], saved.kernel[...])
    assert objects.version(live) != version and objects.version(live) == objects.version(live)
    assert not np.array_equal(at_start()["kernel"], kernel[...])


@pytest.mark.parametrize(
    ("options", "said"),
    [({"out_features": 3}, r"bias has the shape \[3\]"), ({"use_bias": False}, "lacks the variable bias")],
)
def test_the_state_of_another_nnx_module_is_refused_and_changes_nothing(options, said):
    live = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    objects = adopted(live)
    version = objects.version(live)
    other = nnx.Linear(2, **{"out_features": 2} | options, rngs=nnx.Rngs(1))
    with pytest.raises(ValueError, match=said):
        objects.write(live, pack(objects.read(other), objects))
    assert objects.version(live) == version


def test_an_nnx_transformation_changes_no_field_that_found_state_watches():
    module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(module, optax.adam(0.1), wrt=nnx.Param)
    inspector = JaxInspector(adopted(optimizer))
    inspector.covered()
    before = inspector.fields(optimizer, dict(vars(optimizer)))
    nnx.jit(lambda module, optimizer: optimizer.update(module, nnx.state(module)))(module, optimizer)
    after = inspector.fields(optimizer, dict(vars(optimizer)))
    assert optimizer.step[...] == 1 and "step" in after
    assert [name for name in after if after[name] is not before[name]] == []
