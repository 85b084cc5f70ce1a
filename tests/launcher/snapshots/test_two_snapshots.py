"""What the agents of real jobs hold, by the kernel's count of the memory in their files for snapshots."""

import contextlib
import os
import threading
from pathlib import Path

import psutil
import pytest
from launching import wait_for

import rankguard

long = pytest.mark.long
RANK_BYTES = 6_000_000
# Each rank has state of its own, which every step changes. It waits at the top of step HOLD until `go` exists.
JOB = f"""
    import os, pathlib, sys, time, numpy, rankguard

    @rankguard.resilient(framework="numpy")
    def train(job):
        state = job.protect(weights=rankguard.per_rank(numpy.zeros({RANK_BYTES // 8})))
        out = pathlib.Path(os.environ["TEST_OUT"])
        for step in job.steps(int(sys.argv[1])):
            (out / f"step_{{step}}").touch()
            while str(step) == os.environ.get("HOLD") and not (out / "go").exists():
                time.sleep(0.005)
            if str(step) == os.environ.get("FAIL") and job.rank == 0:
                raise ValueError("a bug")
            with job.update():
                state.weights += step
        print("sum", state.weights.min(), state.weights.max())

    train()
"""
# The launcher's writes of checkpoints wait while the file `slow` exists, and take 0.3 s for each rank otherwise.
SLOW_DISK = """
import os, sys, time

def delay(event, arguments):
    if event == "open" and ".partial-" in str(arguments[0]) and "rank_" in str(arguments[0]):
        time.sleep(0.15)
        while os.path.exists(os.environ["SLOW"]):
            time.sleep(0.01)

sys.addaudithook(delay)
"""


def snapshot_bytes(run):
    """Memory that waits for reuse counts, and so does what only a worker has mapped."""
    files = {}
    with contextlib.suppress(psutil.Error):
        for agent in psutil.Process(run.process.pid).children():
            with contextlib.suppress(OSError):
                for link in Path(f"/proc/{agent.pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        if "rankguard-snapshots" in (name := link.readlink().name) or "rankguard-handover" in name:
                            files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


@contextlib.contextmanager
def most_held(*runs):
    """Gives a list that ends up with the peak of each agent, in rank files."""
    peaks = [0] * len(runs)
    over = threading.Event()

    def watch():
        while not over.wait(0.005):
            for index, run in enumerate(runs):
                peaks[index] = max(peaks[index], round(snapshot_bytes(run) / RANK_BYTES, 1))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        over.set()
        watcher.join()


@pytest.fixture
def slow_disk(tmp_path):
    """The variables for a launcher."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SLOW_DISK)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "SLOW": str(tmp_path / "slow")}


def test_two_hosts_hold_two_of_their_own_and_two_for_their_buddy(cluster, script, slow_disk):
    flags = ["--snapshot_every=1", "--checkpoint_dir=../saved", "--checkpoint_every=3", "--no_standby"]
    cluster.plan(script(JOB), 9, flags=flags, **slow_disk)
    runs = [cluster.start(f"host{node}", f"--node_rank={node}", size=1, total=2) for node in range(2)]
    with most_held(*runs) as peaks:
        assert [run.wait().code for run in runs] == [0, 0]
    assert peaks == [4, 4] and runs[0].saved_steps()[:3] == [3, 6, 9]


def test_training_goes_on_in_two_snapshots_while_the_disk_hangs(start, script, slow_disk, tmp_path):
    (tmp_path / "slow").touch()
    flags = ["--checkpoint_dir=saved", "--checkpoint_every=2", "--audit_every=1", "--inject=exit:0:7"]
    run = start(*flags, script(JOB), 10, **slow_disk)
    with most_held(run) as peaks:
        wait_for((run.folder / "step_9").exists)
        (tmp_path / "slow").unlink()
        run.wait().assert_finished()
    assert peaks == [2] and len(run.recoveries()) == 1 and "sum 45.0 45.0" in run.console
    assert (run.saved_steps()[0], rankguard.load(run.folder / "saved")["weights"].max()) == (2, 45)


@long
def test_a_checkpoint_is_read_into_the_place_of_a_snapshot(start, script, slow_disk, tmp_path):
    flags = ["--snapshot_every=1", "--checkpoint_dir=saved", "--checkpoint_every=2"]
    faults = ["--inject=result:0:5", "--inject=result:0:5"]
    job = script(JOB.replace("job.update()", "job.update(1.0)"))
    run = start(*flags, *faults, job, 8, RANKGUARD_MODES="{ARF:1,TRE:1}", **slow_disk)
    with most_held(run) as peaks:
        run.wait().assert_finished()
    assert peaks == [2] and run.recoveries()[-1] == ("checkpoint", 4) and "sum 28.0 28.0" in run.console


@long
@pytest.mark.parametrize("shared", [True, False])
def test_a_final_save_takes_the_place_of_a_snapshot(cluster, script, slow_disk, shared):
    flags = ["--snapshot_every=2", "--max_restarts=0", "--no_standby", *(["--checkpoint_dir=../saved"] * shared)]
    cluster.plan(script(JOB), 9, flags=flags, FAIL="7", **slow_disk)
    runs = [cluster.start(f"host{node}", f"--node_rank={node}", size=1, total=3) for node in range(3)]
    with most_held(*runs) as peaks:
        assert [run.wait().code for run in runs] == [1, 1, 1]
    assert peaks == [4, 4, 4] and runs[0].saved_steps() == [7]
    path = runs[0].events("checkpoint_saved")[0]["path"]
    assert [rankguard.load(path, rank=rank)["weights"].min() for rank in range(3)] == [21] * 3


@long
def test_the_state_that_ranks_hand_in_takes_the_place_of_a_snapshot(start, script):
    shared = script(JOB.replace("rankguard.per_rank", ""))
    run = start("--snapshot_every=2", "--max_restarts=0", shared, 9, FAIL="7")
    with most_held(run) as peaks:
        assert run.wait().code == 1
    assert peaks == [2] and run.saved_steps() == [7]


@long
def test_a_lost_host_costs_at_most_two_steps_and_no_more_memory(cluster, script):
    cluster.plan(script(JOB), 12, flags=["--snapshot_every=1", "--no_standby"], HOLD="6")
    first, second = (cluster.start(f"host{node}", f"--node_rank={node}", size=1, total=2) for node in range(2))
    with most_held(first) as peaks:
        wait_for((cluster.folder / "step_6").exists)
        cluster.kill(second)
        cluster.release()
        new = cluster.start("new", "--node_rank=1", size=1, total=2)
        assert (first.wait().code, new.wait().code) == (0, 0)
    (recovered,) = first.events("recovered")
    assert peaks == [4] and recovered["step"] >= 4 and "sum 66.0 66.0" in new.console
