"""Code between and after the job's loops neither acts twice nor decides on later state."""

import os
import shutil
import signal

import launching
import pytest
from launching import JOBS, results_in

SCRIPT = JOBS / "outer_loops.py"


@pytest.fixture
def run_in(tmp_path):
    def run(folder, *arguments, ranks=2, flags=(), **settings):
        return launching.start(
            tmp_path / folder, f"--worker_num={ranks}", *flags, SCRIPT, *arguments, **settings
        ).wait()

    return run


def results(run):
    found = results_in(run.assert_finished().folder, "outer_loops")
    assert found
    return found


def validations(run, rank=0):
    return [
        (entry["step"], entry["epoch"], entry["score"]) for entry in run.traced("validation") if entry["rank"] == rank
    ]


def test_finished_epochs_are_left_out(run_in):
    unbroken = run_in("unbroken", "usual", 4)
    faults = [
        ("exit", 1, "top", 6),
        ("user", 0, "validation", 12),
        ("user", 1, "top", 13),
        ("exit", 0, "update_bn", None),
    ]
    run = run_in("broken", "usual", 4, faults=faults)
    assert results(run) == results(unbroken)
    *earlier, last = validations(unbroken)
    assert validations(run) == [*earlier, last, last]  # that of the last epoch is part of the code after its loop
    assert {event["steps_lost"] for event in run.events("recovered")} == {0}
    assert run.warnings() == []


def best_weights(run):
    return (run.folder / "best.pt").read_bytes()


def test_finished_phases_are_left_out_whole(run_in):
    unbroken = run_in("unbroken", "phases", 2)
    faults = [("user", 1, "top", 5), ("exit", 0, "top", 9), ("user", 1, "top", 13), ("user", 0, "top", 18)]
    run = run_in("broken", "phases", 2, faults=faults)
    assert results(run) == results(unbroken)
    assert validations(run) == validations(unbroken)
    assert best_weights(run) == best_weights(unbroken)
    assert len(run.traced("stopped")) == len(unbroken.traced("stopped"))
    assert run.warnings() == []


@pytest.mark.long
def test_an_iteration_that_runs_again_for_its_top_does_not_validate_again(run_in):
    unbroken = run_in("unbroken", "folds", 3)
    faults = [("user", 1, "top", 5), ("exit", 0, "top", 9), ("user", 1, "top", 13), ("user", 0, "top", 22)]
    run = run_in("broken", "folds", 3, faults=faults)
    assert results(run) == results(unbroken)
    assert validations(run) == validations(unbroken)
    assert best_weights(run) == best_weights(unbroken)


@pytest.mark.long
def test_iterators_that_outlive_the_loops_whose_loaders_advance_them(run_in):
    faults = [("user", 1, "top", 2), ("exit", 0, "top", 6), ("user", 1, "top", 8), ("user", 0, "top", 14)]
    run = run_in("broken", "streams", 2, faults=[*faults, ("exit", 1, "top", 18)])
    assert results(run) == results(run_in("unbroken", "streams", 2))
    assert {event["exact"] for event in run.events("recovered")} == {True}


@pytest.mark.long
def test_an_iterator_that_both_the_loader_and_the_step_advance_is_refused(run_in):
    run = run_in("refused", "streams", 0, TEST_STEP_TAKES_TOO="1")
    assert (run.code, run.events("recovered")) == (1, [])
    assert "'noise'" in run.verdict
    assert "Give each an iterator of its own" in run.verdict


@pytest.mark.long
def test_the_top_of_an_iteration_sees_its_generators_weights_and_counts(run_in):
    unbroken = run_in("unbroken", "drawn_at_the_top", 4)
    faults = [("exit", 1, "top", 4), ("user", 0, "validation", 6), ("exit", 0, "top", 8), ("user", 1, "top", 11)]
    run = run_in("broken", "drawn_at_the_top", 4, faults=faults)
    assert results(run) == results(unbroken)
    assert set(validations(run)) == set(validations(unbroken))


@pytest.mark.long
def test_nested_loops_and_what_earlier_stages_have_set_up(run_in):
    faults = [("exit", 1, "top", 5), ("user", 0, "top", 11), ("exit", 0, "top", 16), ("user", 1, "top", 23)]
    run = run_in("broken", "stages", faults=[*faults, ("exit", 1, "top", 29)])
    assert results(run) == results(run_in("unbroken", "stages"))


@pytest.mark.long
def test_large_weights_are_kept_for_code_that_uses_them(run_in):
    unbroken = run_in("unbroken", "stages", 1, TEST_WIDTH="150000")
    run = run_in("broken", "stages", 1, faults=[("user", 1, "top", 4)], TEST_WIDTH="150000")
    assert results(run) == results(unbroken)


