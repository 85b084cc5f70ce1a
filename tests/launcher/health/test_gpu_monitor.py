"""Real launchers and nvidia-ml-py, over a stand-in for NVIDIA's library."""

import os
import re
import signal
import sys

import pytest
from launching import JOBS, results_in, wait_for
from launching import start as start_in
from pynvml import (
    NVML_ERROR_DRIVER_NOT_LOADED,
    NVML_ERROR_GPU_IS_LOST,
    NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    NVML_ERROR_NO_PERMISSION,
)

from rankguard.faults import xids
from rankguard.launcher.health import visible_gpus

long = pytest.mark.long
ROOT = JOBS.parents[1]
HANG = -1
CRASH = -2
JOB = ["--no_preload", JOBS / "numpy_job.py"]
HOLD = ("hold", 0, "top", 5)


def name_of(index):
    return f"GPU {index} (GPU-{index}0c0ffee-0000-4000-8000-000000000000)"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = start_in(tmp_path_factory.mktemp("unbroken"), "--worker_num=2", *JOB).wait().assert_finished()
    return results_in(run.folder, "numpy_job")


@pytest.fixture
def held(start, gpus):
    """Starts two ranks, and returns once rank 0 waits at the top of step 5."""

    def start_held(*flags, then=(), **variables):
        run = start("--worker_num=2", *flags, *JOB, faults=[HOLD, *then], **gpus.variables, **variables)
        wait_for((run.folder / "injected_0").exists)
        return run

    return start_held


def release(run):
    (run.folder / "go").touch()
    return run.wait()


def probe_of(run):
    return [process for process in run.descendants() if "rankguard.launcher.health.nvml_process" in process.cmdline()]


@pytest.mark.parametrize(
    ("listed", "places"),
    [
        ("2, 0", [2, 0]),
        ("1gpu,02", [1, 2]),
        ("0,-1,1", [0]),
        ("0,7,1", [0]),
        ("1,1", []),
        ("", []),
        ("NoDevFiles", []),
        ("GPU-b,GPU-ab", [2, 1]),
        ("GPU-a", []),
    ],
)
def test_the_visible_devices_are_read_as_cuda_reads_them(listed, places):
    assert visible_gpus.choose(visible_gpus.entries(listed), ["GPU-aa", "GPU-ab", "GPU-b"]) == places


def test_which_ranks_a_gpu_serves():
    served = [[list(visible_gpus.local_ranks_on(gpu, gpus, ranks)) for gpu in range(gpus)] for gpus, ranks in SHAPES]
    assert served == [[[0], [1]], [[0], [1], []], [[0, 2], [1]], [[0], [0]]]


SHAPES = [(2, 2), (3, 2), (2, 3), (2, 1)]


@pytest.mark.parametrize(
    ("state", "listed", "words"),
    [
        ({"1.error": NVML_ERROR_GPU_IS_LOST}, None, "GPU 1 cannot be opened: GPU is lost"),
        ({"init": HANG}, None, "NVML did not answer in 1 s (--gpu_check_timeout)"),
        *(
            pytest.param(*case, marks=long)
            for case in [
                ({"3.remap_failed": 1}, "0,3", f"{name_of(3)} has memory that could not be remapped"),
                ({"2.action": 1}, "GPU-20c0", f"{name_of(2)} needs a reset, says the driver"),
                ({"2.error": NVML_ERROR_GPU_IS_LOST}, "GPU-20c0", "GPU 2 cannot be opened"),
                ({"0.error": NVML_ERROR_NO_PERMISSION, "2.action": 2}, "0,1", f"{name_of(2)} needs a reboot"),
            ]
        ),
    ],
)
def test_a_host_with_a_failed_gpu_does_not_join(launch, gpus, state, listed, words):
    for name, number in state.items():
        gpus.set(name, number)
    flags = ["--gpu_check_timeout=1"] if "init" in state else []
    variables = {"CUDA_VISIBLE_DEVICES": listed} if listed else {}
    run = launch("--worker_num=2", *flags, "true", **gpus.variables, **variables)
    assert run.code == 1 and f"this host failed its GPU check: {words}" in run.console
    assert not run.started()


