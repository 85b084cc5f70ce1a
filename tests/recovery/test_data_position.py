"""Resuming on another number of ranks or with another batch size, and --skip_steps."""

import json
import shutil
from collections import defaultdict

import pytest
from launching import JOBS, results_in
from torch.utils.data import DistributedSampler

long = pytest.mark.long


@pytest.fixture
def sampled(launch, tmp_path):
    def run(ranks, *flags, folder="saved", faults=(), **settings):
        flags = [f"--worker_num={ranks}", f"--checkpoint_dir={tmp_path / folder}", *flags]
        return launch(*flags, JOBS / "sampled.py", json.dumps(settings), faults=faults)

    return run


@pytest.fixture
def saved_at(launch, tmp_path):
    """Runs until a rank dies in that step, which leaves a checkpoint."""

    def run(step, ranks, *flags, **settings):
        flags = [f"--worker_num={ranks}", f"--checkpoint_dir={tmp_path / 'saved'}", *flags]
        faults = [("exit", 0, "top", step)]
        if ranks == 1:
            flags.append("--snapshot_every=1")
        done = launch(*flags, JOBS / "sampled.py", json.dumps(settings), faults=faults, RANKGUARD_MODES="TTP:1")
        assert (done.code, done.saved_steps()) == (75, [step]), done.console
        return {number: samples for number, samples in steps_of(done).items() if number < step}

    return run


def steps_of(run):
    """Each step's samples. One that is done again must have the same."""
    own = {}
    steps = defaultdict(list)
    for entry in run.traced("step"):
        assert own.setdefault((entry["step"], entry["rank"]), entry["samples"]) == entry["samples"]
    for (step, _), samples in own.items():
        steps[step] += samples
    return {step: sorted(samples) for step, samples in sorted(steps.items())}


def samples_in(steps):
    return sorted(sample for samples in steps.values() for sample in samples)


def order_of(epoch, samples):
    sampler = DistributedSampler(range(samples), 1, 0)
    sampler.set_epoch(epoch)
    return list(sampler)


def said(run, words):
    return sum(words in warning for warning in run.warnings())


def files_in(folder):
    return {path: path.read_bytes() for path in folder.glob("step_*/*") if path.is_file()}


def test_with_the_same_global_batch_each_step_has_the_samples_of_an_unbroken_run(saved_at, sampled):
    settings = {"samples": 240, "total_steps": 40}
    steps = saved_at(30, 2, batch=3, **settings)
    faults = [("exit", 1, "top", 30), ("exit", 0, "top", 34)]
    run = sampled(3, batch=2, faults=faults, **settings).assert_finished()
    order = order_of(0, 240)
    assert steps | steps_of(run) == {step: sorted(order[6 * step :][:6]) for step in range(40)}
    assert min(steps_of(run)) == 30
    assert said(run, "epoch 0 continues on 3 ranks instead of 2, after 180 of its 240 samples") == 1


@pytest.mark.parametrize(("ranks", "batch"), [(3, 2), pytest.param(2, 3, marks=long)])
def test_a_checkpoint_that_has_only_a_count_of_batches_goes_on(sampled, tmp_path, ranks, batch):
    """The fixture is the checkpoint of the test above, as release 5fd433c wrote it."""
    shutil.copytree(JOBS.with_name("fixtures") / "batch_count_v1", tmp_path / "saved")
    run = sampled(ranks, batch=batch, samples=240, total_steps=40).assert_finished()
    order = order_of(0, 240)
    assert steps_of(run) == {step: sorted(order[6 * step :][:6]) for step in range(30, 40)}


