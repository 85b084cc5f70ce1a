"""Checkpoints, full validation and the best ones, over the numpy backend."""

import math
from pathlib import Path

import numpy as np
import pytest
from configs import all_features, changed, full, multiple, points, single
from numpy_backend import NumpyBackend
from outputs import header, names, results, rows, steps

import rankguard
from rankguard.trainer import ConfigError, TrainingError, train
from rankguard.trainer.checkpoints.retention import BestCheckpoints, NumberedCheckpoints
from rankguard.trainer.config import schedule
from rankguard.trainer.config.validation import validate
from rankguard.trainer.loop.tables import significant


def scored(*values, **changes):
    """Full validation gives these values at steps 1, 2 and so on."""

    class Scored(NumpyBackend):
        def evaluate(self, task, batch):
            return {"loss": values[self.plan.first_step + self.job.step - 1], "Other": 1}

    config = single(backend=Scored, numb_steps=len(values), disp_training=False, validating=full(max_best_ckpt=2))
    return changed(config, **changes)


@pytest.mark.parametrize(("last", "period", "saved"), [(3, 2, [2, 3]), (4, 2, [2, 4]), (3, 0, [3]), (0, 1, [])])
def test_when_a_checkpoint_is_saved(last, period, saved, capsys):
    train(single(numb_steps=last, save_freq=period))
    assert names("model.ckpt-*") == [f"model.ckpt-{step}.np" for step in saved]
    assert capsys.readouterr().out.count("saved") == len(saved)


def test_a_restart_with_no_step_left_saves_nothing(capsys):
    train(single())
    capsys.readouterr()
    train(single(), restart="model.ckpt")
    assert "saved" not in capsys.readouterr().out


def test_the_link_the_pointer_and_retention():
    link = train(single(numb_steps=2, save_ckpt="ckpts/m", max_ckpt_keep=1, save_freq=1))
    assert names("*", "ckpts") == ["m-2.np", "m.np"]
    assert (link, link.readlink()) == (Path("ckpts/m.np"), Path("m-2.np"))
    assert Path("checkpoint").read_text() == "ckpts/m.np"
    saved = rankguard.load(link)
    assert (saved["step"], saved["config"]["head"]["args"]) == (2, {"rows": 6, "columns": 2})


def test_a_folder_with_the_pointers_name_is_left_alone():
    train(single(save_ckpt="checkpoint/m", save_freq=2))
    assert names("*", "checkpoint") == ["m-2.np", "m-3.np", "m.np"]


def writes_file(text):
    return lambda path: path.write_text(text)


def writes_folder(text):
    return lambda path: (path.mkdir(), (path / "manifest.json").write_text(text))


@pytest.mark.parametrize("before", [lambda link: link.symlink_to("gone"), writes_file(""), writes_folder("")])
def test_the_link_replaces_what_has_its_name(before):
    before(Path("m.pt"))
    NumberedCheckpoints(Path("m"), ".pt", 5).save(1, writes_file("new"))
    assert (Path("m.pt").readlink(), Path("m.pt").read_text()) == (Path("m-1.pt"), "new")


@pytest.mark.parametrize("writes", [writes_file, writes_folder])
def test_a_step_is_replaced_only_by_a_whole_checkpoint(writes):
    def fails(path):
        writes("half")(path)
        raise OSError("full")

    series = NumberedCheckpoints(Path("out/m"), ".x", 1)
    series.save(1, writes("first"))
    before = results()
    with pytest.raises(OSError, match="full"):
        series.save(1, fails)
    assert results() == before
    series.save(1, writes("second"))
    assert results().keys() == before.keys()
    assert results() != before


@pytest.mark.parametrize(("keep", "kept"), [(2, [3, 10, 100]), (0, [3, 9, 10, 100]), (4, [3, 9, 10, 100])])
def test_retention_keeps_the_highest_steps_and_the_newest(keep, kept):
    others = ["m[1]-old.pt", "m[1]-2.pt.bak", "m1-1.pt", "other-m[1]-1.pt", "m[1]-2.jax"]
    for name in [*others, "m[1]-9.pt", "m[1]-10.pt", "m[1]-100.pt"]:
        Path(name).touch()
    Path("m[1]-1.pt").symlink_to("m1-1.pt")
    NumberedCheckpoints(Path("m[1]"), ".pt", keep).save(3, writes_file(""))
    assert set(names("*")) == {*others, "m[1]-1.pt", "m[1].pt", "checkpoint", *(f"m[1]-{step}.pt" for step in kept)}