@long
@pytest.mark.parametrize(
    ("state", "listed", "warning"),
    [
        ({"2.error": NVML_ERROR_GPU_IS_LOST}, None, None),
        ({"0.error": NVML_ERROR_GPU_IS_LOST}, "3,1", None),
        ({"2.error": NVML_ERROR_GPU_IS_LOST}, "3,1,2", None),
        ({"init": HANG}, "", None),
        ({"init": NVML_ERROR_DRIVER_NOT_LOADED}, None, None),
        ({"init": NVML_ERROR_DRIVER_NOT_LOADED}, "0", "NVML does not start: Driver Not Loaded"),
        ({"init": NVML_ERROR_LIB_RM_VERSION_MISMATCH}, None, "version mismatch"),
        ({"init": CRASH}, None, "the process that calls NVML has ended"),
        ({"0.old": 1}, None, f"{name_of(0)} will report no Xids: Not Supported"),
        ({"1.remap_pending": 1, "1.action": 4}, None, f"{name_of(1)} can be used, but should be reset"),
        ({"3.model": 1, "0.action": 1}, "0", "set CUDA_DEVICE_ORDER=PCI_BUS_ID"),
        ({}, "0,9", "CUDA_VISIBLE_DEVICES names 9, which is none of this host's 4 GPUs"),
        ({}, "MIG-1234", "names MIG instances"),
    ],
)
def test_what_does_not_keep_a_host_out(launch, gpus, state, listed, warning):
    for name, number in state.items():
        gpus.set(name, number)
    variables = {} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}
    run = launch("--worker_num=2", "true", **gpus.variables, **variables).assert_finished()
    assert [warning in said for said in run.warnings()] == [True] if warning else not run.warnings()


@long
def test_the_scripts_own_choice_of_gpus_counts_and_the_check_can_be_turned_off(launch, script, gpus):
    task = script("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '3'")
    gpus.set("3.action", 1)
    assert f"{name_of(3)} needs a reset" in launch(task, **gpus.variables).console
    launch("--gpu_check_timeout=0", task, **gpus.variables).assert_finished()


@long
def test_a_host_without_gpus_runs_no_nvml_process(start):
    run = start("--worker_num=2", *JOB, faults=[HOLD], CUDA_VISIBLE_DEVICES="")
    wait_for((run.folder / "injected_0").exists)
    assert not probe_of(run)
    release(run).assert_finished()


def test_an_xid_gets_the_rank_on_that_gpu_a_new_process(held, gpus, unbroken):
    run = held(CUDA_VISIBLE_DEVICES="3,2")
    gpus.raise_xids(0, 79)  # another job's
    gpus.raise_xids(3, 45, 92, 92, 999)
    gpus.raise_xids(2, 94, 31, 43)
    run.wait().assert_finished()
    assert results_in(run.folder, "numpy_job") == unbroken
    assert (run.blamed(), run.started()) == ([("device", 1)], [0, 1, 1])
    assert run.events("fault")[0]["message"] == f"{name_of(2)} reports Xid 94 (a contained memory error)"
    assert [said.partition("Xid ")[2].split()[0] for said in run.warnings()] == ["92", "999", "94", "43"]


@long
def test_an_error_that_the_rank_reports_too_is_one_fault(held, gpus, unbroken):
    run = held(then=[("sticky", 0, "top", 6), ("sleep", 1, "top", 9)])
    (probe,) = probe_of(run)
    probe.terminate()  # as a scheduler does to every process
    gpus.raise_xids(0, 13)
    (run.folder / "go").touch()
    wait_for((run.folder / "injected_2").exists)
    gpus.raise_xids(1, 8)  # its turn comes after that of the first
    assert results_in(run.wait().assert_finished().folder, "numpy_job") == unbroken
    assert (run.blamed(), run.started()) == ([("device", 0), ("device", 1)], [0, 1, 0, 1])


