"""More than one thing goes wrong at once."""

import os
import signal

import pytest
from launching import on_torch_and_jax, results_in, wait_for

STAGES = ("on_stop", "on_clean", "on_rebuild_group", "on_repair", "on_resume")


@on_torch_and_jax
def test_ranks_that_die_together(train):
    run = train(
        "standard",
        *[("exit", rank, "update", 5) for rank in (0, 2)],
        *[("exit", rank, "update", 9) for rank in (1, 2, 3)],
    )
    assert sorted(rank for _, rank in run.blamed()) == [0, 1, 2, 2, 3]
    assert [(event["step"], event["steps_lost"]) for event in run.events("recovered")] == [(6, 0), (10, 0)]


@on_torch_and_jax
def test_a_kill_in_every_stage_of_one_recovery(train):
    second = [("exit", rank, stage, None) for rank, stage in zip((0, 1, 2, 0, 3), STAGES, strict=True)]
    run = train("standard", ("exit", 2, "update", 11), *second, flags=["--max_restarts=6"])
    assert sorted(rank for _, rank in run.blamed()) == [0, 0, 1, 2, 2, 3]
    assert [(event["step"], event["source"]) for event in run.events("recovered")] == [(12, "replica")]


@pytest.mark.long
def test_an_error_in_every_stage_of_one_recovery(train):
    kinds = ("user", "memory", "communication", "device", "sticky")
    second = [(kind, rank, stage, None) for kind, rank, stage in zip(kinds, (0, 1, 2, 0, 3), STAGES, strict=True)]
    run = train("built_outside", ("exit", 2, "vote", 4), *second, flags=["--max_restarts=6"])
    assert sorted(run.blamed()) == [
        ("communication", 2), ("device", 0), ("device", 3), ("exit", 2), ("memory", 1), ("user", 0)
    ]  # fmt: skip
    assert run.started()[4:] == [2, 3]


@on_torch_and_jax
def test_callbacks_run_in_order_and_get_the_incident(train):
    run = train("standard", ("exit", 2, "vote", 7))
    calls = run.traced("callback")
    assert [call["stage"] for call in calls if call["rank"] == 0] == list(STAGES)
    assert [call["stage"] for call in calls if call["rank"] == 2] == list(STAGES[2:])
    assert {(call["kind"], call["culprit"], call["step"]) for call in calls} == {("exit", 2, 7)}
    assert [event["name"] for event in run.events("stage")] == ["stop", "clean", "rebuild_group", "repair", "resume"]


@pytest.mark.long
def test_a_callback_that_hangs_is_a_fault_of_its_rank(train):
    faults = [("exit", 2, "vote", 7), ("sleep", 1, "on_clean", None), ("sleep", 3, "on_repair", None)]
    run = train("standard", *faults, TTP_NORMAL_ACTION_TIME_LIMIT="2")
    assert run.blamed() == [("exit", 2), ("hang", 1), ("hang", 3)]
    assert "Recorder.on_clean" in run.events("fault")[1]["message"]


@pytest.mark.long
@on_torch_and_jax
@pytest.mark.ci
def test_a_stuck_rank_hands_over_the_only_copy_and_is_not_blamed(begin, reference, adapter):
    run = begin(faults=[("block_signals", 1, "vote", 13)])
    wait_for((run.folder / "injected_0").exists)
    pids = run.pids()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for rank in (0, 2, 3):
            os.kill(pids[rank], number)
    run.wait().assert_finished()
    assert results_in(run.folder, "standard") == reference("standard")
    assert sorted(run.blamed()) == [("exit", 0), ("exit", 2), ("exit", 3)]
    assert [(event["step"], event["source"]) for event in run.events("recovered")] == [(13, "replica")]
    stuck, *undeclared = run.warnings()
    assert stuck == "rank 1 did not come out of its step in time, and is replaced without blame"
    expected = ["'weak'"] if adapter == "jax" else []  # it is on a rank's own device
    assert [text.split()[0] for text in undeclared] == expected


@on_torch_and_jax
@pytest.mark.long
def test_a_frozen_healthy_rank_is_replaced(train):
    run = train("standard", ("exit", 2, "vote", 7), ("freeze", 0, "on_stop", None))
    assert run.blamed() == [("exit", 2)]
    assert run.started()[4:] == [2, 0]
