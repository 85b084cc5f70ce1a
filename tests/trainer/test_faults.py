"""Real jobs of three ranks: a fault or a stop leaves no trace in the results."""

import json
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import fake_nccl
import numpy as np
import pytest
import torch
from configs import SUFFIX, all_features, changed, part, single
from launching import json_lines, torchrun, wait_for
from outputs import names, results, steps

import rankguard
from rankguard.trainer import torch_gradients, train
from rankguard.trainer.trees import leaves_of

ALL = ["numpy", "torch", pytest.param("jax", marks=pytest.mark.jax)]
EVERYWHERE = [
    ("exit", 0, "join", None),
    ("exit", 0, "display", 1),
    ("exit", 1, "step", 3),
    ("exit", 0, "evaluate", 6),
    ("exit", 0, "update", 8),
    ("exit", 0, "best", 9),
    ("exit", 0, "save", 12),
    ("device", 0, "evaluate", 15),
    ("exit", 2, "update", 16),
    ("user", 0, "save", 20),
    ("exit", 0, "save", 24),
]


@pytest.fixture
def clean(start_trainer):
    def run(config, kind="numpy"):
        done = start_trainer("clean", config, kind=kind).wait().assert_finished()
        assert (done.blamed(), done.warnings()) == ([], [])
        return results(done.folder / "out")

    return run


@pytest.mark.parametrize("kind", ALL)
def test_faults_in_every_kind_of_work(start_trainer, clean, kind):
    run = start_trainer("faulty", all_features(kind), kind=kind, faults=EVERYWHERE).wait().assert_finished()
    assert results(run.folder / "out") == clean(all_features(kind), kind)
    assert run.blamed() == [fault[:2] for fault in EVERYWHERE]
    assert steps(run.folder / "out/lcurve.out") == [1, *range(2, 25, 2)]
    assert {entry["rank"] for what in ("evaluate", "write") for entry in run.traced(what)} == {0}
    assert len({(entry["step"], entry["task"]) for entry in run.traced("task")}) == 24
    assert len({(entry["step"], entry["rank"]) for entry in run.traced("task")}) == 3 * 24
    first = [event["pid"] for event in run.events("worker_started")[:3]]  # the first fault is in their set-up
    assert {count for pid, count in set_ups(run).items() if pid not in first} == {1}


@pytest.mark.long
@pytest.mark.nccl
def test_under_nccl_a_replacement_gets_its_large_tensors_over_the_group(start_trainer):
    wide = {"backbone": part("torch_models:head", 4, 6000), "head": part("torch_models:head", 6000, 2)}
    config = single("torch") | {"model": wide}
    on_nccl = {"kind": "torch", "TEST_WATCH_REPAIR": "1", "nccl": fake_nccl.variables()}
    unbroken = start_trainer("clean", config, **on_nccl).wait().assert_finished()
    run = start_trainer("faulty", config, faults=[("exit", 1, "step", 3)], **on_nccl).wait().assert_finished()
    assert results(run.folder / "out") == results(unbroken.folder / "out")
    assert run.traced("received")[0]["peers"] == [0, 2]
    assert not run.traced("received through the host")


def set_ups(run):
    """How many each process has made."""
    return Counter(entry["pid"] for entry in run.traced("join"))


def samples_read(run, rank):
    return [entry["index"] for entry in run.traced("sample") if entry["rank"] == rank]


@pytest.mark.long
@pytest.mark.ci
def test_a_healthy_rank_sets_up_once_and_reads_no_batch_twice(start_trainer):
    source = {"factory": "faulty_backend:with_sampler"}
    config = all_features("torch", **{f"training__data_dict__{task}__training_data": source for task in "ab"})
    faults = [
        *(("exit", 1, "step", 1), ("user", 1, "step", 4), ("exit", 0, "step", 7), ("device", 1, "update", 10)),
        *(("communication", 0, "step", 13), ("exit", 0, "save", 16), ("exit", 1, "step", 19)),
    ]
    run = start_trainer("faulty", config, kind="torch", faults=faults).wait().assert_finished()
    clean = start_trainer("clean", config, kind="torch").wait().assert_finished()
    assert (run.blamed(), run.warnings()) == ([fault[:2] for fault in faults], [])
    assert results(run.folder / "out") == results(clean.folder / "out")
    assert list(set_ups(run).values()) == [1] * 7
    assert samples_read(run, 2) == samples_read(clean, 2)


@pytest.mark.long
def test_a_replacement_in_the_first_step_of_a_restart_sets_up_alone(start_trainer):
    config = all_features("torch")
    whole = start_trainer("job", config, kind="torch").wait().assert_finished()
    expected = results(whole.folder / "out")
    (whole.folder / "trace.jsonl").unlink()
    run = start_trainer("job", config, "--restart=out/model.ckpt-20.pt", kind="torch", faults=[("exit", 1, "step", 21)])
    run.wait().assert_finished()
    assert run.blamed() == [("exit", 1)]
    assert list(set_ups(run).values()) == [1] * 4
    assert results(run.folder / "out") == expected


