"""The digest of a config, by which a job's checkpoint accepts or refuses the config that resumes it."""

import json
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest
from configs import all_features, single

import rankguard
import rankguard.trainer.config
from rankguard.trainer.config import digest, schema
from rankguard.trainer.config.config_file import read_config

RELEASE = Path(__file__).parents[1] / "fixtures/release"


@pytest.fixture
def later_digest(monkeypatch):
    """The digest as a later release computes it. Its schema has more keys, in another order, and a new section."""
    source = Path(schema.__file__).read_text()
    edits = {
        "class Factory(Section):\n": 'class Factory(Section):\n    lazy: bool = key(False, about="")\n',
        "class Training(TaskData):\n": (
            'class Training(TaskData):\n    save_freq: Whole\n    pause: int = key(3, about="")\n'
        ),
        "class Config(Section):\n": (
            'class Profiler(Section):\n    steps: int = key(0, about="")\n'
            "class Config(Section):\n    hooks: HookSettings\n"
            '    profiler: Profiler = key(Profiler.model_construct(), about="")\n'
        ),
    }
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    later = ModuleType("later_schema")
    monkeypatch.setitem(sys.modules, later.__name__, later)
    exec(source, vars(later))
    assert next(iter(later.Config.model_fields)) == "hooks"
    monkeypatch.setattr(rankguard.trainer.config, "schema", later)
    function = runpy.run_path(digest.__file__)["digest"]
    return lambda config: function(later.Config.model_validate(config))


def todays_digest(config):
    return digest.digest(schema.Config.model_validate(config))


@pytest.mark.parametrize("name", ["trainer_torch", "trainer_jax"])
def test_the_digest_in_a_checkpoint_of_the_first_release_holds(name, later_digest):
    stored = json.loads(rankguard.load(RELEASE / name)["plan"])["origin"]
    config = read_config(RELEASE / "jobs" / f"{name}.yaml")
    assert todays_digest(config) == stored
    assert later_digest(config) == stored


@pytest.mark.parametrize("name", ["trainer_torch", "trainer_jax"])
def test_the_run_id_in_a_checkpoint_of_the_first_release_holds(name):
    plan = json.loads(rankguard.load(RELEASE / name)["plan"])
    config = schema.Config.model_validate(plan["config"])
    assert digest.digest(config, digest.RUN_SECTIONS) == plan["run"]


@pytest.mark.parametrize("config", [single(), all_features()], ids=["one task", "two tasks"])
def test_keys_that_are_added_or_reordered_later_change_nothing(config, later_digest):
    assert later_digest(config) == todays_digest(config)


def test_an_added_key_counts_once_it_differs_from_its_default(later_digest):
    assert later_digest(single(pause=3) | {"profiler": {}}) == todays_digest(single())
    changes = [single(), single(pause=4), single() | {"profiler": {"steps": 1}}, single(model__head__lazy=True)]
    assert len({later_digest(config) for config in changes}) == len(changes)


def test_a_changed_value_changes_the_digest():
    changes = [single(), single(disp_freq=1), single(optimizer__momentum=0.4), single(model__head__args__rows=7)]
    assert len({todays_digest(config) for config in changes}) == len(changes)