@long
def test_a_second_link_error_ends_the_job(held, gpus):
    run = held(then=[("sleep", 0, "top", 8)])
    gpus.raise_xids(1, 74, 74, 74)
    wait_for((run.folder / "injected_1").exists)
    gpus.raise_xids(1, 74)
    assert run.wait().code == 75 and run.verdict_line("cause").endswith("Xid 74 (an NVLink error) again")
    assert run.recoveries() == [("replica", 5)] and run.saved_steps() == [8]


@long
def test_a_first_link_error_is_forgotten_in_time(held, gpus, script, unbroken):
    source = """
        import runpy, rankguard.launcher.health.gpu_monitor as monitor
        monitor._REPEAT_SECONDS = 0.5  # less than lies between two restarts
        runpy.run_module("rankguard", run_name="__main__")
    """
    run = held(then=[("sleep", 0, "top", 8)], launcher=[sys.executable, script(source, "launcher.py")])
    gpus.raise_xids(1, 74)
    wait_for((run.folder / "injected_1").exists)
    gpus.raise_xids(1, 74)
    assert results_in(run.wait().assert_finished().folder, "numpy_job") == unbroken
    assert run.blamed() == [("device", 1)] * 2


def test_each_xid_for_which_nvidia_wants_a_reset_or_a_reboot_takes_the_host_out():
    numbers = (46, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 150, 151, 155, 156, 158)
    assert {xids.look_up(number).action for number in numbers} == {xids.XidAction.LEAVE}


def test_the_manual_has_the_table():
    rows = re.findall(r"^\| (\d[\d, to]*) \|", (ROOT / "docs/gpus.md").read_text(), re.MULTILINE)
    spans = [re.findall(r"(\d+)(?: to (\d+))?", row) for row in rows]
    listed = [{n for first, last in row for n in range(int(first), int(last or first) + 1)} for row in spans]
    for action in set(xids.XidAction) - {xids.XidAction.REPORT}:
        assert {number for number, xid in xids.XIDS.items() if xid.action is action} in listed


def test_link_errors_that_the_driver_finds_harmless_cost_nothing(held, gpus, unbroken):
    run = held()
    for count, number in enumerate(range(144, 150), 1):
        gpus.raise_xids(1, number, number)
        wait_for(lambda count=count: len(run.warnings()) == count)
    assert results_in(release(run).assert_finished().folder, "numpy_job") == unbroken
    assert (run.blamed(), run.started()) == ([], [0, 1])


@long
@pytest.mark.parametrize("is_late", [False, True])
def test_a_link_error_for_which_the_driver_wants_a_reset_ends_the_job(held, gpus, is_late):
    run = held()
    gpus.set("1.remap_pending", 1).set("1.action", int(not is_late)).raise_xids(1, 145)
    if is_late:
        wait_for(lambda: len(run.warnings()) == 2)  # the second is from the first check
        gpus.set("1.action", 1).raise_xids(1, 154)
    assert run.wait().code == 75 and run.verdict_line("cause").endswith("and needs a reset, says the driver")
    assert is_late or f"{name_of(1)} reports Xid 145" in run.verdict_line("cause")
    assert run.saved_steps()


@pytest.mark.parametrize(
    "sign", ["an Xid", *(pytest.param(s, marks=long) for s in ("the wait", "sticky", "device", "exit"))]
)
def test_a_lone_host_that_loses_a_gpu_saves_and_exits_75(held, launch, gpus, unbroken, tmp_path, sign):
    saved = f"--checkpoint_dir={tmp_path / 'saved'}"
    then = [(sign, 1, "top", 6), ("sleep", 0, "top", 7)]
    run = held(saved, then=then if " " not in sign else [])
    gpus.set("1.error", NVML_ERROR_GPU_IS_LOST)
    if sign == "an Xid":
        gpus.raise_xids(1, 79)
    elif sign == "the wait":
        gpus.set("wait", NVML_ERROR_GPU_IS_LOST)
    else:
        (run.folder / "go").touch()
    assert run.wait().code == 75 and run.verdict_line("culprit").startswith("rank 1 ")
    assert run.verdict_line("cause").startswith(name_of(1)) and "reset" in run.verdict_line("hint")
    again = launch("--worker_num=2", saved, *JOB).assert_finished()
    assert again.events("resumed")[0]["step"] >= 5 and results_in(again.folder, "numpy_job") == unbroken


