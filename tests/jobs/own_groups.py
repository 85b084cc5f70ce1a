"""A script that keeps its own set-up and clean-up of process groups, `inside` the resilient function or `before` it."""

import os
import sys
from datetime import timedelta

import faults
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel

import rankguard

PLACE, *HABITS = sys.argv[1:]


def set_up():
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    size = int(os.environ.get("WORLD_SIZE", "1"))
    init_process_group("gloo", init_method="env://", rank=faults.RANK, world_size=size, timeout=timedelta(minutes=2))
    dist.barrier()
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("gloo", faults.RANK, size)


if PLACE == "before":
    set_up()
if "all_reduce" in HABITS:
    dist.all_reduce(torch.ones(1))
if "new_group" in HABITS:
    dist.new_group([0])


@rankguard.resilient
def train(job):
    if PLACE == "inside":
        set_up()
    everyone = dist.new_group()
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=everyone)
    optimizer = torch.optim.Adam(model.parameters())
    job.protect(model=model, optimizer=optimizer)
    try:
        for step in job.steps(6):
            faults.at("step", step)
            model(torch.full((2,), float(step + job.rank))).square().sum().backward()
            with job.update():
                optimizer.step()
                optimizer.zero_grad()
        faults.at("before_destroy")
    finally:
        destroy_process_group(everyone)
        if PLACE == "inside":
            destroy_process_group()
            assert not dist.is_initialized()
    return model


faults.save_result("own_groups", {"model": train()})
if PLACE == "before":
    dist.barrier()
    destroy_process_group()
faults.trace("end", initialized=dist.is_initialized())
