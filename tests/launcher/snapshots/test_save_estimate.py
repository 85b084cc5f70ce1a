"""A real job learns in its first steps how long a save on SIGTERM would take."""

import sys

import pytest
from launching import wait_for

from rankguard.state.disk.write_speed import measure_write

# Its state grows in the first step, as an optimizer's does. It then trains until the file `go` exists.
JOB = """
    import os, sys, time, numpy, rankguard

    @rankguard.resilient(framework="numpy")
    def train(job):
        state = job.protect(moments=numpy.zeros(1))
        for step in job.steps(10**9):
            time.sleep(0.01)
            with job.update():
                state.moments = numpy.zeros(int(sys.argv[1]) // 8) if step == 0 else state.moments
            if step > 10 and os.path.exists("go"):
                break

    train()
"""
# While the file `slow` exists, a sync of a large file takes 2.5 s for each 4 MiB, up to 5 s.
ON_A_SLOW_DISK = """if True:
    import os, sys, time
    from rankguard.cli.main import main

    def fsync(fd, real=os.fsync):
        if os.path.exists("../slow"):
            time.sleep(min(os.fstat(fd).st_size // 2**22 * 2.5, 5))
        real(fd)

    os.fsync = fsync
    sys.exit(main())
"""


def test_a_slow_disk_is_found_with_no_save_at_all(start, script, tmp_path):
    (tmp_path / "slow").touch()
    flags = ["--snapshot_every=off", "--shutdown_timeout=8", "--no_standby", script(JOB), 60_000_000]
    run = start(*flags, launcher=[sys.executable, "-c", ON_A_SLOW_DISK], KUBERNETES_SERVICE_HOST="unused")
    (warning,) = wait_for(run.warnings)
    (run.folder / "go").touch()
    run.wait().assert_finished()
    assert "by an estimate, for 60.0 MB" in warning and "Set --shutdown_timeout=" in warning
    assert "terminationGracePeriodSeconds" in warning and not list(run.folder.glob("logs/checkpoints"))


@pytest.mark.long
def test_a_real_save_corrects_the_estimate(start, script, tmp_path):
    (tmp_path / "slow").touch()
    flags = ["--checkpoint_dir=saved", "--shutdown_timeout=20", script(JOB), 100_000_000]
    run = start(*flags, launcher=[sys.executable, "-c", ON_A_SLOW_DISK])
    wait_for(run.warnings)
    assert [path.name for path in (run.folder / "saved").iterdir()] == [".lock"]
    (tmp_path / "slow").unlink()
    assert "saved step" in run.command("save", "logs").communicate()[0]
    wait_for(lambda: "are enough after all" in run.console)
    (run.folder / "go").touch()
    assert len(run.wait().assert_finished().warnings()) == 1


def test_a_small_job_says_its_interval_and_nothing_of_the_grace(start, script):
    run = start("--no_standby", script(JOB), 1_000_000)
    wait_for(lambda: "so one is taken every" in run.console)
    (run.folder / "go").touch()
    assert not run.wait().assert_finished().warnings() and "would take" not in run.console
    assert {event["event"] for event in run.events()} <= {"job_started", "worker_started", "progress", "job_ended"}


def test_a_trial_write_makes_no_folder_and_leaves_no_file(tmp_path):
    written, seconds = measure_write(tmp_path / "not/yet", 1, writers=1)
    assert written and seconds and not list(tmp_path.iterdir())
