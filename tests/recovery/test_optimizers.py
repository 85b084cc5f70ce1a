"""A script that sets its optimizer's options by hand, adds groups, and keeps names for them."""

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
