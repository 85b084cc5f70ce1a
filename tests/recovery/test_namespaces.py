"""Hosts with addresses of their own, and partitions that drop packets (make test-hosts)."""

import contextlib

import pytest
from cluster import PORT, Namespaces
from launching import JOBS, wait_for

pytestmark = pytest.mark.hosts
JOB = JOBS / "protected.py"
EVERY_STEP = "--snapshot_every=1"
AT_STEP_6 = [("hold", 3, "top", 6)]


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Namespaces(tmp_path)) as hosts:
        yield hosts


def steps_lost(run):
    return [event["steps_lost"] for event in run.events("recovered")]


def test_a_host_is_killed_whole(cluster, reference):
    """Their names resolve nowhere, so this also shows that hosts give the address that reaches the controller."""
    cluster.plan(JOB, "fsdp", flags=[EVERY_STEP, "--spares=1"], faults=AT_STEP_6)
    first, second, spare = cluster.start_in_order("first", "second", "spare")
    cluster.wait_for_fault()
    cluster.kill(second)
    assert cluster.results(first, spare) == reference("fsdp")
    (fault,) = first.events("fault")
    assert (fault["kind"], fault["host"]) == ("host", "second") and "not been heard from" in fault["message"]
    assert len({event["address"] for event in first.events("host_joined")}) == 3 and steps_lost(first)[0] <= 2


def test_a_partition_heals(cluster, reference):
    cluster.plan(JOB, "hsdp", flags=[EVERY_STEP], faults=AT_STEP_6)
    first, second = cluster.start_in_order("first", "second")
    cluster.wait_for_fault()
    cluster.cut(second)
    cluster.release()
    wait_for(first.blamed)
    cluster.reconnect(second)
    assert cluster.results(first, second) == reference("hsdp")
    assert first.blamed() == [("host", 2)] and steps_lost(first)[0] <= 2


def test_a_partition_does_not_heal_and_both_sides_save(cluster, train):
    flags = [EVERY_STEP, "--cluster_time_out=20", "--checkpoint_dir=../saved", "--checkpoint_keep=1"]
    cluster.plan(JOB, "fsdp", flags=flags, faults=AT_STEP_6)
    first, second = cluster.start_in_order("first", "second")
    cluster.wait_for_fault()
    cluster.cut(second)
    cluster.release()
    assert (first.wait().code, second.wait().code) == (75, 75)
    newest = max(first.saved_steps() + second.saved_steps())
    run = train("fsdp", flags=[f"--checkpoint_dir={cluster.folder / 'saved'}"])
    assert 4 <= run.events("resumed")[0]["step"] == newest and run.warnings() == []


def test_two_halves_that_each_lack_a_hosts_state_make_one_checkpoint(cluster, train):
    flags = [EVERY_STEP, "--cluster_time_out=30", "--checkpoint_dir=../saved"]
    cluster.plan(JOB, "fsdp", flags=flags, faults=AT_STEP_6)
    runs = [cluster.start(name, f"--node_rank={node}", size=1) for node, name in enumerate(["first", "b", "c", "d"])]
    cluster.wait_for_fault()
    cluster.split(*runs[2:])
    cluster.release()
    assert [run.wait().code for run in runs[2:]] == [75, 75] and all(run.wait().code for run in runs[:2])
    assert train("fsdp", flags=[f"--checkpoint_dir={cluster.folder / 'saved'}"]).events("resumed")[0]["step"] >= 4


@pytest.mark.parametrize("returns", [True, False])
def test_a_host_that_was_cut_off_and_replaced_is_fenced(cluster, reference, returns):
    flags = [EVERY_STEP, "--spares=1", "--cluster_time_out=25", "--checkpoint_dir=../saved"]
    cluster.plan(JOB, "fsdp", flags=flags, faults=[("sleep", 3, "top", 6), ("hold", 0, "top", 9)])
    first, second, spare = cluster.start_in_order("first", "second", "spare")
    cluster.wait_for_fault()
    cluster.cut(second)
    cluster.wait_for_fault(1)
    if returns:
        cluster.reconnect(second)
    assert second.wait().code == 75
    assert ("another host has taken its ranks" if returns else "is fenced off") in second.console
    assert not list(cluster.folder.glob("saved/*step_*"))
    cluster.release()
    assert cluster.results(first, spare) == reference("fsdp")
    assert first.blamed() == [("host", 2)]


def test_the_controllers_host_is_lost(cluster, reference):
    cluster.plan(JOB, "fsdp", flags=[EVERY_STEP], faults=[("sleep", 1, "top", 6)])
    first, second = cluster.start_in_order("first", "second")
    cluster.wait_for_fault()
    cluster.kill(first)
    assert cluster.results(second, cluster.start("first-again", "--node_rank=0")) == reference("fsdp")
    assert second.blamed() == [("host", 0)] and second.recoveries()[0] in [("buddy", step) for step in (4, 5, 6)]


def test_a_fault_during_the_controllers_absence(cluster, reference):
    faults = [("hold", 0, "top", 3), ("exit", 2, "vote", 20)]
    cluster.plan(JOB, "standard", faults=faults, MS_TFT_IP=cluster.address, MS_TFT_PORT=str(PORT))
    controller = cluster.start_controller("first")
    runs = cluster.start_in_order("left", "right")
    cluster.wait_for_fault()
    cluster.kill(controller)
    cluster.release()
    cluster.wait_for_fault(1)
    assert cluster.results(*runs, cluster.start_controller("first-again")) == reference("standard")
    assert (runs[0].blamed(), runs[0].recoveries()) == ([("exit", 2)], [("replica", 20)])
