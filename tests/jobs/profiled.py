"""`profiled.py DEVICE` traces which operators and copies some steps have run. The script itself reads no result."""

import sys
from collections import Counter

import faults
import torch
from torch import nn

import rankguard

DEVICE = torch.device(sys.argv[1])
PROFILED = range(9, 15)  # between two audits


@rankguard.resilient
def train(job):
    net = nn.Sequential(nn.Linear(8, 64), *(nn.BatchNorm1d(64) for _ in range(53)), nn.Dropout(0.1), nn.Linear(64, 1))
    net.register_buffer("table", torch.rand(512, 64))
    model = nn.parallel.DistributedDataParallel(net.to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(DEVICE.type)
    job.protect(model=model, optimizer=optimizer, scaler=scaler)
    profiler = torch.profiler.profile()
    job.ignore("profiler")
    total = torch.zeros((), device=DEVICE)
    for step in job.steps(PROFILED.stop + 1):
        if step == PROFILED.start:
            profiler.start()
        if step == PROFILED.stop:
            profiler.stop()
        loss = model(torch.randn(16, 8, device=DEVICE)).square().mean()
        scaler.scale(loss).backward()
        total += loss.detach()
        with job.update(loss):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    faults.trace("profile", steps=len(PROFILED), calls=Counter(event.name for event in profiler.events()))


train()
