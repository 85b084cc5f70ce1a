"""The trainer's JAX backend: parts are pairs of `init` and `apply`, replicated on all devices, under optax."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]

import rankguard
from rankguard.trainer.backend import LOSS, Backend, Metrics, Trees, inputs_and_targets, mean, named_metrics
from rankguard.trainer.config.factories import taken_by
from rankguard.trainer.errors import ConfigError
from rankguard.trainer.seeds import derive
from rankguard.trainer.trees import leaves_of

_AXIS = "data"


class JaxBackend(Backend):
    framework = "jax"
    suffix = ".jax"
    _seed: ClassVar[int] = 0  # JAX has no global generator, so this stands in for one

    def build(self) -> None:
        self._functions = {name: _init_and_apply(name, part) for name, part in self.parts.items()}
        self._optimizer = self.make_optimizer()
        params: Trees = {}
        for task, names in self.tasks.items():
            for place, name in enumerate(names):
                if name not in params:
                    params[name] = self._initial_params(
                        name, task, {before: params[before] for before in names[:place]}
                    )
            if not jax.tree.leaves([params[name] for name in names if name in self.trainable]):
                raise ConfigError(f"{' and '.join(names)}: these have no parameter to train")
        # A state for each part, so that an idle task's head neither drifts nor decays.
        moments = jax.jit(lambda params: {name: self._optimizer.init(params[name]) for name in self.trainable})(params)
        self.state: Any = SimpleNamespace(params=params, moments=moments)
        self._evaluate = jax.jit(partial(self._forward, training=False), static_argnums=0)

    def make_optimizer(self) -> optax.GradientTransformation:
        """Its updates are multiplied by the negative learning rate."""
        settings = self.config.optimizer
        decay = optax.add_decayed_weights(settings.weight_decay)
        if settings.type == "sgd":
            return optax.chain(decay, optax.trace(settings.momentum))
        adam = optax.scale_by_adam(*settings.betas, eps=settings.eps)
        return optax.chain(adam, decay) if settings.type == "adamw" else optax.chain(decay, adam)

    def join(self, job: rankguard.Job) -> None:
        self._mesh = jax.sharding.Mesh(np.array(jax.devices()), (_AXIS,))
        self._sharded = jax.NamedSharding(self._mesh, jax.P(_AXIS))
        replicated = jax.NamedSharding(self._mesh, jax.P())
        params, moments = jax.tree.map(partial(_global_array, replicated), (self.state.params, self.state.moments))
        self.state = job.protect(moments=moments, params=params)  # checkpoints hold these names
        self._accumulate = jax.jit(self._gradients, static_argnums=0, out_shardings=self._sharded)
        self._step = jax.jit(self._updated, static_argnums=(0, 1), out_shardings=(replicated, self._sharded))

    def compute(self, task: str, batches: Sequence[Any], rate: float) -> tuple[Metrics, object]:
        params = {name: self.state.params[name] for name in self.tasks[task]}
        moments = {name: self.state.moments[name] for name in params if name in self.trainable}
        seed = self._seed
        accumulated = None
        results = []
        for index, batch in enumerate(batches[:-1]):
            accumulated, metrics = self._accumulate(
                task, params, accumulated, _batch_seed(seed, index), self._global_batch(batch)
            )
            results.append(metrics)
        last = accumulated, _batch_seed(seed, len(results)), self._global_batch(batches[-1])
        updated, metrics = self._step(task, len(batches), params, moments, np.float32(rate), *last)
        self._new_params, self._new_moments, norm = updated
        return mean([_local_means(each) for each in [*results, metrics]]), norm

    def apply(self) -> None:
        self.state.params = _merged(self.state.params, self._new_params)
        self.state.moments = _merged(self.state.moments, self._new_moments)

    def evaluate(self, task: str, batch: Any) -> Metrics:
        params = {name: jax.tree.map(_local_copy, self.state.params[name]) for name in self.tasks[task]}
        metrics = self._evaluate(task, params, _batch_seed(self._seed, 0), _numeric(batch))
        return {name: float(value) for name, value in metrics.items()}

    def weights(self) -> Trees:
        return {name: _to_numpy(self.state.params[name]) for name in self.parts}

    def load_weights(self, weights: Trees) -> None:
        self.state.params = {name: _shaped_like(live, weights[name]) for name, live in self.state.params.items()}

    def optimizer_state(self) -> Trees:
        return {name: _to_numpy(self.state.moments[name]) for name in self.trainable}

    def load_optimizer_state(self, state: Trees) -> None:
        self.state.moments |= {n: _shaped_like(self.state.moments[n], state[n]) for n in self.trainable if n in state}

    @classmethod
    def seed(cls, seed: int) -> None:
        super().seed(seed)
        cls._seed = seed

    @classmethod
    def adopt(cls, source: Any) -> Any:
        if isinstance(source, dict | tuple | list) and any(isinstance(x, jax.Array) for x in jax.tree.leaves(source)):
            return jax.tree.map(np.array, source)
        return source

    def _initial_params(self, name: str, task: str, earlier: Trees) -> Any:
        """`earlier` has the parameters of the parts that come before this one."""
        init, _ = self._functions[name]
        key = jax.random.key(np.uint32(derive(self.plan.seed, name)))
        parameters = list(inspect.signature(init).parameters.values())
        example = []
        if len(parameters) > 1 and parameters[1].default is inspect.Parameter.empty:  # as Flax's modules have it
            inputs = inputs_and_targets(_numeric(self.example(task)))[0]
            for before, params in earlier.items():
                inputs = self._run(before, params, inputs, key, training=False)
            example.append(inputs)
        self.seed(derive(self.plan.seed, name, "init"))
        return jax.tree.map(lambda leaf: np.asarray(jnp.asarray(leaf)), init(key, *example))

    def _run(self, name: str, params: Any, inputs: Any, key: jax.Array, training: bool) -> Any:
        _, apply = self._functions[name]
        return apply(params, inputs, **taken_by(apply, {"key": key, "training": training and name in self.trainable}))

    def _forward(self, task: str, params: Trees, seed: Any, batch: Any, training: bool) -> dict[str, Any]:
        values, targets = inputs_and_targets(batch)
        for name, key in zip(self.tasks[task], jax.random.split(jax.random.key(seed)), strict=True):
            values = self._run(name, params[name], values, key, training)
        metrics = named_metrics(self.losses[task](values, targets))
        return OrderedDict((name, jnp.reshape(value, ())) for name, value in metrics.items())  # a dict gets sorted

    def _gradients(self, task: str, params: Trees, accumulated: Any, seed: Any, batch: Any) -> Any:
        """Each device keeps its own gradients, so accumulating needs no collective, and a NaN shows who made it."""

        def on_device(params: Trees, seed: Any, batch: Any) -> Any:
            def loss(trained: Trees) -> Any:
                own_seed = seed + jax.lax.axis_index(_AXIS).astype(seed.dtype)
                metrics = self._forward(task, params | trained, own_seed, batch, training=True)
                return metrics[LOSS], metrics

            trained = {name: tree for name, tree in params.items() if name in self.trainable}
            return jax.tree.map(lambda leaf: leaf[None], jax.grad(loss, has_aux=True)(trained))

        replicated = jax.P()
        sharded = jax.P(_AXIS)
        mapped = jax.shard_map(
            on_device, mesh=self._mesh, in_specs=(replicated, replicated, sharded), out_specs=sharded, check_vma=False
        )
        gradients, metrics = mapped(params, seed, batch)
        if accumulated is not None:
            gradients = jax.tree.map(jnp.add, accumulated, gradients)
        return gradients, metrics

    def _updated(self, task: str, count: int, params: Trees, moments: Trees, rate: Any, *rest: Any) -> Any:
        gradients, metrics = self._gradients(task, params, *rest)
        gradients = jax.tree.map(lambda leaf: leaf.mean(0) / count, gradients)
        norm = None
        if limit := self.config.training.gradient_max_norm:
            norm = jnp.sqrt(sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(gradients)))
            gradients = jax.tree.map(lambda leaf: (leaf * jnp.minimum(1, limit / norm)).astype(leaf.dtype), gradients)
        new_params = {}
        new_moments = {}
        for name, state in moments.items():
            updates, new_moments[name] = self._optimizer.update(gradients[name], state, params[name])
            new_params[name] = optax.apply_updates(params[name], jax.tree.map(lambda leaf: -rate * leaf, updates))
        return (new_params, new_moments, norm), metrics

    def _global_batch(self, batch: Any) -> Any:
        def to_global(leaf: Any) -> Any:
            if not np.ndim(leaf) or len(leaf) % jax.local_device_count():
                raise ConfigError(
                    f"a batch has an array of shape {list(np.shape(leaf))}, whose rows cannot be shared out "
                    f"among this rank's devices ({jax.local_device_count()})"
                )
            return _global_array(self._sharded, leaf)

        return jax.tree.map(to_global, _numeric(batch))


def _init_and_apply(name: str, part: Any) -> tuple[Any, Any]:
    if isinstance(part, getattr(sys.modules.get("flax.linen"), "Module", ())):
        return _of_flax(part)
    pair = part if isinstance(part, tuple | list) else [getattr(part, method, None) for method in ("init", "apply")]
    if len(pair) != 2 or not all(map(callable, pair)):
        raise ConfigError(f"{name}: its factory should return (init, apply), or an object with these two methods")
    return pair[0], pair[1]


def _of_flax(module: Any) -> tuple[Any, Any]:
    def mode(training: bool) -> dict[str, object]:
        return taken_by(module.__call__, {"training": training, "train": training, "deterministic": not training})

    def init(key: jax.Array, inputs: Any) -> Any:
        variables = module.init(key, inputs, **mode(False))
        if others := [name for name in variables if name != "params"]:
            raise ConfigError(
                f"{type(module).__name__} has {others[0]}; with JAX, all state must be trained parameters"
            )
        return variables

    def apply(params: Any, inputs: Any, key: jax.Array, training: bool) -> Any:
        return module.apply(params, inputs, rngs={"dropout": key}, **mode(training))

    return init, apply


def _numeric(batch: Any) -> Any:
    arrays = jax.tree.map(np.asarray, batch)
    if any(array.dtype.kind in "OSU" for array in jax.tree.leaves(arrays)):
        raise ConfigError("a batch holds text or objects, and JAX takes only arrays of numbers")
    return arrays


def _batch_seed(seed: int, index: int) -> np.uint32:
    return np.uint32(derive(seed, index))


def _global_array(sharding: jax.NamedSharding, leaf: Any) -> Any:
    return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))


def _merged(old: Trees, new: Trees) -> Trees:
    return {name: new.get(name, tree) for name, tree in old.items()}


def _local_copy(leaf: Any) -> Any:
    """This rank's copy of a replicated array. Work on it involves no other rank."""
    return leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf


def _local_means(metrics: dict[str, jax.Array]) -> Metrics:
    by_device = [
        {name: np.asarray(values.addressable_data(index)).item() for name, values in metrics.items()}
        for index in range(jax.local_device_count())
    ]
    return mean(by_device)


def _to_numpy(tree: Any) -> Any:
    """numpy's arrays in dicts, lists and tuples. Any other node becomes a dict by its members' names."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return np.asarray(_local_copy(tree))
    members = jax.tree.leaves_with_path(tree, is_leaf=lambda member: member is not tree)
    if type(tree) in (list, tuple):
        return type(tree)(_to_numpy(member) for _, member in members)
    return {_key(path[0]): _to_numpy(member) for path, member in members}


def _shaped_like(live: Any, plain: Any) -> Any:
    saved = leaves_of(plain)
    return jax.tree.map_with_path(lambda path, _: saved[tuple(map(_key, path))], live)


def _key(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))
