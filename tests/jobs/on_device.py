"""The job of tests/gpu: `on_device.py DEVICE [BALLAST_MIB]`. NCCL takes one rank a GPU, so more share it over gloo."""

import os
import sys
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
sys.path.append(str(Path(__file__).parents[1] / "helpers"))

import faults
import psutil
import torch
import torch.distributed as dist
from stand_in_device import StandInDevice
from torch import nn

import rankguard

DEVICE = torch.device(sys.argv[1], 0)
BALLAST = int("".join(sys.argv[2:]) or 0) << 20
ON_GPU = DEVICE.type == "cuda"
STEPS = 12

if not ON_GPU:
    StandInDevice().__enter__()
torch.use_deterministic_algorithms(True)
torch.manual_seed(faults.RANK)


def inject(step, group):
    faults.at("backward", step)
    if faults.due("index", step):
        torch.ones(2, device=DEVICE)[torch.tensor([2], device=DEVICE)].item()
    if faults.due("hoard", step):
        hoard = []
        size = 1 << (28 if ON_GPU else 60)
        while True:
            hoard.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
    if faults.due("collective", step):
        if ON_GPU:
            torch.cuda._sleep(500_000_000)  # so that the abort finds the collective unfinished
        dist.all_reduce(torch.ones(1 << 20, device=DEVICE), group=group, async_op=True)
        raise faults.ERRORS["communication"]()


@rankguard.resilient(backend="gloo" if int(os.environ["WORLD_SIZE"]) > 1 else None)
def train(job):
    net = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(net.to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters())
    group = dist.new_group()
    noise = torch.Generator(DEVICE).manual_seed(job.rank)
    ballast = torch.arange(BALLAST // 4, dtype=torch.int32, device=DEVICE)
    job.protect(model=model, optimizer=optimizer, noise=noise, ballast=ballast)
    ended = time.monotonic()
    for step in job.steps(STEPS):
        waited = time.monotonic() - ended
        process = psutil.Process()
        inputs = torch.randn(16, 8, device=DEVICE) + torch.rand(16, 8, device=DEVICE, generator=noise)
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        inject(step, group)
        dist.all_reduce(loss := loss.detach(), group=group)
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()
            ballast += 1
        faults.trace("step", step=step, waited=waited, threads=process.num_threads(), files=process.num_fds())
        ended = time.monotonic()
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"] if ON_GPU else 0
    faults.trace("end", backend=dist.get_backend(), pinned=pinned)
    moments = [value for state in optimizer.state.values() for value in state.values()]
    draws = [torch.rand(4, device=DEVICE), torch.rand(4, device=DEVICE, generator=noise), torch.rand(4)]
    return {"model": net.state_dict().values(), "moments": moments, "draws": draws}


faults.save_result("on_device", {name: [tensor.cpu() for tensor in tensors] for name, tensors in train().items()})
