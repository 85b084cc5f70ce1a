"""What a step, a digest and a copy cost on a real device, as torch's profiler counts it."""

import contextlib

import launching
import pytest
import torch
from launching import JOBS
from stand_in_device import StandInDevice

from rankguard.state.format.device_buffer import DeviceBuffer
from rankguard.state.format.finite import not_finite_among
from rankguard.state.format.rank_file import named_tensors
from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.worker.frameworks.torch.state.readback import copy_to_host
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, flat_bytes


@pytest.fixture
def codec(device):
    with StandInDevice() if device == "cpu" else contextlib.nullcontext():
        yield TensorCodec(torch.device(device))


def test_the_device_hashes_checks_and_copies_its_state_as_the_host_would(device, codec):
    weight = torch.randn(2500, 2001, device=device)
    mask = torch.tensor([0, -torch.inf], device=device).half()
    state = [weight, weight.bfloat16().view(-1)[1:], weight[:3] > 0, weight[0, 0].double(), mask]
    packed = pack(state, codec, fetch=False)
    assert packed.digests() == Packed.from_bytes(packed.to_bytes()).digests()
    assert not_finite_among({name: tensor for name, tensor, _ in named_tensors("", packed)}) == ["item//4"]
    packed.detach()
    before = weight.clone()
    weight += 1
    assert all(isinstance(buffer, DeviceBuffer) for buffer in packed.buffers)
    assert torch.equal(unpack(packed, codec)[0], before)


def test_a_step_has_one_pinned_copy_and_no_wait_for_the_whole_device(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    run = launching.start(tmp_path, "--worker_num=1", "--snapshot_every=1000", JOBS / "profiled.py", device, **hidden)
    (profile,) = run.wait().assert_finished().traced("profile")
    calls = profile["calls"]
    assert any(name.startswith("aten::") for name in calls)
    copies = {name: count for name, count in calls.items() if name.startswith("Memcpy DtoH")}
    assert copies == ({"Memcpy DtoH (Device -> Pinned)": profile["steps"]} if device == "cuda" else {})
    assert calls.get("cudaDeviceSynchronize", 0) <= 2  # the profiler's own, as it stops


@pytest.mark.gpu
def test_a_small_copy_waits_for_its_own_stream_and_for_no_other(cuda):
    value = torch.zeros(1, dtype=torch.uint8, device=cuda)
    copy_to_host([flat_bytes(value.fill_(1))])  # the first pins memory and loads kernels, which may wait for the device
    torch.cuda._sleep(1)
    with torch.cuda.stream(other := torch.cuda.Stream()):
        torch.cuda._sleep(4_000_000_000)
    torch.cuda._sleep(100_000_000)
    assert copy_to_host([flat_bytes(value.fill_(7))]) == [b"\7"]
    assert not other.query()
    other.synchronize()
