"""Several agents on loopback: a host or the controller is lost, and the bits are still torchrun's."""

import contextlib

import psutil
import pytest
from cluster import PORT, controller_of
from launching import JOBS, wait_for

long = pytest.mark.long
JOB = JOBS / "protected.py"
EVERY_STEP = "--snapshot_every=1"


def test_a_spare_takes_a_lost_hosts_shards_from_its_buddy(cluster, reference):
    faults = [("sleep", 3, "top", 4), ("exit", 2, "top", 8)]
    cluster.plan(JOB, "fsdp", flags=[EVERY_STEP, "--spares=1"], faults=faults)
    first, second, spare = cluster.start_in_order("first", "second", "spare")
    cluster.wait_for_fault()
    wait_for(lambda: first.events("spare_joined"))
    cluster.kill(second)
    assert cluster.results(first, spare) == reference("fsdp")
    assert first.blamed() == [("host", 2), ("exit", 2)]
    assert [(event["source"], event["steps_lost"] <= 2) for event in first.events("recovered")] == [
        ("buddy", True),
        ("snapshot", True),
    ]
    assert first.started().count(0) == 1 and not list(cluster.folder.glob("*/logs/checkpoints"))


@long
def test_the_controllers_host_is_replaced_by_one_with_no_files(cluster, reference):
    cluster.plan(JOB, "standard", flags=[EVERY_STEP], faults=[("sleep", 1, "top", 12)])
    first, second = cluster.start_in_order("first", "second")
    cluster.wait_for_fault()
    cluster.kill(first)
    assert cluster.results(second, cluster.start("new", "--node_rank=0")) == reference("standard")
    assert second.events("controller_restarted") and second.blamed() == [("host", 0)]
    assert second.recoveries()[0][1] >= 10 and second.started().count(2) == 1


@pytest.mark.parametrize(
    ("name", "shared"),
    [("fsdp", True), ("hsdp", False)],
)
@long
def test_with_no_host_in_time_the_job_saves_and_exits_75(cluster, train, name, shared):
    flags = [EVERY_STEP, "--cluster_time_out=20"]
    if shared:
        flags.append("--checkpoint_dir=../saved")
    cluster.plan(JOB, name, flags=flags, faults=[("sleep", 3, "top", 7)])
    first, second = cluster.start_in_order("first", "second")
    cluster.wait_for_fault()
    cluster.kill(second)
    assert first.wait().code == 75 and first.verdict_line("culprit").startswith("host ")
    (saved,) = first.events("checkpoint_saved")
    folder = saved["path"].rpartition("/")[0]
    assert 5 <= train(name, flags=[f"--checkpoint_dir={folder}"]).events("resumed")[0]["step"] == saved["step"]


@long
def test_hosts_write_and_read_checkpoints_together(cluster, reference):
    flags = ["--checkpoint_dir=../saved", "--checkpoint_every=2", "--checkpoint_keep=2"]
    cluster.plan(JOB, "hsdp", flags=flags, faults=[("hold", 0, "top", 6)])
    first, second = cluster.start_in_order("first", "second")
    cluster.wait_for_fault()
    second.process.terminate()
    wait_for(lambda: first.events("requested"))
    cluster.release()
    assert (first.wait().code, second.wait().code) == (75, 75)
    step = first.saved_steps()[-1]
    assert first.saved_steps() == second.saved_steps() and step >= 7
    older, newest = sorted(cluster.folder.glob("saved/step_*"))
    assert sorted(path.name for path in (cluster.folder / "saved").iterdir()) == [
        ".lock",
        "latest",
        older.name,
        newest.name,
    ]
    (newest / "rank_3.safetensors").write_bytes(b"damaged, where only one host looks")
    runs = cluster.start_in_order("third", "fourth")
    assert cluster.results(*runs) == reference("hsdp")
    assert runs[0].events("resumed")[0]["path"].endswith(older.name)
    assert "skipped the damaged checkpoint" in runs[1].warnings()[0]
    for shard in cluster.folder.glob("saved/step_*/rank_3.safetensors"):
        shard.write_bytes(b"none is left, and the first host finds nothing wrong")
    for run in cluster.start_in_order("fifth", "sixth"):
        assert run.wait().code == 2 and "rank_3.safetensors" in run.events("job_ended")[0]["reason"]
        assert "goes on from it" not in run.console


