"""The model and the loss of jax.yaml. A part is a pair of functions."""

import jax
import jax.numpy as jnp
import optax
from corpus import WINDOW


def linear(in_features, out_features):
    def init(key):
        weight = jax.random.uniform(key, (in_features, out_features), minval=-1) * in_features**-0.5
        return {"weight": weight, "bias": jnp.zeros(out_features)}

    return init, lambda params, x: x @ params["weight"] + params["bias"]


def backbone(width, embedding=16, dropout=0.0):
    first, dense = linear(WINDOW * embedding, width)
    second, _ = linear(width, width)

    @jax.jit
    def init(key):
        keys = jax.random.split(key, 3)
        return {"embedding": jax.random.normal(keys[0], (128, embedding)), "layers": [first(keys[1]), second(keys[2])]}

    def apply(params, text, key, training):
        x = jax.nn.gelu(dense(params["layers"][0], params["embedding"][text].reshape(len(text), -1)))
        if training and dropout:
            x *= jax.random.bernoulli(key, 1 - dropout, x.shape) / (1 - dropout)
        return jax.nn.gelu(dense(params["layers"][1], x))

    return init, apply


def classification():
    def loss(logits, labels):
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype(int))
        return {"loss": entropy.mean(), "error": (logits.argmax(-1) != labels).mean()}

    return loss
