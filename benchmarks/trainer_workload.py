"""One side of trainer.py, in PyTorch."""

import torch
import turns
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from turns import CLASSES, WIDTH

import rankguard
from rankguard.trainer import train

TURNS = turns.start_turns()


def backbone():
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))


def head():
    return nn.Linear(WIDTH, CLASSES)


def cross_entropy(logits, labels):
    TURNS.step()
    return nn.functional.cross_entropy(logits, labels.long())


@rankguard.resilient
def plain_loop(job):
    model = DistributedDataParallel(nn.Sequential(backbone(), head()))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    batch = turns.own_batches(job.world_size)
    job.protect(model=model, optimizer=optimizer)
    for step in job.steps(turns.STEPS):
        inputs, labels = map(torch.from_numpy, batch(step))
        loss = cross_entropy(model(inputs), labels)
        loss.backward()
        with job.update(loss):
            optimizer.step()
            optimizer.zero_grad()


if turns.SIDE == "trainer":
    train(turns.config("torch", backbone, head, lambda: cross_entropy))
else:
    plain_loop()
