"""The loop, tasks and display, over the numpy backend."""

import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from configs import changed, full, multiple, points, single
from launching import environment_for
from numpy_backend import NumpyBackend
from outputs import header, names, rows, steps

import rankguard
from rankguard.trainer import Backend, ConfigError, TrainingError, train
from rankguard.trainer.config import schedule
from rankguard.trainer.config.tasks import TaskSampler
from rankguard.trainer.config.validation import validate
from rankguard.trainer.loop.tables import Curve


def recording(fails_in=""):
    calls = []

    class Recording(NumpyBackend):
        def note(self, name, *details):
            calls.append((name, *details))
            if name == fails_in:
                raise KeyError(name)

        def begin(self):
            self.note("begin", self.job.rank, self.job.world_size, self.plan)

        def compute(self, task, batches, rate):
            self.note("train", task, rate, batches)
            return super().compute(task, batches, rate)

        def evaluate(self, task, batch):
            self.note("evaluate", task, batch)
            return super().evaluate(task, batch)

        def end(self):
            self.note("end")

        @classmethod
        def write(cls, path, checkpoint):
            calls.append(("best" if "best" in path.name else "save", checkpoint["step"]))
            super().write(path, checkpoint)

    return Recording, calls


def of(calls, name):
    return [details for called, *details in calls if called == name]


def test_a_whole_run_imports_no_framework(tmp_path):
    code = (
        "import configs, sys, rankguard.trainer as t; t.train(configs.all_features())\n"
        "print({'torch', 'jax'} & set(sys.modules))"
    )
    environment = environment_for(tmp_path, PYTHONPATH=str(Path(__file__).with_name("helpers")))
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).endswith("set()\n")


def test_it_learns():
    train(single(numb_steps=200, disp_freq=200))
    first, last = (float(row[1]) for row in rows())
    assert last < first / 100


def test_a_backend_that_lacks_a_part_is_refused():
    class Half(Backend):
        build = join = weights = load_weights = print

    with pytest.raises(TypeError, match="abstract"):
        Half(None, None, None)
    with pytest.raises(ConfigError, match="lacks the methods apply, compute"):
        train(single(backend=Half))


def test_validation_is_optional_in_a_backend():
    class Bare(NumpyBackend):
        evaluate = Backend.evaluate

    train(single(backend=Bare))
    assert header() == ["loss_trn", "abs_trn", "lr"]


def test_the_order_in_a_step():
    backend, calls = recording()
    train(single(backend=backend, numb_steps=2, save_freq=2, disp_freq=2, validating=full(full_val_start=2)))
    check = ["evaluate"]
    display = ["evaluate"]
    full_pass = ["evaluate"] * 3
    expected = ["begin", *check, "train", *display, "train", *display, *full_pass, "best", "save", "end"]
    assert [name for name, *_ in calls] == expected
    assert calls[0][1:3] == (0, 1)


@pytest.mark.parametrize("place", ["begin", "train"])
def test_the_end_hook_runs_whatever_raises(place):
    backend, calls = recording(fails_in=place)
    with pytest.raises(KeyError, match=place):
        train(single(backend=backend))
    assert calls[-1] == ("end",)


def test_the_end_hook_runs_if_the_curve_cannot_be_opened():
    backend, calls = recording()
    backend.begin = lambda _: Path("lcurve.out").mkdir()
    with pytest.raises(TrainingError, match="opening the files failed at step 0: IsADirectoryError"):
        train(single(backend=backend))
    assert calls == [("end",)]


