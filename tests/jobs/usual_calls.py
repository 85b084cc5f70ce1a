"""Calls after the vote that look like writes to found state, and are none. No copy of its state is cheap."""

import copy

import torch
from faults import at, save_result
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankguard


class Average(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)

    @torch.no_grad()
    def update(self, model):
        for mine, theirs in zip(self.model.parameters(), model.parameters(), strict=True):
            mine.lerp_(theirs, 0.1)


@rankguard.resilient
def train(job):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(600, 600))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    average = Average(model.module)
    scaler = torch.amp.GradScaler("cpu")
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    job.protect(model=model, optimizer=optimizer, average=average, scaler=scaler)
    dataset = TensorDataset(torch.randn(32, 600))
    loader = DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset))
    for step, (inputs,) in job.batches(loader):
        loss = model(inputs).square().mean()
        scaler.scale(loss).backward()
        with job.update(loss):
            scaler.step(optimizer)
            at("update", step)
            scaler.update()
            disabled.update()
            average.update(model.module)
            optimizer.zero_grad()
        at("tail", step)
        print(f"step {step} of {len(loader)}, with {len(loader.dataset)} samples")
    return {"model": model, "average": average, "scaler": scaler}


save_result("usual_calls", train())
