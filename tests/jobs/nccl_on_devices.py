"""A job of tests/gpu: `nccl_on_devices.py LAYOUT UPDATE`. It uses whatever device its group has."""

import os
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import faults
import torch
import torch.distributed as dist
from torch import nn

import rankguard

LAYOUT, UPDATE = sys.argv[1:]
torch.use_deterministic_algorithms(True)


def distribute(net, device, size):
    if LAYOUT == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    from torch.distributed.fsdp import fully_shard

    return fully_shard(net, mesh=dist.init_device_mesh(device.type, (size,)))


def capture_sum(tensor):
    dist.all_reduce(tensor)  # NCCL cannot connect during a capture
    graph = torch.cuda.CUDAGraph()
    api = torch.get_device_module(tensor.device)
    api.synchronize()
    with api.stream(api.Stream()):
        graph.capture_begin()
        dist.all_reduce(tensor)
        graph.capture_end()
    return graph


def pass_on(tensor, job):
    following = dist.P2POp(dist.isend, tensor.clone(), (job.rank + 1) % job.world_size)
    for work in dist.batch_isend_irecv([following, dist.P2POp(dist.irecv, tensor, (job.rank - 1) % job.world_size)]):
        work.wait()


@rankguard.resilient
def train(job):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2)).to(job.device)
    model = distribute(net, job.device, job.world_size)
    optimizer = torch.optim.AdamW(model.parameters())
    other = dist.new_group()
    shared = torch.zeros(4, device=job.device)
    graph = capture_sum(shared) if UPDATE == "graph" else None
    state = job.protect(model=model, optimizer=optimizer, total=torch.zeros(4, device=job.device))
    torch.manual_seed(job.rank)
    for step in job.steps(8):
        with job.attempt():
            loss = model(torch.randn(16, 8, device=job.device)).square().mean()
            faults.at("collectives", step)
            dist.all_reduce(loss.detach().clone(), group=other)
            loss.backward()
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()
                faults.at("update", step)
                shared.fill_(step)
                if graph:
                    graph.replay()
                elif UPDATE == "send":
                    pass_on(shared, job)
                state.total += shared
    weights = [weight.to_local() if LAYOUT == "fsdp" else weight for weight in model.parameters()]
    return {"weights": [weight.cpu() for weight in weights], "total": state.total.cpu()}


faults.save_result("nccl", train())
