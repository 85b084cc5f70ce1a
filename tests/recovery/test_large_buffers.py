"""Large buffers are copied only when they change, and a recovery still ends in the bits of torchrun."""

import pytest
from launching import JOBS, results_in, torchrun

JOB = JOBS / "large_buffers.py"


@pytest.mark.long
@pytest.mark.parametrize("buffers", ["broadcast", "own"])
def test_each_comes_back_whenever_it_was_written(launch, tmp_path, buffers):
    faults = [("user", 0, "forward", 4), ("exit", 1, "update", 9), ("exit", 0, "forward", 14)]
    run = launch("--worker_num=2", JOB, buffers, faults=faults).assert_finished()
    (plain := tmp_path / "plain").mkdir()
    torchrun(plain, 2, JOB, buffers)
    assert len(results_in(plain, "large_buffers")) == 2
    assert results_in(run.folder, "large_buffers") == results_in(plain, "large_buffers")
    assert [event["exact"] for event in run.events("recovered")] == [True] * 3


@pytest.mark.long
def test_a_late_write_that_no_sign_shows_is_found_at_a_snapshot_and_reported(launch):
    run = launch("--worker_num=2", "--snapshot_every=11", JOB, "own", "unseen", faults=[("exit", 1, "forward", 14)])
    (event,) = run.assert_finished().events("recovered")
    assert (event["exact"], event["inexact"]) == (False, ["model.late"])