@pytest.mark.parametrize("kind", ["numpy", pytest.param("torch", marks=pytest.mark.long)])
def test_rank_0_dies_at_one_file_operation_after_another(start_trainer, clean, kind):
    config = all_features(kind, disp_freq=1, validating__validation_freq=1, save_freq=1, numb_steps=12)
    run = (
        start_trainer("faulty", config, "--max_restarts=99", kind=kind, TEST_FILE_OPERATIONS="80")
        .wait()
        .assert_finished()
    )
    assert len(run.blamed()) > 25
    assert set(run.blamed()) == {("exit", 0)}
    assert results(run.folder / "out") == clean(config, kind)


@pytest.mark.parametrize("snapshots", ["7", "100"])
def test_steps_that_are_done_again_after_a_roll_back(start_trainer, clean, snapshots):
    faults = [("nan", 1, "nan", 20)] * 2
    run = (
        start_trainer("faulty", all_features(), f"--snapshot_every={snapshots}", faults=faults).wait().assert_finished()
    )
    assert run.recoveries()[-1] == ("snapshot", 14 if snapshots == "7" else 0)
    assert results(run.folder / "out") == clean(all_features())


@pytest.mark.parametrize("kind", ["torch", pytest.param("jax", marks=pytest.mark.jax)])
def test_three_ranks_train_as_one_does_with_their_batches_together(start_trainer, kind, monkeypatch):
    backbone = "torch_models:Experts" if kind == "torch" else "jax_models:head"
    config = single(kind, numb_steps=12, model__backbone__factory=backbone, accumulation_steps=2)
    run = start_trainer("three", config, kind=kind, faults=[("exit", 1, "step", 5)]).wait().assert_finished()
    monkeypatch.setattr(torch_gradients, "_BUCKET_BYTES", 1)  # so that it is put back
    alone = train(changed(config, training__training_data__batch_size=12))
    read = partial(torch.load, weights_only=True) if kind == "torch" else rankguard.load
    ours, theirs = (leaves_of(read(path)["model"]) for path in (run.folder / alone, alone))
    for path, leaf in theirs.items():
        np.testing.assert_allclose(ours[path], leaf, atol=1e-5)


def test_a_skipped_batch_is_left_behind(start_trainer):
    run = start_trainer("faulty", all_features(), "--max_skipped_batches=1", TEST_BAD_STEP="6").wait().assert_finished()
    assert len(run.events("batch_skipped")) == 1
    assert "the loss is not finite on all ranks alike, in training step 6" in run.console
    positions = rankguard.load(run.folder / "out/model.ckpt.np")["trainer"]["positions"]
    assert sum(taken for _, taken in positions.values()) == 24 * 2 * 3 * 4


def stopped(start_trainer, kind, point, step, *flags):
    run = start_trainer("stopped", all_features(kind), *flags, kind=kind, faults=[("hold", 0, point, step)])
    wait_for((run.folder / "injected_0").exists)
    run.process.send_signal(signal.SIGTERM)
    wait_for(lambda: run.events("requested"))
    (run.folder / "go").touch()
    assert run.wait().code == 75, run.console
    return run


@pytest.mark.parametrize(
    ("kind", "point", "step"),
    [
        pytest.param("numpy", "step", 2, marks=pytest.mark.long),
        pytest.param("numpy", "display", 12, marks=pytest.mark.long),
        ("numpy", "best", 12),
        pytest.param("numpy", "save", 12, marks=pytest.mark.long),
        pytest.param("torch", "step", 7, marks=pytest.mark.long),
        pytest.param("jax", "step", 7, marks=pytest.mark.jax),
    ],
)
def test_a_stop_and_a_restart(start_trainer, clean, kind, point, step):
    run = stopped(start_trainer, kind, point, step)
    (saved,) = run.saved_steps()
    assert step <= saved < 24
    assert (run.folder / f"out/model.ckpt{SUFFIX[kind]}").readlink().name.startswith(f"model.ckpt-{saved}.")
    faults = [("exit", 0, "join", None), ("exit", 0, "step", 23)]  # by then, what it began from is deleted
    (run.folder / "injected_0").unlink()
    start_trainer(
        "stopped", all_features(kind), "--restart", "out/model.ckpt", kind=kind, faults=faults
    ).wait().assert_finished()
    assert results(run.folder / "out") == clean(all_features(kind), kind)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["numpy", pytest.param("jax", marks=pytest.mark.jax)])
def test_a_stop_that_cannot_wait_for_validation(start_trainer, clean, kind):
    run = start_trainer(
        "stopped", all_features(kind), "--shutdown_timeout=12", kind=kind, faults=[("sleep", 0, "evaluate", 3)]
    )
    wait_for((run.folder / "injected_0").exists)
    run.process.send_signal(signal.SIGTERM)
    assert run.wait().code == 75, run.console
    assert f"model.ckpt-3.interim{SUFFIX[kind]}" in names("*", run.folder / "out")
    start_trainer("stopped", all_features(kind), "--restart", "out/model.ckpt", kind=kind).wait().assert_finished()
    assert results(run.folder / "out") == clean(all_features(kind), kind)


