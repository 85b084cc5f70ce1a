"""Real jobs that restart on another number of ranks, or pass over steps."""

import json

import pytest
from configs import changed, single
from outputs import steps

import rankguard
from rankguard.trainer import train


def config_of(factory, **changes):
    data = {"factory": f"faulty_backend:{factory}"}
    return single(numb_steps=6, save_freq=2, disp_freq=1, training_data=data, **changes)


def loaded(run):
    return sorted(entry["index"] for entry in run.traced("sample"))


def test_a_distributed_sampler_goes_on_with_other_ranks(start_trainer):
    whole = start_trainer("job", config_of("with_sampler"), "--worker_num=2").wait().assert_finished()
    assert loaded(whole) == list(range(36))
    for path in whole.folder.glob("trace*"):
        path.unlink()
    run = start_trainer("job", config_of("with_sampler"), "--restart=model.ckpt-2", faults=[("exit", 1, "update", 6)])
    run.wait().assert_finished()
    weights = rankguard.load(run.folder / "model.ckpt.np")["model"]
    assert (run.blamed(), run.warnings()) == ([("exit", 1)], [])
    assert len(set(loaded(run))) == 24
    unbroken = start_trainer("unbroken", config_of("with_sampler")).wait().assert_finished()
    expected = rankguard.load(unbroken.folder / "model.ckpt.np")["model"]
    assert weights["Default"]["head"]["matrix"] == pytest.approx(expected["Default"]["head"]["matrix"], abs=1e-6)


def test_a_share_that_the_factory_cuts_is_refused_until_the_pass_may_start_again(start_trainer):
    start_trainer("job", config_of("own_share"), "--worker_num=2").wait().assert_finished()
    run = start_trainer("job", config_of("own_share"), "--restart=model.ckpt-2").wait()
    assert run.code == 1 and "add --restart_epoch" in run.verdict
    assert steps(run.folder / "lcurve.out") == [1, 2, 3, 4, 5, 6]
    run = (
        start_trainer("job", config_of("own_share"), "--restart=model.ckpt-2", "--restart_epoch")
        .wait()
        .assert_finished()
    )
    assert any("the epoch starts again" in warning for warning in run.warnings())
    assert rankguard.load(run.folder / "model.ckpt.np")["trainer"]["positions"] == {"Default": (0, 4)}


@pytest.mark.parametrize(
    ("flags", "trained"),
    [(["--skip_steps=0:2"], [3, 4, 5, 6]), (["--skip_steps=3:5", "--restart=model.ckpt-2"], [3, 6])],
    ids=["from the start", "after a restart"],
)
def test_skipped_steps_use_their_batches_up(start_trainer, tmp_path, monkeypatch, flags, trained):
    config = single(numb_steps=6, save_freq=1, disp_freq=1)
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    train(changed(config, numb_steps=2))
    before = 2 * 4 if len(flags) > 1 else 0  # the samples that the restart's checkpoint had taken
    run = start_trainer("job", config, *flags).wait().assert_finished()
    assert sorted({entry["step"] for entry in run.traced("task")}) == trained
    positions = rankguard.load("model.ckpt.np")["trainer"]["positions"]
    assert positions == {"Default": (0, before + (6 - before // 4) * 3 * 4)}


def test_the_stored_form_of_the_trainers_state():
    stored = rankguard.load(train(single()))["trainer"]
    keys = ["seed", "run", "optimizer", "settled", "drawn", "positions", "divisions", "last", "metric", "ranking"]
    assert list(stored) == keys
    division = json.loads(stored["divisions"]["Default"])
    assert division.pop("batching")["batch_size"] == 0
    assert division == {"ranks": 1, "is_own": False, "take": 4, "changed_in": -1, "earlier": []}