@long
def test_nvml_that_hangs_after_a_fault_holds_up_only_the_new_process(held, gpus):
    run = held("--gpu_check_timeout=5", then=[("exit", 1, "top", 6)])
    (probe,) = probe_of(run)
    gpus.set("0.error", HANG)
    assert release(run).code == 75 and "NVML did not answer in 5 s" in run.verdict_line("cause")
    assert run.blamed()[0] == ("exit", 1) and run.saved_steps() and not probe.is_running()


@long
def test_a_job_outlives_its_nvml_process(held, unbroken):
    run = held(then=[("sticky", 1, "top", 7)])
    os.kill(probe_of(run)[0].pid, signal.SIGKILL)
    wait_for(run.warnings)
    assert results_in(release(run).assert_finished().folder, "numpy_job") == unbroken


@long
def test_a_script_without_the_api_is_ended_only_for_a_failed_gpu(start, gpus):
    run = start("--worker_num=2", "--max_restarts=3", "sleep", "600", **gpus.variables)
    wait_for(lambda: len(run.started()) == 2)
    gpus.raise_xids(0, 31)
    wait_for(run.warnings)
    gpus.raise_xids(1, 48)
    assert run.wait().code == 75 and "Xid 48 (a double-bit ECC error)" in run.events("job_ended")[0]["reason"]
    assert len(run.started()) == 2


@pytest.mark.parametrize("node", [1, pytest.param(0, marks=long)])
def test_a_lost_gpu_takes_its_host_out_and_a_spare_goes_on(cluster, new_gpus, unbroken, node):
    cluster.plan(*JOB, flags=["--spares=2", "--snapshot_every=1"], faults=[HOLD])
    gpus = [new_gpus(f"gpus{index}") for index in range(4)]
    *hosts, unfit, spare = (
        cluster.start(f"host{index}", f"--node_rank={index}", size=1, total=2, **gpus[index].variables)
        for index in range(4)
    )
    bad = hosts[node]
    good = hosts[1 - node]
    cluster.wait_for_fault()
    wait_for(lambda: unfit.events("spare_joined") and len({e["time"] for e in good.events("spare_joined")}) == 2)
    gpus[2].set("0.action", 1)  # the spare whose turn it is, or else the other takes the ranks at once
    gpus[node].set("0.error", NVML_ERROR_GPU_IS_LOST).raise_xids(0, 79)
    assert cluster.results(good, spare, name="numpy_job") == unbroken
    assert bad.wait().code == 75 and "Xid 79" in bad.events("host_left")[0]["reason"]
    assert good.blamed()[0] == ("host", node) and "fallen off the bus" in good.events("fault")[0]["message"]
    assert good.recoveries()[-1][1] >= 3 and good.started().count(1 - node) == 1
    assert len(good.started()) == 3


@long
def test_a_jobs_only_host_saves_for_its_spare(cluster, new_gpus, unbroken):
    cluster.plan(*JOB, flags=["--spares=1", "--snapshot_every=1", "--checkpoint_dir=../saved"], faults=[HOLD])
    gpus = new_gpus()
    first = cluster.start("first", "--node_rank=0", total=2, **gpus.variables)
    cluster.wait_for_fault()
    spare = cluster.start("spare", total=2)
    wait_for(lambda: first.events("spare_joined"))
    gpus.raise_xids(0, 95)
    assert cluster.results(spare, name="numpy_job") == unbroken
    assert first.wait().code == 75 and spare.recoveries()[0] in (("checkpoint", 4), ("checkpoint", 5))
