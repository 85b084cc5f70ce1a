"""Recipes whose state is sharded, or differs between groups of ranks. Each has 12 steps, and needs 4 ranks."""

import os
import random

import faults
import numpy as np
import torch
import torch.distributed as dist
from faults import at
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS = int(os.environ.get("TEST_STEPS", "12"))
STILL_STEP = int(os.environ.get("TEST_STILL", "-1"))
LAYOUTS = {}


def net(seed=0):
    """Its sizes do not divide evenly, and the last layer has fewer rows than there are ranks."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 10), nn.Dropout(0.1), nn.Linear(10, 3))


def sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def grid(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def own_pieces(model, optimizer):
    def piece(tensor):
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    state = getattr(optimizer, "optim", optimizer).state
    moments = [{name: piece(value) for name, value in state.get(p, {}).items()} for p in model.parameters()]
    return {"model": [piece(p) for p in model.parameters()], "moments": moments}


def layout(build):
    """`build` gives the model, the rank's data seed, and perhaps its optimizer, its group and its way to a loss."""

    def train(job):
        model, seed, options = build(job)
        optimizer = options.get("optimizer") or torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
        faults.weights_to_corrupt[:] = own_pieces(model, optimizer)["model"]
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)
        declared = job.per_group(model, options["group"]) if "group" in options else model
        state = job.protect(optimizer=optimizer, model=declared, schedule=schedule, seen=0)
        for seed_with in (torch.manual_seed, np.random.seed, random.seed):
            seed_with(100 + seed)
        for step in job.steps(STEPS):
            at("top", step)
            loss = options.get("backward", backward)(model, torch.randn(5, 7), step)
            at("vote", step)
            with job.update(loss):
                if step != STILL_STEP:
                    optimizer.step()
                at("update", step)
                schedule.step()
                optimizer.zero_grad()
                state.seen += 1
            at("tail", step)
        return own_pieces(model, optimizer) | {"seen": state.seen, "rate": schedule.get_last_lr()}

    LAYOUTS[build.__name__] = train


def backward(model, inputs, step):
    def inject_in_backward(module, arguments, output):
        output.register_hook(lambda _: at("backward", step))

    middle = [part for part in model.modules() if isinstance(part, nn.Dropout | nn.Tanh)][-1]
    with middle.register_forward_hook(inject_in_backward):
        loss = model(inputs).square().mean()
    at("forward", step)
    loss.backward()
    return loss


@layout
def ddp(job):
    return DistributedDataParallel(net()), job.rank, {}


@layout
def fsdp(job):
    return sharded(net(), init_device_mesh("cpu", (job.world_size,))), job.rank, {}


@layout
def hsdp(job):
    return sharded(net(), grid("replicate", "shard")), job.rank, {}


@layout
def tensor_parallel(job):
    """The last layer stays a plain one, equal on all ranks."""
    return split(net(), init_device_mesh("cpu", (job.world_size,))), 0, {}


@layout
def fsdp_over_tensor_parallel(job):
    mesh = grid("data", "tensor")
    return sharded(split(net(), mesh["tensor"]), mesh["data"]), job.rank // 2, {}


@layout
def zero(job):
    model = DistributedDataParallel(net())
    return model, job.rank, {"optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)}


@layout
def experts(job):
    """Two models, each wrapped on its own pair of ranks. Nothing is declared."""
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][job.rank % 2]
    return DistributedDataParallel(net(job.rank % 2), process_group=group), job.rank, {}


@layout
def pipeline(job):
    """Two stages of different shapes, each on two ranks that average their gradients by hand."""
    stage = job.rank % 2
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][stage]

    def staged(model, inputs, step):
        if stage:
            dist.recv(hidden := torch.empty(5, 16), job.rank - 1)
            loss = backward(model, hidden.requires_grad_(), step)
            dist.send(hidden.grad, job.rank - 1)
        else:
            dist.send((hidden := model(inputs)).detach(), job.rank + 1)
            dist.recv(gradient := torch.empty(5, 16), job.rank + 1)
            at("forward", step)
            at("backward", step)
            hidden.backward(gradient)
            loss = None
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=group)
        return loss

    return net()[2:] if stage else net()[:2], job.rank, {"group": group, "backward": staged}


@layout
def undeclared(job):
    """The ranks' models are equal for 4 steps, and then part."""

    def parting(model, inputs, step):
        return backward(model, inputs + (job.rank if step >= 4 else 0), step)

    return net(), 0, {"backward": parting}
