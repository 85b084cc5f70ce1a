"""The torch and JAX backends, on one rank in this process."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_models
from configs import PARTS, SUFFIX, all_features, changed, multiple, part, points, single
from launching import on_torch_and_jax
from outputs import names, results, rows

import rankguard
from rankguard.trainer import ConfigError, TrainingError, train
from rankguard.trainer.trees import leaves_of

START = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32) / 2


def load(path):
    return torch.load(path, weights_only=True) if str(path).endswith(".pt") else rankguard.load(path)


def arrays(tree):
    return [np.asarray(leaf) for leaf in leaves_of(tree).values()]


def fixed(adapter, index):
    if adapter == "jax":
        return lambda: (lambda key: START[index], lambda weight, x: x @ weight.T)
    layer = torch.nn.Linear(4, 4, bias=False)
    layer.weight.data = torch.tensor(START[index])
    return lambda: layer


@on_torch_and_jax
@pytest.mark.parametrize(
    "optimizer",
    [{"type": "sgd", "momentum": 0.9}, {"type": "adam", "betas": [0.8, 0.9], "eps": 0.1}, {"type": "adamw"}],
)
def test_a_step_is_that_of_a_plain_torch_loop(adapter, optimizer):
    inputs = points(16)[0]
    targets = points(16, seed=1)[0]
    data = {"factory": lambda: (inputs, targets), "batch_size": 4, "shuffle": False}
    config = single(adapter, numb_steps=4, accumulation_steps=2, gradient_max_norm=1.3, validation_data=...)
    model = {"backbone": fixed(adapter, 0), "head": fixed(adapter, 1)}
    saved = load(train(changed(config, model=model, training_data=data, optimizer=optimizer | {"weight_decay": 0.3})))
    plain = torch.nn.Sequential(fixed("torch", 0)(), fixed("torch", 1)())
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer["type"]]
    stepper = kind(plain.parameters(), weight_decay=0.3, **{k: v for k, v in optimizer.items() if k != "type"})
    norms = []
    for step in range(4):
        x, y = (torch.tensor(array[step % 2 * 8 :][:8]) for array in (inputs, targets))
        stepper.zero_grad()
        torch.nn.functional.mse_loss(plain(x), y).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.3))
        stepper.param_groups[0]["lr"] = 0.05 * (1 - step / 4)
        stepper.step()
    assert max(norms) > 1.3
    np.testing.assert_allclose(arrays(saved["model"]), arrays(plain.state_dict()), atol=1e-5)


@on_torch_and_jax
def test_a_restart_gives_the_same_bytes(adapter):
    config = all_features(adapter, numb_steps=8)
    train(config)
    expected = results()
    assert {f"model.ckpt-4{SUFFIX[adapter]}", f"model.ckpt{SUFFIX[adapter]}"} < set(names("*", "out"))
    train(config, restart="out/model.ckpt-4")
    assert results() == expected


@on_torch_and_jax
def test_idle_and_frozen_parts_stay_and_digits_stay_text(adapter):
    config = multiple(adapter, tasks=["0", "1"], numb_steps=6)
    before = load(train(config))
    config = changed(config, numb_steps=9, model_prob=[1, 0], model__shared_dict__trunk__trainable=False)
    after = load(train(config, restart="model.ckpt"))
    assert list(after["model"]) == list(after["config"]["model_dict"]) == ["0", "1"]
    np.testing.assert_equal(arrays(after["model"]["1"]), arrays(before["model"]["1"]))
    np.testing.assert_equal(arrays(after["optimizer"]["1"]["head"]), arrays(before["optimizer"]["1"]["head"]))
    assert not np.array_equal(arrays(after["model"]["0"]["head"])[0], arrays(before["model"]["0"]["head"])[0])
    assert list(after["model"]["0"]["head"]) == ([0] if adapter == "jax" else ["weight", "bias"])


@on_torch_and_jax
def test_validation_runs_in_eval_mode_and_training_does_not(adapter):
    batch = {"factory": lambda: [points(8)]}
    config = single(adapter, learning_rate={"start_lr": 0}, training_data=batch, validation_data=batch, disp_freq=1)
    if adapter == "torch":
        config["model"]["backbone"] = lambda: torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(0.2))
    train(config)
    assert [len({row[column] for row in rows()}) for column in (1, 2)] == [1, 3]


@on_torch_and_jax
def test_labels_are_matched_and_the_head_is_refitted(adapter):
    old = arrays(load(train(single(adapter, model__type_map=["H", "O"])))["model"]["Default"]["head"])[0]
    hooks = {
        "label_axis": lambda role: -(adapter == "jax") if role == "head" else None,
        "refit_head": lambda weights: {name: 2 * value for name, value in weights["head"].items()},
    }
    config = single(adapter, model__type_map=["O", "H"], hooks=hooks, learning_rate={"start_lr": 0})
    new = arrays(load(train(config, finetune="model.ckpt"))["model"]["Default"]["head"])[0]
    np.testing.assert_array_equal(new, 2 * np.flip(old, -(adapter == "jax")))


@on_torch_and_jax
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__head": lambda: 3}, "model.head: its factory should return"),
        ({"loss": lambda: lambda x, y: x - y}, r"an array of shape \[4, 2\] as 'loss', where one number belongs"),
        ({"loss": lambda: lambda x, y: {"mse": x.sum()}}, "one named 'loss'; it gave"),
    ],
)
def test_factories_that_return_the_wrong_thing(adapter, changes, message):
    with pytest.raises(ConfigError, match=message):
        train(single(adapter, **changes))
    assert not dist.is_initialized()


def test_a_plain_model_loads_what_a_compiled_one_has_saved():
    config = multiple(
        "torch", numb_steps=1, model_prob=[1, 0], model__model_dict__a__head__factory="torch_models:compiled"
    )
    saved = load(train(config))["model"]
    assert not torch_models.head(6, 2).load_state_dict(saved["a"]["head"]).missing_keys
    assert not torch_models.backbone(4, 6).load_state_dict(saved["a"]["backbone"]).missing_keys
    assert saved["a"]["backbone"]["0.weight"].data_ptr() == saved["b"]["backbone"]["0.weight"].data_ptr()
    assert load(train(changed(config, numb_steps=2), restart="model.ckpt"))["step"] == 2


def test_training_mode_comes_back_after_an_error():
    backbone = torch_models.backbone(4, 6)
    backbone[1].eval()
    backbone[3].train = lambda mode: (modes.append(mode), setattr(backbone[3], "training", mode))
    modes = []
    with pytest.raises(TrainingError, match="the display failed at step 1"):
        train(single("torch", model__backbone=lambda: backbone, validation_data=lambda: [(torch.ones(2, 9), None)]))
    assert [module.training for module in backbone] == [True, False, True, True]
    assert modes == [False, True]


def test_a_head_may_return_any_object_and_a_loss_has_modes():
    class Head(torch.nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1)

    class Loss(torch.nn.Module):
        def forward(self, normal, y):
            return {"loss": -normal.log_prob(y).mean(), "training": float(self.training)}

    train(single("torch", model__head=lambda: Head(6, 2), loss=Loss))
    assert rows()[0][3:5] == ["0.00e+00", "1.00e+00"]


def test_buffers_that_a_state_dict_lacks_come_back_at_a_restart():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.ones(()), persistent=False)

        def forward(self, outputs, targets=None):
            self.calls = self.calls + self.training
            return outputs / self.calls if targets is None else (outputs - targets).square().mean() * self.calls

    backbone = lambda: torch.nn.Sequential(torch.nn.Linear(4, 6), Scaled())  # noqa: E731
    config = single("torch", model__backbone=backbone, loss=Scaled, save_freq=2, save_ckpt="out/m")
    assert [buffer.item() for buffer in load(train(config))["other"].values()] == [4, 4]
    expected = results()
    train(config, restart="out/m-2")
    assert results() == expected


def test_state_that_could_not_be_loaded_is_not_saved():
    class Head(torch.nn.Linear):
        def get_extra_state(self):
            return [np.float64(1), np.ones(2)]

        def set_extra_state(self, state):
            pass

    with pytest.raises(ConfigError, match="has a ndarray, which could not be loaded"):
        train(single("torch", model__head=lambda: Head(6, 2)))
    assert names("*model*") == []


def test_a_callers_group_is_left_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        world = dist.group.WORLD
        train(single("torch"))
        assert dist.group.WORLD is world
    finally:
        dist.destroy_process_group()
    train(single("torch"))
    assert not dist.is_initialized()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_files_that_are_no_checkpoint():
    whole = train(single("torch", model__head=part(PARTS["torch"][2], 6, 2))).read_bytes()
    torch.save({"format_version": 1, "model": Payload()}, "code.pt")
    torch.save(torch_models.head(6, 2).state_dict(), "bare.pt")
    Path("cut.pt").write_bytes(whole[:-100])
    at = whole.index(load("model.ckpt.pt")["model"]["Default"]["head"]["weight"].numpy().tobytes())
    Path("flipped.pt").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    Path("other.jax").mkdir()
    for name, message in [
        ("code", "more than weights and plain values"),
        ("bare", "the trainer did not write it"),
        ("cut", "is damaged"),
        ("flipped", "does not match its checksum"),
        ("other.jax", "a jax checkpoint does not fit the torch backend"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(single("torch"), finetune=name)
    assert not Path("ran").exists()


@on_torch_and_jax
def test_a_checkpoint_of_format_1_goes_on(adapter):
    path = Path(__file__).parents[1] / f"fixtures/trainer_v1/model.ckpt-4{SUFFIX[adapter]}"
    resumed, whole = (load(train(all_features(adapter, numb_steps=8), restart=start)) for start in (path, None))
    for ours, theirs in zip(arrays(resumed["model"]["b"]["head"]), arrays(whole["model"]["b"]["head"]), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.jax
def test_flax_modules_in_bfloat16():
    import jax.numpy as jnp
    from flax import linen

    model = {"backbone": lambda: linen.Dense(6, param_dtype=jnp.bfloat16), "head": lambda: linen.Dense(2)}
    config = single("jax", model=model, save_freq=2, save_ckpt="out/m")
    assert load(train(config))["model"]["Default"]["backbone"]["params"]["kernel"].dtype == jnp.bfloat16
    expected = results()
    train(config, restart="out/m-2")
    assert results() == expected


@pytest.mark.jax
def test_a_flax_module_has_its_dropout():
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.Dropout(0.5, deterministic=not train)(linen.Dense(6)(x))

    batch = {"factory": lambda: [points(8)]}
    config = single("jax", learning_rate={"start_lr": 0}, training_data=batch, validation_data=batch, disp_freq=1)
    train(changed(config, model__backbone=lambda: Net()))
    assert [len({row[column] for row in rows()}) for column in (1, 2)] == [1, 3]
