"""A repair over real NCCL. tests/recovery/test_device_transfers.py runs the same job on CPU tensors."""

import functools

import launching
import pytest
import torch
from launching import JOBS, results_in

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")]

RANKS = min(torch.cuda.device_count(), 3)
KILL = ("exit", 1, "top", 4)


def run_job(folder, *words, faults=()):
    arguments = [f"--worker_num={RANKS}", "--snapshot_every=off", JOBS / "device_repair.py", "average", *words]
    return launching.start(folder, *arguments, faults=faults).wait().assert_finished()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return functools.cache(lambda: results_in(run_job(tmp_path_factory.mktemp("unbroken")).folder, "repaired"))


@pytest.mark.parametrize(
    ("block", "faults"),
    [
        ("block", [KILL]),
        ("no_block", [KILL]),
        ("block", [("user", 1, "update", 4)]),
        ("block", [KILL, ("exit", 1, "batch", 3)]),
        pytest.param(
            "block",
            [KILL, ("exit", 0, "batch", 3)],
            marks=pytest.mark.skipif(RANKS < 3, reason="a second donor needs a third GPU"),
        ),
    ],
    ids=["replacement", "all_enter_again", "receiver_stays", "receiver_dies", "donor_dies"],
)
def test_a_repair_goes_from_gpu_to_gpu(unbroken, tmp_path, block, faults):
    run = run_job(tmp_path, block, faults=faults)
    assert len(unbroken()) == RANKS
    assert results_in(run.folder, "repaired") == unbroken()
    assert run.blamed() == [fault[:2] for fault in faults]
    assert {source for source, _ in run.recoveries()} == {"replica"}
    assert run.traced("received")[0]["peers"] == [rank for rank in range(RANKS) if rank != 1]
    assert {entry["size"] for entry in run.traced("received through the host")} == {
        256 * 256 * 4
    }  # the job's one array