@long
def test_a_rank_asks_where_a_file_is_that_its_order_does_not_name(cluster, reference):
    """Rank 3 needs rank 1's file, which is neither its own, nor its neighbour's, nor rank 0's."""
    cluster.plan(JOB, "hsdp", flags=["--snapshot_every=2"], faults=[("result", 2, "top", 7)] * 2)
    runs = [cluster.start(f"host{node}", f"--node_rank={node}", size=1, OMP_NUM_THREADS="1") for node in range(4)]
    assert cluster.results(*runs) == reference("hsdp")
    assert runs[0].events("recovered")[-1]["source"] == "snapshot"


def test_hosts_that_do_not_share_their_folder_are_told(cluster):
    cluster.plan(JOB, "standard", flags=["--checkpoint_dir=own", "--no_preload"])
    for run in cluster.start_in_order("first", "second"):
        assert run.wait().code == 2 and "all hosts must share it" in run.console


@long
def test_training_goes_on_without_the_controller_and_a_new_one_recovers_what_broke(cluster, reference):
    faults = [("hold", 0, "top", 3), ("exit", 2, "top", 20)]
    cluster.plan(JOB, "standard", faults=faults, MS_TFT_IP=cluster.address, MS_TFT_PORT=str(PORT))
    runs = cluster.start_in_order("first", "second")
    controller = cluster.start_controller("controller")
    cluster.wait_for_fault()
    cluster.kill(controller)
    cluster.release()
    cluster.wait_for_fault(1)
    assert cluster.results(*runs, cluster.start_controller("next")) == reference("standard")
    assert (runs[0].blamed(), runs[0].recoveries()) == ([("exit", 2)], [("replica", 20)])


@pytest.mark.parametrize(
    "stage", ["on_clean", *(pytest.param(s, marks=long) for s in ("on_stop", "on_rebuild_group", "on_resume"))]
)
def test_the_controller_dies_in_the_middle_of_a_recovery(cluster, reference, stage):
    cluster.plan(JOB, "standard", faults=[("exit", 3, "vote", 9), ("hold", 1, stage, None)])
    runs = cluster.start_in_order("first", "second")
    cluster.wait_for_fault(1)
    controller_of(runs[0]).kill()
    wait_for(lambda: runs[0].events("controller_restarted"))
    cluster.release()
    assert cluster.results(*runs) == reference("standard")
    assert (runs[1].blamed(), [step for _, step in runs[1].recoveries()]) == ([("exit", 3)], [9])


@long
def test_a_controller_that_keeps_dying_leaves_a_checkpoint(begin, resume, tmp_path):
    run = begin(EVERY_STEP, f"--checkpoint_dir={tmp_path / 'saved'}", faults=[("sleep", 0, "top", 6)])
    wait_for((run.folder / "injected_0").exists)

    def has_ended():
        with contextlib.suppress(psutil.Error):
            for process in run.descendants():
                if "rankguard.supervisor" in process.cmdline():
                    process.kill()
        return run.process.poll() is not None

    wait_for(has_ended)
    assert run.wait().code == 75 and "the controller keeps dying" in run.console
    assert resume(tmp_path / "saved") >= 5


@long
@pytest.mark.ci
def test_a_host_with_device_faults_is_swapped_for_a_spare(cluster, reference):
    faults = [("hold", 0, "top", 1), *(("device", step % 2, "vote", step) for step in (4, 9, 14))]
    cluster.plan(JOB, "standard", flags=["--spares=1"], faults=faults)
    first, second, spare = cluster.start_in_order("first", "second", "spare")
    wait_for(lambda: second.events("spare_joined"))
    cluster.release()
    assert cluster.results(second, spare) == reference("standard")
    assert second.recoveries() == [("replica", 4), ("replica", 9), ("replica", 14)]
    assert first.wait().code == 75 and len(second.events("host_retired")) == 1