def test_the_rate_follows_the_jobs_step_through_tasks_and_a_restart():
    backend, calls = recording()
    config = multiple(backend=backend, numb_steps=10, save_freq=4, disp_freq=1)
    train(config)
    train(config, restart="model.ckpt-4")
    rates = [0.05 * (1 - step / 10) for step in range(10)]
    assert [rate for _, rate, _ in of(calls, "train")] == pytest.approx(rates + rates[4:])
    assert [row[-1] for row in rows()] == [f"{rate:.1e}" for rate in rates]


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"type": "constant", "warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"type": "exp", "stop_lr": 1e-4}, [1, 0.1, 0.01, 0.001]),
        ({"type": "exp", "stop_lr": 1e-4, "decay_steps": 2}, [1, 1, 0.01, 0.01]),
        ({"type": "cosine", "warmup_steps": 2, "stop_lr": 0.5}, [0.5, 1, 1, 0.75]),
        ({"type": "linear"}, [1, 0.75, 0.5, 0.25]),
    ],
)
def test_schedules(keys, rates):
    config = validate(single(numb_steps=4, learning_rate={"start_lr": 1, **keys}))
    assert [schedule.learning_rate(config, step) for step in range(4)] == pytest.approx(rates)


def test_one_task_is_named_default():
    backend, calls = recording()
    train(single(backend=backend))
    assert {task for task, *_ in of(calls, "train")} == {"Default"}


@pytest.mark.parametrize(
    ("tasks", "weights", "message"),
    [
        ([], None, "no task"),
        (["a", "a"], None, "'a' is given twice"),
        (["RANDOM"], None, "cannot be named RANDOM"),
        (["a", "b"], {"a": 1}, "'b' has no weight"),
        (["water"], {"water": 1, "watr": 1}, "unknown task 'watr'; did you mean 'water'"),
        (["a", "b"], [1], "need 2 weights, not 1"),
        (["a", "b"], [1, math.nan], "finite"),
        (["a", "b"], [1, math.inf], "finite"),
        (["a", "b"], [2, -1], "from 0 up"),
        (["a", "b"], [0, 0], "all weights are 0"),
    ],
)
def test_bad_tasks(tasks, weights, message):
    with pytest.raises(ValueError, match=message):
        TaskSampler(tasks, weights)


