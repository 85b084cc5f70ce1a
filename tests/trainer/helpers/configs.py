"""Small configs, and their factories."""

import copy

import numpy as np

PARTS = {
    "numpy": ("numpy_backend:NumpyBackend", "configs:matrix", "configs:matrix", "configs:errors"),
    "torch": ("torch", "torch_models:backbone", "torch_models:head", "configs:errors"),
    "jax": ("jax", "jax_models:backbone", "jax_models:head", "configs:errors"),
}
SUFFIX = {"numpy": ".np", "torch": ".pt", "jax": ".jax"}


def matrix(rows, columns):
    return np.random.normal(size=(rows, columns)) / rows**0.5


def errors():
    return lambda outputs, targets: {"loss": ((outputs - targets) ** 2).mean(), "abs": abs(outputs - targets).mean()}


def points(count=50, seed=0, columns=2):
    inputs = np.random.default_rng(seed).standard_normal((count, 4), np.float32)
    return inputs, inputs[:, :columns] * 2 - inputs[:, -columns:]


def part(factory, rows, columns, **others):
    return {"factory": factory, "args": {"rows": rows, "columns": columns}, **others}


def data(**args):
    return {
        "training_data": {"factory": "configs:points", "args": args, "batch_size": 4},
        "validation_data": {"factory": "configs:points", "args": {"count": 10, "seed": 9}, "batch_size": 4},
    }


def single(kind="numpy", **changes):
    backend, backbone, head, loss = PARTS[kind]
    config = {
        "backend": backend,
        "model": {"backbone": part(backbone, 4, 6), "head": part(head, 6, 2)},
        "loss": loss,
        "optimizer": {"type": "sgd", "momentum": 0.5} if kind == "numpy" else {"type": "adamw", "weight_decay": 0.1},
        "learning_rate": {"type": "linear", "start_lr": 0.05},
        "training": {"numb_steps": 3, "seed": 1, **data()},
    }
    return changed(config, **changes)


def multiple(kind="numpy", tasks=("a", "b"), **changes):
    config = single(kind)
    branch = {"backbone": "trunk", "head": config["model"]["head"]}
    config["model"] = {
        "shared_dict": {"trunk": config["model"]["backbone"]},
        "model_dict": dict.fromkeys(tasks, branch),
    }
    config["training"] = {"numb_steps": 3, "seed": 1, "data_dict": {t: data(seed=n) for n, t in enumerate(tasks)}}
    return changed(config, **changes)


def changed(config, /, **changes):
    """`a__b=1` sets config["a"]["b"], and `...` removes it. A name that the top level lacks is one of `training`."""
    config = copy.copy(config)
    for name, value in changes.items():
        *way, last = name.split("__")
        if not way and last not in (*config, "validating", "hooks", "loss_dict"):
            way = ["training"]
        section = config
        for key in way:
            section[key] = dict(section.get(key, {}))
            section = section[key]
        if value is ...:
            del section[last]
        else:
            section[last] = value
    return config


def full(**keys):
    return {"full_validation": True, "full_val_start": 0, "validation_freq": 1, **keys}


def all_features(kind="numpy", **changes):
    """Two tasks, with all kinds of work at steps that coincide and at steps that do not."""
    config = multiple(kind, numb_steps=24, disp_freq=2, save_freq=4, max_ckpt_keep=2, accumulation_steps=2)
    validating = full(validation_freq=3, max_best_ckpt=2, full_val_file="out/val.log")
    files = {"disp_file": "out/lcurve.out", "save_ckpt": "out/model.ckpt", "gradient_max_norm": 2}
    return changed(changed(config, validating=validating, **files), **changes)
