"""A script that sets its optimizer's options by hand, adds groups, and keeps names for them."""

import shutil

import pytest
from launching import JOBS, results_in

JOB = JOBS / "fine_tuning.py"


def test_faults_around_each_change_leave_the_bits_alone(launch):
    clean = launch("--worker_num=2", JOB).assert_finished()
    faults = [("user", 0, "vote", 3), ("exit", 1, "update", 4), ("user", 0, "tail", 5), ("exit", 0, "vote", 8)]
    faulty = launch("--worker_num=2", JOB, faults=faults).assert_finished()
    assert faulty.blamed() == [(kind, rank) for kind, rank, _, _ in faults]
    assert len(results_in(clean.folder, "fine_tuning")) == 2
    assert results_in(faulty.folder, "fine_tuning") == results_in(clean.folder, "fine_tuning")
    assert clean.warnings() == faulty.warnings() == []


@pytest.mark.long
def test_a_rate_that_is_changed_on_resuming_holds(launch, tmp_path):
    def run(folder, *faults, ranks=2, **variables):
        flags = [f"--worker_num={ranks}", f"--checkpoint_dir={tmp_path / folder}"]
        run = launch(*flags, JOB, faults=faults, **variables)
        assert run.blamed() == [(kind, rank) for kind, rank, _, _ in faults]
        edits = [warning for warning in run.warnings() if "lr of group 0 of 'optimizer.inner'" in warning]
        return {entry["rate"] for entry in run.traced("rate")}, edits

    stops = {"RANKGUARD_MODES": "TTP:1"}
    assert run("first", ("exit", 1, "vote", 8), **stops) == (set(), [])
    for copy in ("set-up", "callback"):
        shutil.copytree(tmp_path / "first", tmp_path / copy, symlinks=True)
    _, (edit,) = run("set-up", ("exit", 1, "vote", 9), TEST_RATE="0.125", **stops)
    assert "as 0.125, and gave 0.5" in edit
    assert run("set-up", ranks=1, TEST_RATE="0.125") == ({0.125 / 4}, [])
    rates, (edit,) = run("callback", ("exit", 0, "vote", 9), TEST_RATE_ON_LOAD="0.25")
    assert (rates, edit.startswith("on_load sets")) == ({0.25 / 4}, True)
