"""A job of large collectives, most of whose time is spent inside them. It runs until the test says stop.

With a number of steps as its argument, it is the plain reference instead.
"""

import contextlib
import gc
import os
import socket
import sys

import faults
import psutil
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the group alive, and the exit could abort
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankguard


def build():
    torch.manual_seed(faults.RANK)
    layers = [nn.Linear(64, 1024), nn.BatchNorm1d(1024), nn.Dropout(0.1), nn.Linear(1024, 1024), nn.Linear(1024, 1)]
    model = DistributedDataParallel(nn.Sequential(*layers))
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    return model, torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), pairs[faults.RANK // 2]


def backward(model, pair):
    inputs = torch.randn(8, 64)
    dist.all_reduce(inputs, group=pair)
    loss = (model(inputs) - inputs[:, :1]).square().mean()
    loss.backward()
    return loss


def own_connection():
    """A TCP connection of the script's own, with both ends in this process."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname(), timeout=60), server.accept()[0]


@rankguard.resilient
def train(job):
    model, optimizer, pair = build()
    job.protect(model=model, optimizer=optimizer)
    near, far = job.once(own_connection)
    measured = None  # the generation
    job.ignore("measured")
    for step in job.steps(10**9):
        with job.attempt() if os.environ["TEST_STAYS"] else contextlib.nullcontext():
            near.sendall(b"x")
            assert far.recv(4096).endswith(b"x")
            faults.at("top", step)
            loss = backward(model, pair)
            dist.all_reduce(stop := torch.tensor(int((faults.OUT / "stop").exists())))
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()
                faults.trace("update", step=step)
                if stop:
                    job.finish()
            if measured != job.generation:
                measured = job.generation
                me = psutil.Process()
                usage = {"fds": me.num_fds(), "threads": me.num_threads(), "MiB": me.memory_info().rss >> 20}
                faults.trace("usage", generation=job.generation, **usage)
    faults.trace("end", steps=job.step)
    return model, optimizer


def train_plainly(steps):
    dist.init_process_group("gloo")
    model, optimizer, pair = build()
    for _ in range(steps):
        backward(model, pair)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


faults.save_result("endurance", {"state": train_plainly(int(sys.argv[1])) if sys.argv[1:] else train()})
gc.collect()  # the wrappers, which hold the groups
dist.barrier()
dist.destroy_process_group()
