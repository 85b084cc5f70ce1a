"""Loops with Accelerate and Fabric end in the bits that they have under torchrun without rankguard."""

from collections import Counter

import numpy as np
import pytest
from launching import JOBS, json_lines, results_in, torchrun

SCRIPT = JOBS / "library_loops.py"
long = pytest.mark.long
both_ways = pytest.mark.parametrize("mode", ["protected", "in_loop"])


@pytest.fixture
def train(launch, tmp_path):
    def run_recipe(mode, library, name, *faults, flags=()):
        torchrun(tmp_path, 2, SCRIPT, "plain", f"{library}_recipes", name)
        run = launch("--worker_num=2", *flags, SCRIPT, mode, f"{library}_recipes", name, faults=faults)
        run.assert_finished()
        assert sorted(batches_in(run.folder) ^ batches_in(tmp_path)) == []
        assert len(results_in(tmp_path, name)) == 2
        assert results_in(run.folder, name) == results_in(tmp_path, name), run.console[-6000:]
        assert [event["exact"] for event in run.events("recovered")] == [True] * len(faults)
        return run

    return run_recipe


def batches_in(folder):
    entries = json_lines(folder / "trace.jsonl")
    return {(entry["step"], entry["rank"], entry["digest"]) for entry in entries if entry["what"] == "batch"}


def calls_again(run):
    """How often a process has called the function after its first time."""
    return sum(calls - 1 for calls in Counter(entry["pid"] for entry in run.traced("entered")).values())


@pytest.mark.parametrize("mode", [pytest.param("protected", marks=long), "in_loop"])
def test_accelerate(train, mode):
    faults = [
        ("exit", 1, "backward", 1),
        ("communication", 1, "top", 5),
        ("device", 0, "top", 7),
        ("cut", 0, "evaluation", 8),
        ("exit", 0, "backward", 9),
    ]
    run = train(mode, "accelerate", "tutorial", *faults)
    assert run.warnings() == []
    assert (calls_again(run) == 0) == (mode == "in_loop"), run.console


@long
@both_ways
def test_an_accelerator_that_is_made_outside_the_function(train, mode):
    faults = [("cut", 0, "top", 0), ("exit", 1, "update", 6), ("exit", 0, "evaluation", 101), ("exit", 1, "tail", 14)]
    train(mode, "accelerate", "made_outside", *faults)


@long
@both_ways
def test_a_window_of_batches_in_each_step(train, mode):
    train(
        mode, "accelerate", "windows", ("exit", 1, "backward", 1), ("cut", 0, "backward", 3), ("exit", 0, "backward", 4)
    )


@long
@both_ways
def test_each_kind_of_prepared_loader(train, mode):
    moments = [
        ("cut", 1, "top", 2),
        ("communication", 0, "backward", 4),
        ("device", 1, "top", 5),
        ("exit", None, "backward", 8),
    ]
    faults = [
        (kind, loader % 2 if rank is None else rank, point, 10 * loader + step)
        for loader in range(7)
        for kind, rank, point, step in moments
    ]
    train(mode, "accelerate", "loaders", *faults)


@long
@both_ways
def test_prepared_loaders_that_the_script_iterates(train, mode):
    steps = (0, 3, 5, 7, 12, 17, 19, 24, 27, 30, 33, 36, 39, 42, 45)
    faults = [(("communication", "exit")[step % 2], index % 2, "backward", step) for index, step in enumerate(steps)]
    train(mode, "accelerate", "own_iterators", *faults)


@long
@both_ways
def test_unusual_uses_of_accelerate(train, mode):
    faults = [("communication", 1, "evaluation", 1), ("exit", 0, "top", 3), ("exit", 1, "evaluation", 6)]
    faults += [("exit", 0, "top", 8), ("exit", 1, "top", 12), ("exit", 0, "top", 16)]
    train(mode, "accelerate", "unusual", *faults)


@pytest.mark.parametrize("mode", ["protected", pytest.param("in_loop", marks=long)])
def test_fabric(train, mode):
    faults = [
        ("cut", 0, "backward", 2),
        ("device", 0, "top", 5),
        ("exit", 1, "backward", 7),
        ("communication", 1, "evaluation", 1),
        ("exit", 0, "update", 13),
    ]
    run = train(mode, "fabric", "tutorial", *faults)
    assert run.warnings() == []


@long
@both_ways
def test_fabric_under_its_other_name_and_launched_outside_the_function(train, mode, monkeypatch):
    monkeypatch.setenv("TEST_FABRIC", "lightning_fabric")
    train(mode, "fabric", "launched_outside", ("exit", 0, "top", 0), ("exit", 1, "top", 5), ("exit", 0, "top", 12))


@long
@both_ways
def test_fabric_with_its_scaler_and_the_scripts_own_iterator(train, mode):
    faults = [("exit", 0, "top", 3), ("communication", 1, "backward", 5), ("exit", 1, "top", 7), ("exit", 0, "top", 11)]
    train(mode, "fabric", "own_iterator", *faults)


@long
@both_ways
@pytest.mark.parametrize(("library", "name"), [("fabric", "sharded"), ("fabric", "zero"), ("accelerate", "zero")])
def test_sharded_state(train, mode, library, name):
    faults = [("communication", 1, "backward", 1), ("exit", 0, "top", 5), ("exit", 1, "backward", 7)]
    train(mode, library, name, *faults, flags=["--snapshot_every=1"])


@long
@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_a_checkpoint_from_inside_a_window_of_the_second_epoch(train, launch, tmp_path, library):
    saved = train("protected", library, "tutorial", flags=["--checkpoint_every=7", "--checkpoint_dir=saved"])
    resume = [f"--resume_from={saved.folder / 'saved/step_00000007'}", SCRIPT, "protected", f"{library}_recipes"]
    run = launch("--worker_num=2", *resume, "tutorial").assert_finished()
    assert [event["step"] for event in run.events("resumed")] == [7]
    assert results_in(run.folder, "tutorial") == results_in(tmp_path, "tutorial")

    run = launch("--worker_num=1", *resume, "tutorial")
    if library == "fabric":
        run.assert_finished()
        assert "epoch 1 continues on 1 rank instead of 2, after 8 of its 20 samples" in run.console
    else:
        assert run.code == 1 and "the loader (DataLoaderShard) cannot find its place in epoch 1" in run.console
        run = launch("--worker_num=1", "--restart_epoch", *resume, "tutorial").assert_finished()
        assert [entry["step"] for entry in run.traced("batch")] == list(range(7, 27))


@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        pytest.param("gpt_fabric.py", ["--steps=12"], marks=long),
        pytest.param("lora_accelerate.py", ["--passages=30"], marks=[pytest.mark.ecosystem, pytest.mark.timeout(900)]),
    ],
)
def test_the_example(launch, tmp_path, example, arguments):
    def arrays_in(folder):
        if (adapter := folder / "adapter_model.safetensors").exists():
            return adapter.read_bytes()
        return [array.tobytes() for array in np.load(folder / "rank_0.npz").values()]

    command = [JOBS.parents[1] / "examples" / example, *arguments]
    torchrun(tmp_path, 2, *command, f"--out={tmp_path / 'out'}")
    run = launch("--worker_num=2", "--inject=exit:0:9", *command, "--out=out").assert_finished()
    assert (run.blamed(), run.warnings()) == ([("exit", 0)], [])
    assert arrays_in(run.folder / "out") == arrays_in(tmp_path / "out")