@pytest.mark.parametrize("weights", [{"c": 1, "a": 3, "b": 0}, [1.5e308, 0, 0.5e308]])
def test_draws_follow_the_weights_and_the_seed(weights):
    tasks = TaskSampler(["a", "b", "c"], weights)
    assert list(tasks.probabilities.values()) == pytest.approx([0.75, 0, 0.25])
    draws = [[tasks.draw(seed, step) for step in range(2000)] for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert Counter(draws[0]) == pytest.approx({"a": 1500, "c": 500}, abs=80)
    assert TaskSampler(["a", "b"]).probabilities == {"a": 0.5, "b": 0.5}


class Source(list):
    def __init__(self, **members):
        super().__init__([points(4)] * 2)
        vars(self).update(members)


def with_sources(**sources):
    data = {task: {"training_data": {"factory": make}} for task, make in sources.items()}
    return multiple(tasks=list(sources), data_dict=data)


def test_without_weights_the_size_of_the_data_counts(capsys):
    train(with_sources(a=lambda: Source(dataset_count=7), b=Source, c=lambda: iter(Source())))
    lines = [line for line in capsys.readouterr().out.splitlines() if " data of " in line]
    assert lines == [
        "training data of a: 2 batches, probability 0.7",
        "training data of b: 2 batches, probability 0.2",
        "training data of c: a stream of batches, probability 0.1",
    ]


def test_a_length_that_raises_is_not_hidden():
    class Broken(Source):
        def __len__(self):
            raise TypeError("no index")

    with pytest.raises(TypeError, match="no index"):
        train(with_sources(a=Broken, b=Source))


def test_summaries_of_a_sources_own(capsys):
    told = {"a": lambda: Source(summary=lambda: "plain"), "b": lambda: Source(summary=lambda probability: probability)}
    train(with_sources(**told))
    assert "training data of a: plain\ntraining data of b: 0.5\n" in capsys.readouterr().out
    calls = []
    with pytest.raises(TypeError):
        train(with_sources(a=lambda: Source(summary=lambda probability=1: calls.append(1) + 1)))
    assert calls == [1]


def test_sources_learn_which_labels_the_loss_needs():
    events = []

    class Labelled:
        require_labels = events.append

        def __iter__(self):
            events.append("batch")
            yield points(4)

    def loss(outputs, targets):
        return {"loss": 1.0}

    loss.labels = ("energy", "force")
    train(single(numb_steps=1, loss=lambda: loss, training_data=Labelled, validation_data=Labelled))
    assert events == [["energy", "force"]] * 2 + ["batch"] * 2


@pytest.mark.parametrize(("name", "is_file"), [("a/b/s.h5", True), ("a/s.hdf5", True), ("a/b/stats", False)])
def test_a_stat_file_is_created(name, is_file):
    train(single(stat_file=name))
    assert (Path(name).is_file(), Path(name).is_dir()) == (is_file, not is_file)


@pytest.mark.parametrize(("period", "shown"), [(2, [1, 2]), (1, [1, 2, 3]), (0, [1]), (-1, [1])])
def test_when_a_display_happens(period, shown):
    train(single(disp_freq=period, disp_file="new/folder/curve"))
    assert steps("new/folder/curve") == shown


def test_no_display(capsys):
    train(single(disp_training=False, validating=full()))
    assert not Path("lcurve.out").exists()
    assert "trn" not in capsys.readouterr().out
    assert steps("val.log") == [1, 2, 3]


def test_display_changes_no_batch_and_idle_tasks_keep_their_columns():
    batches = []
    for period in (0, 1):
        backend, calls = recording()
        config = multiple(backend=backend, tasks="abc", numb_steps=12, disp_freq=period, model_prob=[1, 1, 0])
        train(without_validation(config, "c"))
        batches.append(repr(of(calls, "train")))
    assert batches[0] == batches[1]
    assert header()[:4] == ["loss_val_a", "loss_trn_a", "abs_val_a", "abs_trn_a"]
    assert header()[8:] == ["loss_trn_c", "abs_trn_c", "lr"]
    assert {(row[9], len(row)) for row in rows()} == {("nan", 12)}
    for (task, *_), before, now in zip(of(calls, "train")[1:], rows(), rows()[1:], strict=False):
        assert (now[2] == before[2], now[6] == before[6]) == (task != "a", task != "b")


def without_validation(config, task):
    return changed(config, **{f"training__data_dict__{task}__validation_data": ...})


@pytest.mark.parametrize(("count", "used"), [(2, 2), (0, 1), (9, 3)])
def test_display_validates_on_the_mean_of_some_batches(count, used):
    backend, calls = recording()
    loss = lambda: lambda outputs, targets: {"loss": abs(targets).sum()}  # noqa: E731
    train(single(backend=backend, loss=loss, numb_steps=1, training__validation_data__numb_batch=count))
    seen = [abs(batch[1]).sum() for _, batch in of(calls, "evaluate")]
    assert (len(seen), rows()[0][1]) == (used, f"{np.mean(seen):.2e}")


def test_the_lines_of_a_display(capsys):
    train(multiple(numb_steps=1, model_prob=[1, 0]))
    shown = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("step 1")]
    assert [[word for word in line[2:] if word[0].isalpha()] for line in shown[:5]] == [
        ["a_trn:", "abs", "loss", "lr"],
        ["a_val:", "abs", "loss"],
        ["b_trn:", "abs", "nan,", "loss", "nan,", "lr"],
        ["b_val:", "abs", "loss"],
        ["wall", "time", "s,", "s/step,", "left"],
    ]
    train(single(time_training=False))
    assert "left" not in capsys.readouterr().out


def test_nan_in_the_loss_names_the_step_and_elsewhere_is_printed():
    def losses(*values):
        results = iter(values)
        return lambda: lambda *_: next(results)

    fine = {"loss": 1, "other": 1}
    side = {"loss": 1, "other": math.nan}
    bad = {"loss": math.nan}
    with pytest.raises(rankguard.ResultError, match=r"the loss is not finite on rank 0, in training step 2"):
        train(single(loss=losses(side, side, bad)))
    assert rows() == [["1", "1.00e+00", "1.00e+00", "nan", "nan", "5.0e-02"]]
    with pytest.raises(TrainingError, match="validation loss of Default is NaN at step 2"):
        train(single(loss=losses(fine, fine, fine, bad), disp_freq=2))


