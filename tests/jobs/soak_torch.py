"""For `make soak`: `soak_torch.py ddp|fsdp STEPS`, with a shuffled loader, dropout and batch norm."""

import sys

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankguard

BATCHES = 20


@rankguard.resilient(backend="gloo")
def train(job, layout, steps):
    torch.manual_seed(0)
    data = TensorDataset(*torch.randn(2, BATCHES * 8 * job.world_size, 32))
    model = nn.Sequential(nn.Linear(32, 128), nn.BatchNorm1d(128), nn.Dropout(0.1), nn.ReLU(), nn.Linear(128, 32))
    model = DistributedDataParallel(model) if layout == "ddp" else fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(job.rank)
    job.protect(model=model, optimizer=optimizer)
    for _, (inputs, targets) in job.batches(DataLoader(data, 8, sampler=DistributedSampler(data)), steps // BATCHES):
        with job.attempt():
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            with job.update(loss):
                optimizer.step()
                optimizer.zero_grad()


train(sys.argv[1], int(sys.argv[2]))