@long
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["plain", "workers"])
def test_no_sample_is_dropped_or_repeated_and_a_fault_leaves_no_trace(saved_at, sampled, tmp_path, options):
    settings = {"samples": 66, "epochs": 2, "options": options}
    steps = saved_at(2, 2, batch=4, **settings)
    steps |= saved_at(3, 1, batch=3, per_step=2, **settings)
    shutil.copytree(tmp_path / "saved", tmp_path / "copy", symlinks=True)
    faults = [("exit", 1, "resume", None), ("exit", 2, "top", 3), ("exit", 0, "top", 6), ("exit", 0, "top", 13)]
    run = sampled(3, "--max_restarts=9", faults=faults, **settings).assert_finished()
    assert samples_in(steps | steps_of(run)) == sorted(2 * list(range(66)))
    assert steps_of(run)[11] == sorted(order_of(1, 66)[:6])
    unbroken = sampled(3, folder="copy", **settings).assert_finished()
    assert results_in(run.folder, "sampled") == results_in(unbroken.folder, "sampled")


@long
def test_another_batch_size_on_the_same_ranks(saved_at, sampled):
    steps = saved_at(5, 2, batch=2)
    run = sampled(2, batch=3, faults=[("exit", 1, "top", 7)]).assert_finished()
    assert samples_in(steps | steps_of(run)) == list(range(48))


@pytest.mark.parametrize("loader", ["stream", pytest.param("item", marks=long)])
def test_a_loader_that_cannot_go_on_is_refused_until_the_epoch_may_start_again(saved_at, sampled, tmp_path, loader):
    saved_at(3, 2, loader=loader, samples=16)
    before = files_in(tmp_path / "saved")
    run = sampled(1, loader=loader, samples=16)
    assert (run.code, run.traced("step"), run.recoveries()) == (1, [], [])
    assert "on 1 rank instead of 2" in run.verdict and "add --restart_epoch" in run.verdict
    assert files_in(tmp_path / "saved") == before
    run = sampled(1, "--restart_epoch", loader=loader, samples=16).assert_finished()
    assert steps_of(run)[3] == ([0, 1] if loader == "stream" else [0])
    assert said(run, "the epoch starts again (--restart_epoch)") == 1


@long
@pytest.mark.parametrize(
    "settings",
    [
        {"loader": "steps", "samples": 12},
        {"samples": 24, "epochs": 2},
        {"per_step": 2, "epochs": 2, "options": {"num_workers": 2}},
    ],
    ids=["steps", "batches", "workers"],
)
def test_skipped_steps_give_the_bits_of_a_script_that_continues(saved_at, sampled, settings):
    expected = results_in(sampled(2, folder="other", skip=[4, 9], **settings).assert_finished().folder, "sampled")
    faults = [("exit", 1, "top", 3), ("exit", 0, "every", 6), ("exit", 1, "top", 9)]
    flags = ["--skip_steps=4:9", "--checkpoint_every=7", "--checkpoint_keep=9"]
    run = sampled(2, *flags, "--max_restarts=9", faults=faults, **settings).assert_finished()
    assert results_in(run.folder, "sampled") == expected
    assert list(steps_of(run)) == [0, 1, 2, 3, 9, 10, 11] and len(run.blamed()) == 3


def test_a_job_resumes_inside_the_steps_that_it_skips(sampled, tmp_path):
    expected = results_in(sampled(2, folder="other", skip=[4, 9]).assert_finished().folder, "sampled")
    flags = ["--skip_steps=4:9", "--skip_steps=50:60"]
    run = sampled(2, *flags, "--checkpoint_every=7", faults=[("exit", 0, "every", 6)]).assert_finished()
    assert results_in(run.folder, "sampled") == expected
    assert said(run, "--skip_steps=4:9 skips steps 4 to 8") == said(run, "50:60 skipped nothing from step 50 on") == 1
    shutil.copytree(tmp_path / "saved/step_00000007", tmp_path / "inside/step_00000007")
    run = sampled(2, *flags, folder="inside").assert_finished()
    assert results_in(run.folder, "sampled") == expected
    assert list(steps_of(run)) == [9, 10, 11] and said(run, "skips steps 7 to 8") == 1
