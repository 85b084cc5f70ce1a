"""CUDA, NCCL and NVML, as far as one GPU can show them."""

import functools
import os
import statistics
import sys

import launching
import pytest
import torch
import torch.distributed as dist
from launching import JOBS, results_in

import rankguard
from rankguard.state.format.device_buffer import in_host_memory
from rankguard.worker.frameworks.torch import nccl, private
from rankguard.worker.frameworks.torch.communicators import Communicators
from rankguard.worker.frameworks.torch.group import TorchGroup
from rankguard.worker.frameworks.torch.state import staging

gpu = pytest.mark.gpu
with_replicas = pytest.mark.parametrize("ranks", [1, 2])


def run_job(folder, device, ranks, *faults, flags=(), ballast=0):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    arguments = [f"--worker_num={ranks}", *flags, JOBS / "on_device.py", device, ballast]
    return launching.start(folder, *arguments, faults=faults, **hidden).wait().assert_finished()


@pytest.fixture(scope="module")
def unbroken(device, tmp_path_factory):
    return functools.cache(lambda ranks: run_job(tmp_path_factory.mktemp("unbroken"), device, ranks))


@pytest.fixture
def train(device, unbroken, tmp_path):
    """Asserts that the faults occurred, and that weights, moments and generators end in the bits of a run with none."""

    def run_through(ranks, *faults):
        run = run_job(tmp_path, device, ranks, *faults, flags=["--snapshot_every=4"])
        assert len(results := results_in(run.folder, "on_device")) == ranks
        assert results == results_in(unbroken(ranks).folder, "on_device")
        assert ("nccl" in run.traced("end")[0]["backend"]) == (device == "cuda" and ranks == 1)
        return run

    return run_through


@with_replicas
def test_state_and_generators_come_through_a_kill(train, ranks):
    run = train(ranks, ("exit", 0, "backward", 6))
    assert run.blamed() == [("exit", 0)]
    assert run.recoveries() == [("snapshot", 4) if ranks == 1 else ("replica", 6)]


@with_replicas
def test_a_device_side_assert_costs_its_rank_a_new_process(train, device, ranks):
    run = train(ranks, ("user", 0, "index", 6))
    assert run.blamed() == [("user", 0)]
    assert ("device-side assert triggered" if device == "cuda" else "IndexError") in run.events("fault")[0]["message"]
    assert run.started()[ranks:] == [0] * (device == "cuda")


def test_a_rank_that_ran_out_of_memory_goes_on_in_its_process(train):
    run = train(1, ("memory", 0, "hoard", 6))
    assert (run.blamed(), run.recoveries(), run.started()) == ([("memory", 0)], [("own", 6)], [0])


def test_groups_are_aborted_and_made_again_and_nothing_piles_up(train):
    steps = range(2, 11)
    run = train(1, *(("communication", 0, "collective", step) for step in steps))
    assert (run.recoveries(), run.started()) == ([("own", step) for step in steps], [0])
    early, *_, late = run.traced("step")[3:]
    for held in ("threads", "files"):
        assert late[held] - early[held] < len(steps) - 2


def test_a_snapshot_pins_little_memory_and_its_stall_is_shown(device, tmp_path, capsys):
    mebibytes = 1024 if device == "cuda" else 40
    run = run_job(tmp_path, device, 1, flags=["--snapshot_every=2", "--checkpoint_dir=saved"], ballast=mebibytes)
    stalls = [entry["waited"] for entry in run.traced("step") if entry["step"] in (6, 8, 10)]
    with capsys.disabled():
        print(f"\na snapshot of {mebibytes} MiB on {device} stalls training for {statistics.median(stalls):.3f} s")
    assert not [said for said in run.warnings() if "snapshot" in said]
    assert run.traced("end")[0]["pinned"] // staging.SLAB_BYTES == (2 if device == "cuda" else 0)
    assert torch.equal(rankguard.load(tmp_path / "saved")["ballast"], 12 + torch.arange(mebibytes << 18).int())


@gpu
def test_the_side_stream_waits_for_the_work_that_is_queued(cuda):
    data = torch.zeros(3 * staging.SLAB_BYTES, dtype=torch.uint8, device=cuda)
    for value in (1, 2):  # the first pins memory, which may wait for the device by itself
        torch.cuda._sleep(500_000_000)
        data.fill_(value)
        assert [(chunk == value).all() for chunk in in_host_memory([staging.DeviceBytes(data)])] == [True] * 3


@gpu
def test_the_side_stream_is_none_of_those_that_nccl_or_fully_shard_may_get(cuda):
    _, highest = torch.cuda.Stream.priority_range()
    theirs = {torch.cuda.Stream(priority=priority).cuda_stream for priority in (0, -1, highest) for _ in range(32)}
    assert staging.side_stream(torch.device(cuda, 0)).cuda_stream not in theirs


@gpu
def test_what_we_rely_on_in_torchs_nccl_group(cuda, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    world = dist.group.WORLD
    for place in ("cpu", cuda):
        before = private.collectives_begun(world)
        dist.all_reduce(torch.ones(1, device=place))
        assert private.collectives_begun(world) == before + 1
    backend = private.nccl_backend(world)
    assert private.was_used(backend) and private.backend_error(backend) is None
    assert nccl.version_warning(torch.cuda.nccl.version()) is None
    communicators = Communicators(lambda: torch.device(cuda, 0))
    communicators.connect(backend)
    communicators.abort([backend])
    communicators.wait_until_aborted()
    assert private.all_groups() == [world]
    with pytest.raises(RuntimeError, match="NCCL communicator was aborted"):
        dist.all_reduce(torch.ones(1, device=cuda))
    private.take_backends(world)
    dist.destroy_process_group()


@gpu
def test_a_hand_over_and_the_probe_get_past_a_busy_stream(cuda):
    group = TorchGroup(None)
    data = torch.ones(1 << 20, dtype=torch.uint8, device=group.device)

    def read():
        with group.passing_stuck_work():
            return all((chunk == 1).all() for chunk in in_host_memory([staging.DeviceBytes(data)]))

    assert read()  # the first pins memory, which may wait for the device by itself
    group.synchronize()
    torch.cuda._sleep(20_000_000_000)
    frame = (lambda: sys._getframe())()
    assert read() and launching.wait_for(lambda: group.waits_for_peers(frame))
    assert not torch.cuda.current_stream().query()
    group.synchronize()


@gpu
def test_the_real_nvml_finds_this_gpu_fit_and_lets_us_hear_its_xids(cuda, launch):
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    for listed, known in ((uuid, True), (os.environ.get("CUDA_VISIBLE_DEVICES", "0"), True), ("GPU-none", False)):
        warnings = launch("true", CUDA_VISIBLE_DEVICES=listed).assert_finished().warnings()
        assert ["is none of this host's" in said for said in warnings] == ([] if known else [True])
