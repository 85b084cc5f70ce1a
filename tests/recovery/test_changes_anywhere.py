"""State may change before the vote, in the block, in the tail and in job.every work, and a recovery is exact."""

import pytest
from launching import JOBS, results_in


@pytest.fixture
def compare(start):
    """Runs a job with faults, and asserts that it ends as it does with none, and that it gets no warning."""

    def run_both(name, *arguments, faults, flags=()):
        flags = ["--worker_num=2", "--max_restarts=20", *flags]
        if name == "tails":
            flags.append("--no_preload")  # it needs no torch
        clean = start(*flags, JOBS / f"{name}.py", *arguments)
        run = start(*flags, JOBS / f"{name}.py", *arguments, "faulty", faults=faults)
        run.wait().assert_finished()
        expected = results_in(clean.wait().assert_finished().folder, name)
        assert (len(expected), clean.warnings()) == (2, [])
        assert results_in(run.folder, name) == expected, run.console[-6000:]
        return run

    return run_both


def test_a_small_job_redoes_at_most_one_step(compare):
    faults = [
        ("exit", 1, "critic", 2),
        ("exit", 0, "by_copying", 4),
        ("exit", 1, "tail", 6),
        ("user", 0, "tail", 8),
        ("exit", 0, "update", 11),
        ("user", 1, "swap in tail", 14),
        ("exit", 1, "head", 17),
    ]
    run = compare("anywhere", faults=faults, flags=["--snapshot_every=off"])
    assert [step for _, step in run.recoveries()] == [2, 4, 6, 8, 11, 14, 17]


@pytest.mark.long
def test_a_large_job_copies_only_what_it_has_seen_to_change(compare):
    faults = [
        ("user", 1, "critic", 2),
        ("exit", 1, "by_loading", 4),  # for the first time, so there is no copy
        ("exit", 0, "by_loading", 8),
        ("user", 1, "by_assigning", 8),
        ("exit", 1, "by_copying", 8),  # which leaves no trace
        ("exit", 0, "tail", 13),
    ]
    run = compare("anywhere", "large", faults=faults, flags=["--snapshot_every=3"])
    assert run.recoveries() == [
        ("own", 2),
        ("snapshot", 3),
        ("replica", 8),
        ("snapshot", 6),
        ("own", 8),
        ("snapshot", 12),
    ]


def test_a_peer_finishes_a_tail_that_is_the_same_on_all_ranks(compare):
    faults = [("exit", 1, "tail", 2), ("user", 0, "tail", 4), ("exit", 0, "update", 6)]
    run = compare("tails", "alike", faults=faults)
    assert run.recoveries() == [("replica", 3), ("replica", 5), ("replica", 7)]


def test_a_step_that_only_seems_to_change_found_state_is_finished_by_a_peer(compare):
    run = compare("usual_calls", faults=[("exit", 1, "update", 3), ("exit", 0, "tail", 5)])
    assert run.recoveries() == [("replica", 4), ("replica", 6)]


@pytest.mark.long
def test_a_survivor_finishes_a_slow_tail(compare):
    run = compare("tails", "slow", faults=[("exit", 1, "top", 6)])
    assert run.recoveries() == [("replica", 6)]
    assert [entry["step"] for entry in run.traced("tail") if entry["rank"] == 0] == list(range(8))


@pytest.mark.parametrize(
    ("habit", "fault"),
    [
        ("late draw", ("exit", 1, "tail", 5)),
        ("late shared", ("exit", 1, "changed", 5)),
        pytest.param("late shared", ("user", 0, "tail", 5), marks=pytest.mark.long),
        pytest.param("late block", ("exit", 1, "update", 5), marks=pytest.mark.long),
    ],
)
def test_a_change_that_first_comes_in_the_step_of_the_fault_takes_the_job_back_to_its_start(start, habit, fault):
    flags = ["--worker_num=2", "--no_preload", "--snapshot_every=off", JOBS / "tails.py", habit]
    clean = start(*flags)
    run = start(*flags, faults=[fault]).wait().assert_finished()
    assert results_in(run.folder, "tails") == results_in(clean.wait().assert_finished().folder, "tails") != []
    assert run.recoveries() == [("scratch", 0)]


@pytest.mark.long
def test_a_commit_counts_again_once_all_ranks_have_ended_an_unforeseen_tail(compare):
    run = compare("tails", "late shared", faults=[("exit", 1, "top", 7)])
    assert run.recoveries() == [("replica", 7)]
