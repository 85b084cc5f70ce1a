"""Sharded state: repair from a replica where there is one, else from a snapshot; and loading into another layout."""

import pytest
import torch
from launching import JOBS

import rankguard

long = pytest.mark.long
EVERY_STEP = ["--snapshot_every=1"]
FAULTS = [("exit", 0, "top", 3), ("communication", 2, "vote", 5), ("device", 3, "vote", 7), ("exit", 1, "update", 9)]
BLAMED = [(kind, rank) for kind, rank, _, _ in FAULTS]


@long
@pytest.mark.parametrize("name", [pytest.param("hsdp", marks=pytest.mark.ci), "pipeline", "experts"])
def test_a_shard_with_a_live_replica_loses_no_step(train, name):
    run = train(name, *FAULTS, flags=["--snapshot_every=off"])
    assert run.blamed() == BLAMED
    assert run.recoveries() == [("replica", 3), ("own", 5), ("replica", 7), ("replica", 10)]
    assert run.warnings() == []


@pytest.mark.parametrize(
    "name", ["fsdp", *(pytest.param(n, marks=long) for n in ("zero", "tensor_parallel", "fsdp_over_tensor_parallel"))]
)
def test_a_shard_with_none_loses_at_most_one_step_and_needs_no_disk(train, name):
    run = train(name, *FAULTS, flags=EVERY_STEP)
    assert run.blamed() == BLAMED
    assert [source for source, _ in run.recoveries()] == ["snapshot", "own", "snapshot", "snapshot"]
    assert all(event["steps_lost"] <= 1 for event in run.events("recovered"))
    assert not list(run.folder.glob("logs/checkpoints"))


@long
def test_losing_both_replicas_of_a_shard_goes_back_to_the_snapshot(train):
    run = train("hsdp", ("exit", 1, "top", 7), ("exit", 3, "top", 7), flags=["--snapshot_every=5"])
    assert run.recoveries()[-1] == ("snapshot", 5)


def test_a_model_that_is_neither_wrapped_nor_declared_is_never_given_anothers(launch):
    flags = ["--worker_num=3", "--snapshot_every=100"]
    run = launch(*flags, JOBS / "protected.py", "undeclared", faults=[("exit", 1, "top", 6)])
    assert run.recoveries() == [("snapshot", 0)]
    (warning,) = run.warnings()
    assert "'model' is neither wrapped nor declared, and differs" in warning
    assert run.code == 1 and "rankguard.per_group()" in run.verdict_line("cause")  # at the comparison of step 8


@long
def test_modules_that_differ_by_group_are_not_loaded_on_other_ranks(launch, tmp_path):
    task = [f"--checkpoint_dir={tmp_path / 'saved'}", JOBS / "protected.py"]
    launch("--worker_num=4", *task, "experts", TEST_STEPS="2").assert_finished()
    run = launch("--worker_num=2", *task, "ddp")
    assert run.code == 1 and "each group of the 4 that saved it had its own" in run.verdict_line("cause")


@pytest.mark.parametrize("name", ["hsdp", "pipeline"])
@long
def test_a_final_snapshot_save_takes_each_shard_from_a_rank_that_has_it(launch, train, tmp_path, name):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}", "--snapshot_every=off"]
    faults = [("exit", 0, "top", 7)]
    run = launch("--worker_num=4", *flags, JOBS / "protected.py", name, faults=faults, RANKGUARD_MODES="TTP:1")
    assert (run.code, run.saved_steps()) == (75, [7]), run.console
    assert train(name, flags=flags).events("resumed")[0]["step"] == 7


@long
def test_an_audit_compares_each_shard_with_its_own_replicas(train):
    run = train("hsdp", ("flip", 1, "tail", 5), flags=["--audit_every=2"])
    assert run.blamed() == [("result", None)]  # a shard has two replicas, so neither is outvoted
    assert run.recoveries() == [("snapshot", 4)]


@pytest.mark.parametrize(
    "chain",
    [
        [("ddp", 2), ("fsdp", 3), ("ddp", 1)],
        [("fsdp_over_tensor_parallel", 4), ("zero", 2), ("hsdp", 4), ("fsdp", 4)],
    ],
)
@long
def test_a_checkpoint_loads_on_other_ranks_and_in_another_layout(launch, tmp_path, chain):
    """Each launch loads the last one's state, and saves it from its own shards after a step that changes nothing."""
    folder = tmp_path / "saved"
    before = None
    last_size = None
    flags = [f"--checkpoint_dir={folder}", "--checkpoint_every=1", "--checkpoint_keep=99"]
    for index, (name, size) in enumerate(chain):
        run = launch(
            f"--worker_num={size}",
            *flags,
            JOBS / "protected.py",
            name,
            TEST_STEPS=str(2 * index + 2),
            TEST_STILL=str(2 * index or -1),
        )
        assert run.assert_finished().saved_steps()[-1] == 2 * index + 2
        if before:
            after = rankguard.load(folder / f"step_{2 * index + 1:08}")
            torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
            torch.testing.assert_close(after["optimizer"]["state"], before["optimizer"]["state"], rtol=0, atol=0)
            assert after["seen"] == before["seen"] + 1
            assert any("generators" in warning and "data" in warning for warning in run.warnings()) == (
                size != last_size
            )
        before = rankguard.load(folder)
        last_size = size
        assert before["model"]["2.weight"].shape == (10, 16) and len(before["optimizer"]["state"]) == 6