def test_the_form_of_the_curve():
    Curve(Path("curve")).write(1, 0.1, {"": {"rmse": 1, "mae": 2}}, {"": {"mae": 3, "extra": 4}})
    first, comment, row = Path("curve").read_text().splitlines()
    assert first == "# step       rmse_val    rmse_trn       mae_val     mae_trn   lr      "
    assert comment.startswith("# nan")
    assert row == "      1           nan    1.00e+00      3.00e+00    2.00e+00    1.0e-01"


def test_the_form_of_the_curve_with_several_tasks():
    trained = {"z": {"a_long_name": 1}, "none": {}, "val": {"e": 2, "f": 3}}
    Curve(Path("curve")).write(20, 0.1, trained, {"z": {"a_long_name": 4}})
    first, _, row = Path("curve").read_text().splitlines()
    assert first == "# step    a_long_name_val_z a_long_name_trn_z     e_trn_val     f_trn_val   lr      "
    assert row == "     20      4.00e+00    1.00e+00      2.00e+00      3.00e+00    1.0e-01"


def test_a_restart_continues_the_curve_and_a_new_run_replaces_it():
    config = single(numb_steps=6, disp_freq=1, save_freq=2)
    train(config)
    whole = Path("lcurve.out").read_text()
    Path("lcurve.out").write_text(whole + "      7   1.0")
    train(config, restart="model.ckpt-2")
    assert Path("lcurve.out").read_text() == whole
    Path("lcurve.out").unlink()
    train(config, restart="model.ckpt-4")
    assert Path("lcurve.out").read_text().splitlines() == whole.splitlines()[:2] + whole.splitlines()[-2:]
    train(changed(config, numb_steps=2), init_model="model.ckpt")
    assert steps() == [1, 2]


def test_the_pipeline_and_what_reaches_the_backend(capsys):
    def pre_pass(task, data, model, stat_file):
        assert not Path("new/effective.json").exists()
        assert stat_file.is_dir()
        model["backbone"]["args"]["rows"] = data[0].shape[1]
        return {"mean": np.float32(0.5), "task": task}

    backend, calls = recording()
    config = single(backend=backend, hooks={"pre_pass": pre_pass}, stat_file="stats", model__backbone__args__rows=...)
    train(config, output="new/effective.json")
    text = Path("new/effective.json").read_text()
    plan = calls[0][3]
    assert text.startswith('{\n  "backend"')
    assert json.loads(text)["model"]["backbone"]["args"]["rows"] == 4
    assert json.loads(text)["training"]["save_freq"] == 1000
    assert plan.pre_pass == {"Default": {"mean": 0.5, "task": "Default"}}
    assert "rows" not in config["model"]["backbone"]["args"]
    calls.clear()
    train(single(backend=backend, hooks={"pre_pass": pre_pass}), skip_neighbor_stat=True, init_model="model.ckpt")
    assert (calls[0][3].pre_pass, calls[0][3].request.init_model) == (None, "model.ckpt.np")


def test_the_effective_config_repeats_a_run_that_had_no_seed():
    train(multiple(seed=..., numb_steps=9, disp_freq=1))
    first = Path("lcurve.out").read_text()
    train("out.json")
    assert Path("lcurve.out").read_text() == first
    train(multiple(seed=..., numb_steps=9, disp_freq=1))
    assert Path("lcurve.out").read_text() != first


def test_what_a_backend_does_not_support_is_refused_before_any_work():
    class Narrow(NumpyBackend):
        unsupported = ("model.shared_dict",)

    with pytest.raises(ConfigError, match=r"model.shared_dict: the backend .* does not support it"):
        train(multiple(backend=Narrow))
    assert names("*") == []
    assert train(single(backend=Narrow)).exists()