@pytest.mark.long
def test_streams_find_their_place_before_the_next_step(start_trainer, clean):
    stream = {f"training__data_dict__{task}__training_data": "faulty_backend:stream" for task in "ab"}
    run = start_trainer("faulty", all_features(**stream), faults=[("exit", 1, "step", 17)]).wait().assert_finished()
    assert results(run.folder / "out") == clean(all_features(**stream))
    own = [entry["what"] for entry in json_lines(run.folder / "trace.jsonl") if entry["pid"] == run.pids()[1]]
    assert own[: own.index("task")].count("load") == 17 * 2 * 3


@pytest.mark.long
def test_the_same_command_resumes_from_the_jobs_own_checkpoint(start_trainer, clean):
    run = stopped(start_trainer, "numpy", "step", 7, "--checkpoint_dir=own")
    other = start_trainer("stopped", all_features(disp_freq=1), "--checkpoint_dir=own").wait()
    assert other.code == 1
    assert "the config has changed since" in other.verdict
    start_trainer("stopped", all_features(), "--checkpoint_dir=own", "--restart=gone").wait().assert_finished()
    assert results(run.folder / "out") == clean(all_features())


def test_a_branch_resumes_in_the_folder_of_another_run(start_trainer):
    first = (
        start_trainer("first", all_features(), "--checkpoint_dir=own", "--checkpoint_every=12").wait().assert_finished()
    )
    other = start_trainer("branch", all_features(seed=77, numb_steps=6)).wait().assert_finished()
    others_best = names("best*", other.folder / "out")
    flags = [f"--resume_from={first.folder}/own/step_00000012", "--init-model=gone"]  # a resumed job needs no start
    branch = start_trainer("branch", all_features(), *flags).wait().assert_finished()
    assert "--init-model is not used" in branch.console
    ours, theirs = (results(run.folder / "out/model.ckpt-24.np") for run in (branch, first))
    assert ours and ours == theirs
    assert others_best and names("*", branch.folder / "out/earlier-best-1") == others_best


@pytest.mark.long
def test_a_job_outlives_its_config(start_trainer, clean):
    run = start_trainer("faulty", all_features(seed=...), faults=[("hold", 1, "step", 5), ("exit", 0, "step", 6)])
    wait_for((run.folder / "injected_0").exists)
    (run.folder / "job.json").unlink()
    (run.folder / "go").touch()
    run.wait().assert_finished()
    seed = json.loads((run.folder / "out.json").read_text())["training"]["seed"]
    assert results(run.folder / "out") == clean(all_features(seed=seed))


@pytest.mark.parametrize(("point", "phase"), [("evaluate", "in evaluating"), ("best", "in saving the best")])
def test_an_error_on_rank_0_ends_all_ranks(start_trainer, point, phase):
    run = start_trainer("faulty", all_features(), faults=[("user", 0, point, 3)] * 2).wait()
    assert (run.code, run.blamed()) == (1, [("user", 0)] * 2)
    assert f"full validation, {phase}, failed at step 3: ValueError: a passing mistake" in run.verdict
    assert max(entry["step"] for entry in run.traced("task")) == 3


@pytest.mark.long
def test_rank_0_is_blamed_if_its_validation_hangs(start_trainer, clean):
    run = (
        start_trainer("faulty", all_features(work_timeout=2), faults=[("sleep", 0, "evaluate", 3)])
        .wait()
        .assert_finished()
    )
    assert run.blamed() == [("hang", 0)]
    assert results(run.folder / "out") == clean(all_features(work_timeout=2))


SCRIPT = """
import os, pathlib, configs, rankguard, torch.distributed as dist
from rankguard.trainer import train
try:
    train(configs.single("torch", validating=configs.full(), validation_data=lambda: iter([configs.points(), None])))
except Exception as error:
    pathlib.Path("rank" + os.environ["RANK"]).write_text(f"{dist.is_initialized()} {type(error).__name__}: {error}")
"""


@pytest.mark.long
def test_under_torchrun_too_an_error_on_rank_0_reaches_every_rank(tmp_path, script, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("helpers")))
    torchrun(tmp_path, 2, script(SCRIPT))
    first, second = (Path(name).read_text() for name in names("rank*"))
    assert first.startswith("False TrainingError: full validation, in evaluating, failed at step 1")
    assert second.startswith("False PeerFailed: rank 0 has failed: TrainingError: full validation")


@pytest.mark.long
def test_a_script_that_calls_train_recovers(launch, script, clean):
    path = script(
        "import configs\nfrom rankguard.trainer import train\n"
        "train(configs.all_features(loss=lambda: configs.errors()))"
    )
    flags = ["--worker_num=3", "--no_preload", "--inject=exit:0:5"]
    run = launch(*flags, path, PYTHONPATH=str(Path(__file__).with_name("helpers"))).assert_finished()
    assert run.blamed() == [("exit", 0)]
    assert results(run.folder / "out") == clean(all_features())
