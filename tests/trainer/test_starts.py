"""--restart, --init-model and --finetune, over the numpy backend."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from configs import changed, multiple, part, single
from numpy_backend import NumpyBackend
from outputs import steps

import rankguard
from rankguard.trainer import ConfigError, train

STILL = {"learning_rate": {"start_lr": 0}, "save_ckpt": "tuned", "seed": 2}


@pytest.fixture
def one():
    return rankguard.load(train(single(save_ckpt="one")))["model"]


@pytest.fixture
def two():
    config = multiple(save_ckpt="two", model__model_dict__b__model_branch_alias=["bee"])
    config = changed(config, model__model_dict__b__backbone=part("configs:matrix", 4, 6))
    return rankguard.load(train(config))["model"]


def origins(pretrained, config, **options):
    """For each task, where its backbone and head have come from."""
    before = copy.deepcopy(config)
    tuned = rankguard.load(train(changed(config, **STILL), **options))["model"]
    assert config == before

    def origin(role, tree):
        same = (task for task, own in pretrained.items() if np.array_equal(own[role]["matrix"], tree["matrix"]))
        return next(same, "new")

    return {task: tuple(origin(role, tree) for role, tree in own.items()) for task, own in tuned.items()}


def rewrite(name, **changes):
    saved = changed(rankguard.load(name), **changes)
    shutil.rmtree(path := Path(name).resolve())
    NumpyBackend.write(path, saved)


def test_init_model_takes_the_weights_alone(two):
    config = multiple(model__model_dict__b__backbone=part("configs:matrix", 4, 6))
    assert origins(two, config, init_model="two") == {"a": ("a", "a"), "b": ("b", "b")}
    assert steps() == [1]
    assert rankguard.load("tuned.np")["trainer"]["drawn"] == 3
    saved = rankguard.load(train(changed(config, numb_steps=1, model_prob=[1, 0]), init_model="two"))
    assert not saved["optimizer"]["b"]["head"].any()


@pytest.mark.parametrize("path", ["one", "one.np", "one-3", "one-3.np", "one-3.np/", "renamed"])
@pytest.mark.parametrize("option", ["init_model", "finetune"])
def test_every_form_of_a_path(one, path, option):
    shutil.copytree("one.np", "renamed")
    assert origins(one, single(), **{option: path}) == {"Default": ("Default", "Default")}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (single(), {"restart": "one", "finetune": "one"}, "--restart and --finetune exclude each other"),
        (single(), {"model_branch": "a"}, "--model-branch needs --finetune"),
        (single(), {"restart": "onee"}, "onee.np: there is no such file; did you mean 'one.np'"),
        (single(), {"restart": "two"}, r"its tasks \(a, b\) are not those"),
        (multiple(tasks="ac"), {"init_model": "two"}, "are not those"),
        (multiple(), {"init_model": "two"}, "its tasks did not share that part"),
        (single(model__head__args__columns=1), {"restart": "one"}, r"model.head: it has matrix as float64\[6, 2\]"),
        (single(optimizer={"type": "adam"}), {"restart": "one"}, "optimizer.type: .* has the state of sgd"),
        (single(), {"finetune": "one", "model_branch": "a"}, "has no branch 'a'; it has Default"),
        (single(), {"finetune": "two", "model_branch": "bea"}, "it has a, b, bee; did you mean 'bee'"),
        (single(model__finetune_head="c"), {"finetune": "two"}, "model.finetune_head: .* no branch 'c'"),
        (multiple(), {"finetune": "two", "model_branch": "a"}, "--model-branch is for one task"),
        (single(model__backbone__args__columns=5, model__head__args__rows=5), {"finetune": "one"}, "none of its"),
    ],
)
def test_refusals(one, two, config, options, message):
    curve = Path("lcurve.out").read_text()
    with pytest.raises(ConfigError, match=message):
        train(config, **options)
    assert Path("lcurve.out").read_text() == curve


@pytest.mark.parametrize(("branch", "head"), [("", "Default"), ("Default", "Default"), ("RANDOM", "new")])
def test_from_one_task(one, branch, head, capsys):
    assert origins(one, single(), finetune="one", model_branch=branch) == {"Default": ("Default", head)}
    assert "new head" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "key", "expected"),
    [("b", "a", ("b", "b")), ("", "bee", ("b", "b")), ("", "", ("a", "new")), ("RANDOM", "b", ("a", "new"))],
)
def test_one_task_from_several(two, option, key, expected, capsys):
    assert origins(two, single(model__finetune_head=key), finetune="two", model_branch=option) == {"Default": expected}
    assert capsys.readouterr().out.count("gets a new head, on the backbone of a") == ("new" in expected)


def test_several_tasks_from_several(two):
    refitted = []

    def refit(task, weights, data):
        refitted.append((task, len(data[0])))
        return {"matrix": weights["head"]["matrix"] * (0 if task == "c" else 1)}

    config = multiple(tasks="cbda", hooks={"refit_head": refit}, model__model_dict__d__finetune_head="bee")
    config = changed(config, model__model_dict__a__finetune_head="RANDOM")
    config = changed(config, model__model_dict__a__backbone=part("configs:matrix", 4, 6))
    expected = {"c": ("b", "new"), "b": ("b", "b"), "d": ("b", "b"), "a": ("a", "new")}
    assert origins(two, config, finetune="two") == expected
    assert sorted(refitted) == [("a", 50), ("c", 50), ("d", 50)]
    assert not rankguard.load("tuned.np")["model"]["c"]["head"]["matrix"].any()


def test_only_what_fits_is_copied(one, capsys):
    config = single(numb_steps=1, model__head__args__columns=1, training__training_data__args={"columns": 1})
    assert origins(one, changed(config, validation_data=...), finetune="one") == {"Default": ("Default", "new")}
    assert "nothing of the same shape and type for matrix of model.head" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["init_model", "finetune"])
def test_the_checkpoint_to_start_from_is_not_lost(one, option):
    train(single(save_ckpt="one", seed=2), **{option: "one"})
    np.testing.assert_equal(rankguard.load("kept-1/one-3.np")["model"], one)


def test_a_frozen_part_stays(one):
    tuned = rankguard.load(train(single(model__backbone__trainable=False), finetune="one"))["model"]["Default"]
    assert [np.array_equal(tuned[role]["matrix"], one["Default"][role]["matrix"]) for role in tuned] == [True, False]


def test_the_pretrained_settings(one, capsys):
    config = single(model__backbone=part("configs:matrix", 4, 99, trainable=False), model__head="configs:matrix")
    assert origins(one, config, finetune="one", use_pretrain_script=True) == {"Default": ("Default", "Default")}
    said = capsys.readouterr().out
    assert "replace those of model.backbone: columns: 99 -> 6" in said
    assert "replace those of model.head: rows: unset -> 6, columns: unset -> 2" in said
    assert json.loads(Path("out.json").read_text())["model"]["backbone"] == part(
        "configs:matrix", 4, 6, trainable=False
    )
    assert origins(one, config, init_model="one", use_pretrain_script=True) == {"Default": ("Default", "Default")}
    with pytest.raises(ConfigError, match=r"model.head: configs:matrix needs the argument 'rows'"):
        train(config, finetune="one", model_branch="RANDOM", use_pretrain_script=True)
    rewrite("one.np", config=...)
    with pytest.raises(ConfigError, match="holds no model config"):
        train(config, finetune="one", use_pretrain_script=True)


@pytest.mark.parametrize("option", ["restart", "init_model", "finetune"])
def test_a_checkpoint_cannot_name_code_to_run(one, option):
    rewrite("one.np", config__backbone={"factory": "os:mkdir", "args": {"path": "ran"}})
    with pytest.raises(ConfigError, match="may not choose the code that runs"):
        train(single(), use_pretrain_script=True, **{option: "one"})
    train(single(numb_steps=4), **{option: "one"})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"model": {"a": 1}}, "malformed"),
        ({"trainer": 1}, "malformed"),
        ({"trainer": {"seed": 1}}, "malformed"),
    ],
)
def test_a_checkpoint_that_cannot_be_used(one, changes, message):
    rewrite("one.np", **changes)
    with pytest.raises(ConfigError, match=message):
        train(single(), restart="one")


def test_labels_are_matched_by_name(capsys):
    old = rankguard.load(train(single(model__type_map=["H", "O"])))["model"]["Default"]["head"]["matrix"]
    config = single(model__type_map=["C", "H"], **STILL)
    fresh = rankguard.load(train(config))["model"]["Default"]["head"]["matrix"]
    with pytest.raises(ConfigError, match=r"hooks.label_axis: is needed"):
        train(config, finetune="model.ckpt")
    with pytest.raises(ConfigError, match="another type_map"):
        train(config, init_model="model.ckpt")
    config = changed(config, hooks={"label_axis": lambda role, path: 1 if (role, path) == ("head", "matrix") else None})
    new = rankguard.load(train(config, finetune="model.ckpt"))["model"]["Default"]["head"]["matrix"]
    assert np.array_equal(new, np.stack([fresh[:, 0], old[:, 0]], axis=1))
    assert "new labels (C) start fresh" in capsys.readouterr().out
