"""The job of large_state.py, under either launcher. It takes turns with the same job under the other."""

import json
import os
import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from mlp import layers
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankguard

SIDE = sys.argv[1]
STATE = sys.argv[2]
WRAPPER = sys.argv[3]
TURNS = int(sys.argv[4])
STEPS_IN_A_TURN = 5
WARM_UP = 10
STEPS = WARM_UP + TURNS * STEPS_IN_A_TURN + 1
RANK = int(os.environ["RANK"])
BATCH = 64
ROWS = 100_000_000 // (4 * 256)
QUEUE_LENGTH = 32768  # 32 MiB, as MoCo's
BATCH_NORMS = 400


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
        if STATE == "constant":
            self.register_buffer("table", torch.rand(ROWS, 256))
            self.frozen = nn.Embedding(ROWS, 256).requires_grad_(False)
        elif STATE == "queue":
            self.register_buffer("queue", torch.rand(256, QUEUE_LENGTH))
        elif STATE == "batch norms":
            self.norms = nn.Sequential(*(nn.BatchNorm1d(256, affine=False) for _ in range(BATCH_NORMS)))

    def forward(self, inputs, step):
        if STATE == "constant":
            inputs = inputs + self.table[:BATCH] + self.frozen(torch.arange(BATCH) + step)
        elif STATE == "queue":
            start = step * BATCH % QUEUE_LENGTH
            self.queue[:, start : start + BATCH] = inputs.T
        elif STATE == "batch norms":
            inputs = self.norms(inputs)
        return self.layers(inputs)


class Turns:
    def __init__(self):
        other = "torchrun" if SIDE == "rankguard" else "rankguard"
        self._own, self._other = (os.open(f"{side} {RANK}", os.O_RDWR) for side in (SIDE, other))
        self._began = 0.0
        self._seconds = []

    def begin_step(self, step):
        steps = step - WARM_UP
        if steps < 0 or steps % STEPS_IN_A_TURN:
            return
        if steps:
            self._seconds.append((time.perf_counter() - self._began) / STEPS_IN_A_TURN)
        if steps or SIDE == "torchrun":
            os.write(self._other, b".")
        if len(self._seconds) < TURNS or SIDE == "rankguard":  # nobody ends while the other is timed
            os.read(self._own, 1)
        self._began = time.perf_counter()

    def report(self):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        Path(f"{SIDE} {RANK}.json").write_text(json.dumps({"seconds": self._seconds, "peak": peak}))


def build():
    model = Model()
    if WRAPPER != "none":
        model = DistributedDataParallel(model, broadcast_buffers=WRAPPER == "broadcast")
    return model, torch.optim.AdamW(parameter for parameter in model.parameters() if parameter.requires_grad)


def backward(model, step):
    inputs = torch.randn(BATCH, 256)
    loss = nn.functional.mse_loss(model(inputs, step), inputs.flip(1))
    loss.backward()
    return loss


@rankguard.resilient
def supervised(job):
    model, optimizer = build()
    job.protect(model=model, optimizer=optimizer)
    turns = Turns()
    job.ignore("turns")
    for step in job.steps(STEPS):
        turns.begin_step(step)
        with job.update(backward(model, step)):
            optimizer.step()
            optimizer.zero_grad()
    turns.report()


def plain():
    dist.init_process_group("gloo")
    model, optimizer = build()
    turns = Turns()
    for step in range(STEPS):
        turns.begin_step(step)
        backward(model, step)
        optimizer.step()
        optimizer.zero_grad()
    turns.report()
    dist.destroy_process_group()


if SIDE == "rankguard":
    supervised()
else:
    plain()