@pytest.mark.parametrize("periodic", [True, False])
def test_nothing_is_pruned_until_its_successor_has_been_read_back(periodic):
    class Losing(NumpyBackend):
        @classmethod
        def write(cls, path, checkpoint):
            super().write(path, checkpoint)
            if checkpoint["step"] == 2:
                (path / "rank_0.safetensors").write_bytes(b"")

        def evaluate(self, task, batch):
            return {"loss": -self.job.step}

    kept = {"save_freq": 1, "max_ckpt_keep": 1} if periodic else {"validating": full(max_best_ckpt=1)}
    with pytest.raises((TrainingError, rankguard.CheckpointError), match="has 0 bytes"):
        train(single(backend=Losing, disp_training=False, **kept))
    (name,) = names("*ckpt-*")
    assert name == ("model.ckpt-1.np" if periodic else "best.ckpt-1.t-1.np")
    assert rankguard.load(name)["step"] == 1


def test_weights_with_nan_displace_nothing():
    class WritesNan(NumpyBackend):
        def apply(self):
            self.matrices["model.head"] *= math.nan if self.job.step == 1 else 1

    with pytest.raises(rankguard.ResultError, match=r"Default\.head\.matrix holds NaN at step 2"):
        train(single(backend=WritesNan, save_freq=1, max_ckpt_keep=1))
    assert rankguard.load("model.ckpt.np")["step"] == 1


@pytest.mark.parametrize(
    ("start", "period", "expected"),
    [(0.29, 40, [29, 69]), (0, 50, [50, 100]), (1, 1, []), (98.5, 1, [98, 99, 100]), (101, 1, []), (2, 90, [2, 92])],
)
def test_when_full_validation_runs(start, period, expected):
    config = validate(single(numb_steps=100, validating=full(full_val_start=start, validation_freq=period)))
    assert [step for step in range(1, 101) if schedule.validates(config, step)] == expected


def test_full_validation_weighs_every_sample_alike():
    train(single(numb_steps=1, validating=full(validation_metric="ABS")))
    weights = rankguard.load("model.ckpt.np")["model"]["Default"]
    inputs, targets = points(10, seed=9)
    error = inputs @ weights["backbone"]["matrix"] @ weights["head"]["matrix"] - targets
    assert list(map(float, rows("val.log")[0])) == pytest.approx([1, (error**2).mean(), abs(error).mean()], rel=1e-4)
    assert "(abs = " in Path("val.log").read_text()


@pytest.mark.parametrize(("metric", "column"), [("loss", -1), ("abs_B", 4)])
def test_full_validation_of_several_tasks(metric, column):
    config = multiple(tasks="abc", training__data_dict__c__validation_data=...)
    train(changed(config, numb_steps=1, validating=full(validation_metric=metric)))
    overall = ["loss"] if metric == "loss" else []
    assert header("val.log") == ["loss_a", "abs_a", "loss_b", "abs_b", *overall]
    (row,) = rows("val.log")
    assert Path("val.log").read_text().endswith(f"= {row[column]})\n")
    if metric == "loss":
        assert float(row[-1]) == pytest.approx((float(row[1]) + float(row[3])) / 2, rel=1e-4)


def test_an_unknown_metric_is_refused_before_step_1():
    with pytest.raises(ConfigError, match=r"validation_metric: no loss gives 'los'; did you mean 'loss'\?"):
        train(multiple(validating=full(validation_metric="los", full_val_start=2)))
    assert names("lcurve*") == []


def test_a_metric_that_is_nan_is_an_error():
    with pytest.raises(TrainingError, match="in evaluating, failed at step 2: loss is NaN"):
        train(scored(1, math.nan, 1))


def test_the_best_are_ranked_and_the_log_has_its_form():
    train(scored(3, 1, 2, 1, 123456.7, validating__save_best_dir="a/b"))
    assert names("*", "a/b") == ["best.ckpt-2.t-1.np", "best.ckpt-4.t-2.np"]
    assert rankguard.load("a/b/best.ckpt-2.t-1.np")["step"] == 2
    lines = Path("val.log").read_text().splitlines()
    assert lines[0] == "# step          loss                Other       "
    assert lines[1].startswith("# ")
    assert lines[2] == "   1           3.0000               1.0000      "
    assert lines[3::2] == [
        "# saved best checkpoint: a/b/best.ckpt-1.t-1.np (loss = 3.0000)",
        "# saved best checkpoint: a/b/best.ckpt-2.t-1.np (loss = 1.0000)",
        "# saved best checkpoint: a/b/best.ckpt-3.t-2.np (loss = 2.0000)",
        "# saved best checkpoint: a/b/best.ckpt-4.t-2.np (loss = 1.0000)",
    ]
    assert lines[-1].split() == ["5", "1.2346e+05", "1.0000"]