@pytest.mark.long
def test_loops_that_are_left_with_break(run_in):
    faults = [("exit", 1, "after", 2), ("user", 0, "after", 4), ("user", 1, "after", 6), ("exit", 0, "after", 8)]
    run = run_in("broken", "breaks", 2, faults=[*faults, ("user", 1, "top", 13), ("user", 0, "after", 16)])
    assert results(run) == results(run_in("unbroken", "breaks", 2))
    assert {event["steps_lost"] for event in run.events("recovered")} == {0}
    assert not [warning for warning in run.warnings() if "break" in warning]


@pytest.mark.long
def test_a_finished_job_goes_on_with_more_epochs_and_on_other_ranks(run_in, tmp_path):
    flags = [f"--checkpoint_dir={tmp_path / 'saved'}"]
    run_in("first", "usual", 2, flags=flags).assert_finished()
    unbroken = run_in("unbroken", "usual", 3)
    longer = run_in("longer", "usual", 3, flags=flags)
    assert results(longer) == results(unbroken)
    assert validations(longer) == validations(unbroken)[1:]
    alone = run_in("alone", "usual", 4, ranks=1, flags=flags, faults=[("user", 0, "top", 15)]).assert_finished()
    assert [(step, epoch) for step, epoch, _ in validations(alone)] == [(12, 3), (20, 4)]
    fewer = run_in("fewer", "usual", 2, ranks=1, flags=flags)
    assert (fewer.code, fewer.events("recovered")) == (1, [])
    assert "iteration 4 of the `for epoch` loop in usual()" in fewer.verdict


CHANGES_ON_LOAD = f"""
    import sys
    sys.path.append({str(JOBS)!r})
    import faults, rankguard

    class Lower(rankguard.Callback):
        def on_load(self, incident):
            faults.at("on_load")
            state.rate /= 2
            faults.trace("loaded")

    @rankguard.resilient(framework="numpy", callbacks=[Lower()])
    def train(job):
        global state
        state = job.protect(rate=1.0, total=0.0)
        for epoch in range(int(sys.argv[1])):
            for step in job.steps(2):
                faults.at("top", step)
                with job.update():
                    state.total += state.rate
            faults.at("between", epoch)
        faults.trace("end", total=state.total)

    train()
"""


def test_what_on_load_changes_outlasts_later_faults(tmp_path, script):
    arguments = ("--worker_num=2", f"--checkpoint_dir={tmp_path / 'saved'}", script(CHANGES_ON_LOAD))
    launching.start(tmp_path / "first", *arguments, 2).wait().assert_finished()
    faults = [("user", 1, "between", 1), ("exit", 0, "top", 5)]
    run = launching.start(tmp_path / "second", *arguments, 3, faults=faults).wait().assert_finished()
    assert [entry["total"] for entry in run.traced("end")] == [5.0, 5.0]


def test_a_rank_that_dies_before_its_on_load_does_not_miss_it(tmp_path, script):
    arguments = ("--worker_num=2", f"--checkpoint_dir={tmp_path / 'saved'}", script(CHANGES_ON_LOAD))
    launching.start(tmp_path / "first", *arguments, 2).wait().assert_finished()
    run = launching.start(tmp_path / "second", *arguments, 3, faults=[("hold", 1, "on_load", None)])
    launching.wait_for(lambda: run.traced("loaded") and (run.folder / "injected_0").exists())
    os.kill(run.pids()[1], signal.SIGKILL)
    run.wait().assert_finished()
    assert [entry["rank"] for entry in run.traced("loaded")].count(1) == 1
    assert [entry["total"] for entry in run.traced("end")] == [5.0, 5.0]


STOPS_AT_A_LIMIT = f"""
    import sys
    sys.path.append({str(JOBS)!r})
    import faults, rankguard

    @rankguard.resilient(framework="numpy")
    def train(job):
        state = job.protect(total=0)
        for step in job.steps(100):
            with job.update():
                state.total += 1
            if step + 1 >= int(sys.argv[1]):
                break
        state.total *= 10
        faults.at("after")
        faults.trace("end", total=state.total)

    train()
"""


@pytest.mark.long
def test_a_break_outlasts_a_fault_but_not_the_end_of_the_job(tmp_path, script):
    def totals(folder, limit, **settings):
        flags = ("--worker_num=2", f"--checkpoint_dir={tmp_path / 'saved'}")
        run = launching.start(tmp_path / folder, *flags, script(STOPS_AT_A_LIMIT), limit, **settings).wait()
        return run.code, {entry["total"] for entry in run.traced("end")}

    fault = [("exit", 1, "after", None)]
    code, _ = totals("saves", 5, faults=fault, RANKGUARD_MODES="TTP:1")
    assert code == 75
    assert totals("resumes", 5, faults=fault) == (0, {50})
    shutil.rmtree(tmp_path / "saved")
    assert totals("finishes", 5) == (0, {50})
    assert totals("longer", 8) == (0, {80})
