"""Config files as users type and save them, and what is refused."""

import json
import math
from pathlib import Path

import pytest
from configs import changed, full, multiple, single
from outputs import names

from rankguard.trainer import ConfigError, train
from rankguard.trainer.config import reference_page
from rankguard.trainer.config.config_file import read_config
from rankguard.trainer.config.schema import Config
from rankguard.trainer.config.validation import validate


def read(data, name="job.yaml"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_config(Path(name))


def test_numbers_and_keys_in_yaml():
    text = "a: [1e-3, 1.e3, .5, -2E+2, 010, 1_000, 1:30, 2026-01-01, '1e-3', .inf, yes, ~, 1e]\n0: x\nno: y"
    values = [0.001, 1000.0, 0.5, -200.0, 10, 1000, "1:30", "2026-01-01", "1e-3", math.inf, True, None, "1e"]
    assert repr(read(text)) == repr({"a": values, "0": "x", "no": "y"})


def test_anchors_and_merges():
    assert read("_base: &base {a: 1, b: 2}\nours: {<<: *base, b: 3}")["ours"] == {"a": 1, "b": 3}


@pytest.mark.parametrize("name", ["job.yaml", "job.JSON"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(name, encoding):
    text = json.dumps({"größe": [1e-9]}, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    assert read(text.encode(encoding), name) == {"größe": [1e-9]}


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.yaml", "t:\n  seed: 1\n  seed: 2", "line 3: the key 'seed' is given twice"),
        ("a.yaml", "0: a\n'0': b", "'0' is given twice"),
        ("a.json", '{"t": {"seed": 1, "seed": 2}}', "'seed' is given twice"),
        ("a.yaml", "a: 1\n b: 2", "cannot be parsed: line 2"),
        ("a.json", '{"a": 1,}', "cannot be parsed: .* line 1"),
        ("a.yaml", "a: 1\n---\nb: 2", "more than one document"),
        ("a.yaml", "a: !!python/object/apply:os.mkdir [ran]", "the tag .* means nothing here"),
        ("a.yaml", "a: é".encode("latin-1"), "save it as UTF-8"),
        ("a.json", '"é"'.encode("latin-1"), "save it as UTF-8"),
        ("a.yaml", "a:\xa01\nb: 2", "no-break spaces"),
        ("a.yaml", "a: &a [*a]", "nested more than 32"),
        pytest.param("a.yaml", BOMB, "more than 100,000 values", id="aliases"),
        pytest.param("a.yaml", "[" * 500_000, "nested more than 32|nesting depth", id="deep yaml"),
        pytest.param("a.json", "[" * 500_000, "nested more than 32", id="deep json"),
        pytest.param("a.yaml", "#" * (2 << 20), "over the limit", id="large"),
    ],
)
def test_bad_files(name, data, message):
    with pytest.raises(ConfigError, match=message):
        read(data, name)


@pytest.mark.parametrize("spelling", ["num_steps", "num_step", "numb_step", "stop_batch"])
def test_other_spellings(spelling):
    config = single(numb_steps=..., _comment="left alone", **{spelling: 1e6})
    config["model"] = {"descriptor": "a:b", "fitting_net": "c:d"}
    config = validate(config)
    assert (config.training.numb_steps, config.model.backbone.factory, config.model.head.factory) == (
        10**6,
        "a:b",
        "c:d",
    )


def test_the_defaults():
    config = validate(single(seed=...))
    assert config.training.model_dump(exclude={"training_data", "validation_data", "numb_steps"}).items() >= {
        "disp_freq": 1000, "disp_file": "lcurve.out", "disp_training": True, "time_training": True,
        "save_freq": 1000, "save_ckpt": "model.ckpt", "max_ckpt_keep": 5, "seed": None,
    }.items()  # fmt: skip
    assert list(config.validating.model_dump().values()) == [False, 5000, 0.5, "loss", True, 1, None, "val.log"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (single(disp_frq=1), r"training: unknown key 'disp_frq'; did you mean 'disp_freq'\?"),
        (single(validation_freq=1), "training: unknown key 'validation_freq'; it belongs in validating"),
        (single(model__head__arg={}), r"model.head: unknown key 'arg'; did you mean 'args'"),
        (single(num_steps=1), "'numb_steps' and 'num_steps' are two names of one key"),
        (single(numb_steps=...), "training.numb_steps: is needed"),
        (single(numb_steps="ten"), "training.numb_steps: should be a whole number, not 'ten'"),
        (single(numb_steps=True), "should be a whole number, not True"),
        (single(numb_steps=1.5), "should be a whole number, not 1.5"),
        (single(save_ckpt="folder/"), "training.save_ckpt: 'folder/' does not end in a file's name"),
        (single(disp_file="job.json"), "training.disp_file: job.json is also the config"),
        (single(disp_file="val.log", validating=full()), "val.log is also training.disp_file"),
        (single(save_ckpt="job.json/m"), "training.save_ckpt: .*job.json is not a folder"),
        (single(backend="pytorch"), r"unknown backend 'pytorch'; did you mean 'torch'\?"),
        (single(loss="configs:erors"), r"loss: .*configs.py has no 'erors'; did you mean 'errors'\?"),
        (single(loss="configs.errors"), "should have the form module:function"),
        (single(loss="no_such:errors"), "loss: no module 'no_such'"),
        (single(loss=...), "loss: is needed"),
        (
            single(model__head__args__column=1),
            r"model.head.args: configs:matrix takes no 'column'; did you mean 'columns'",
        ),
        (single(model__head=...), "model.head: is needed"),
        (single(model__head__trainable=False, model__backbone__trainable=False), "neither its backbone nor its head"),
        (single(training_data=...), "training.training_data: is needed"),
        (single(validation_data=..., validating=full()), "no task has validation_data"),
        (single(validating=full(validation_freq=0)), "validation_freq: should be greater than 0"),
        (single(validating=full(full_val_start=-1)), "full_val_start: should be greater than or equal to 0"),
        (single(validating=full(max_best_ckpt=0)), "max_best_ckpt: should be greater than 0"),
        (single(learning_rate={"type": "exp"}), "type exp needs"),
        (single(learning_rate={"type": "cosin"}), "learning_rate.type: should be .*'cosine'"),
        (single(optimizer={"momentum": 0.9}), "optimizer.momentum: has no effect with type adam"),
        (multiple(model_prob={"a": 1}), "training.model_prob: the task 'b' has no weight"),
        (multiple(model_prob={"a": "x", "b": 1}), "training.model_prob.a: should be a number, not 'x'"),
        (multiple(model_prob=[1, -1]), "training.model_prob: the weight of 'b'"),
        (multiple(tasks=[]), "model.model_dict: there is no task"),
        (multiple(tasks=["a b"]), "cannot head a column"),
        (multiple(training__data_dict__b=...), "training.data_dict.b: is needed"),
        (changed(multiple(), data_dict=multiple(tasks=["a", "bb"])["training"]["data_dict"]), "unknown task 'bb'"),
        (multiple(data_dict=...), "several tasks need both"),
        (multiple(model__model_dict__a__backbone="trnk"), r"model_dict.a.backbone: 'trnk' .* did you mean 'trunk'"),
        (multiple(model__model_dict__a__model_branch_alias=["b"]), "'b' already names 'b'"),
        (multiple(**{f"model__model_dict__{task}__model_branch_alias": ["x"] for task in "ab"}), "already names 'a'"),
        ([], "should be a section of keys"),
    ],
)
def test_bad_configs_name_the_file_and_the_key_and_change_nothing(config, message):
    Path("job.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=f"^job.json: .*{message}"):
        train("job.json")
    assert names("*") == ["job.json"]


def test_the_manual_is_fresh():
    assert (Path(__file__).parents[2] / "docs/trainer-keys.md").read_text() == reference_page.page(), "run make docs"


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run")])
def test_a_url_for_any_file_is_refused(url):
    for name, field in Config.model_fields.items():
        for key in getattr(field.annotation, "model_fields", ()):
            if key.endswith(("_file", "_dir")) or key == "save_ckpt":
                config = single()
                config.setdefault(name, {})[key] = url
                with pytest.raises(ConfigError, match=f"{name}.{key}: .*bucket/run is a URL"):
                    train(config)
    config = multiple()
    config["training"]["data_dict"]["b"]["stat_file"] = url
    with pytest.raises(ConfigError, match=r"training.data_dict.b.stat_file: .* is a URL"):
        train(config)
    for name in ("config", "restart", "init_model", "finetune", "output"):
        with pytest.raises(ConfigError, match=f"{name}: .* is a URL"):
            train(**{"config": single(), name: url})
    assert not list(Path().iterdir())


def test_a_factory_may_be_given_a_url():
    config = single()
    config["training"]["training_data"]["args"] = {"source": "s3://bucket/data"}
    assert validate(config).training.training_data.args == {"source": "s3://bucket/data"}


def test_counts_take_k_and_the_timeout_takes_units():
    config = single()
    config["training"] |= read("numb_steps: 10k\nsave_freq: 2.5K\nwork_timeout: 30m")
    config["validating"] = read("full_val_start: 1k")
    checked = validate(config)
    training = checked.training
    assert (training.numb_steps, training.save_freq, training.work_timeout) == (10_000, 2500, 1800)
    assert checked.validating.full_val_start == 1000
    for key, text in (("numb_steps", "10m"), ("work_timeout", "10k"), ("work_timeout", "0s")):
        with pytest.raises(ConfigError, match=f"training.{key}: "):
            validate(config | {"training": config["training"] | {key: text}})