def test_five_significant_digits():
    values = (0, math.nan, math.inf, -math.inf, 0.00123456, -12345.6, 9.99999)
    assert list(map(significant, values)) == ["0", "nan", "inf", "-inf", "0.0012346", "-12346", "10.000"]


def test_ranking_without_saving():
    train(scored(2, 1, validating__save_best=False))
    assert (names("best*"), steps("val.log")) == ([], [1, 2])
    assert rankguard.load("model.ckpt.np")["trainer"]["ranking"] == [(2, 1), (1, 2)]


@pytest.mark.parametrize("writes", [writes_file, writes_folder])
def test_the_best_are_renamed_and_deleted_and_links_are_left(writes):
    best = BestCheckpoints(Path(), ".x")
    Path("best.ckpt-9.t-1.x").symlink_to("elsewhere")
    for step, ranked in ((1, [1]), (2, [2, 1]), (3, [3, 2])):
        best.save(step, ranked, writes(str(step)))
        best.arrange(ranked)
    assert names("*") == ["best.ckpt-2.t-2.x", "best.ckpt-3.t-1.x", "best.ckpt-9.t-1.x"]


def test_a_restart_restores_the_ranking_and_tidies():
    config = scored(2, 3, 1, 9, save_freq=2)
    train(config)
    assert names("best*") == ["best.ckpt-1.t-2.np", "best.ckpt-3.t-1.np"]
    train(scored(2, 3, 5, 2.5, save_freq=2), restart="model.ckpt-2")
    assert names("best*") == ["best.ckpt-1.t-1.np", "best.ckpt-4.t-2.np"]
    assert steps("val.log") == [1, 2, 3, 4]
    assert Path("val.log").read_text().count("# step") == 1


@pytest.mark.parametrize("options", [{}, {"restart": "model.ckpt"}], ids=["a new run", "another metric"])
def test_earlier_best_checkpoints_are_moved_aside(options, capsys):
    train(scored(2, 1))
    train(scored(1, 1, 1, validating__validation_metric="other", validating__max_best_ckpt=1), **options)
    assert names("*", "earlier-best-1") == ["best.ckpt-1.t-2.np", "best.ckpt-2.t-1.np"]
    assert names("best*") == [f"best.ckpt-{3 if options else 1}.t-1.np"]
    assert "are now in earlier-best-1" in capsys.readouterr().out
    assert steps("val.log") == [1, 2, 3]


def test_a_new_run_keeps_what_a_stopped_one_has_saved(capsys):
    Path("model.ckpt-7.interim.np").write_text("seven")
    train(single())
    assert Path("kept-1/model.ckpt-7.interim.np").read_text() == "seven"
    assert "without --restart" in capsys.readouterr().out


def test_a_restart_keeps_the_best_of_another_run():
    train(scored(5, 4, save_ckpt="a"))
    train(scored(3, 2, 1, save_ckpt="b"))
    train(scored(5, 4, 9, save_ckpt="a"), restart="a")
    assert names("*", "earlier-best-2") == ["best.ckpt-2.t-2.np", "best.ckpt-3.t-1.np"]


@pytest.mark.parametrize(
    ("phase", "owner", "method"),
    [
        ("evaluating", "loop.evaluation.Evaluation", "full"),
        ("saving the best", "checkpoints.retention.BestCheckpoints", "save"),
        ("writing its log", "loop.tables.ValidationLog", "write"),
    ],
)
def test_a_failure_names_its_phase_and_chains_its_cause(phase, owner, method, monkeypatch):
    def fail(*_, limit=None):
        return {"loss": 1} if limit else 1 / 0

    monkeypatch.setattr(f"rankguard.trainer.{owner}.{method}", fail)
    with pytest.raises(TrainingError, match=f"full validation, in {phase}, failed at step 1") as caught:
        train(single(validating=full()))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("source", ["model.ckpt-20", "best.ckpt-21.t-2.np", "best.ckpt-24.t-1.np"])
def test_a_restart_from_any_checkpoint_ends_in_the_same_files(source):
    config = all_features(learning_rate={"start_lr": 0.005})
    train(config)
    expected = results()
    train(changed(config, seed=...), restart=f"out/{source}")
    assert results() == expected


def test_a_checkpoint_of_format_1_goes_on():
    path = Path(__file__).parents[1] / "fixtures/trainer_v1/model.ckpt-4.np"
    train(all_features(numb_steps=8), restart=path)
    resumed = rankguard.load("out/model.ckpt.np")
    train(all_features(numb_steps=8))
    whole = rankguard.load("out/model.ckpt.np")
    np.testing.assert_allclose(resumed["model"]["b"]["head"]["matrix"], whole["model"]["b"]["head"]["matrix"])
    assert resumed["trainer"]["positions"] == whole["trainer"]["positions"]
