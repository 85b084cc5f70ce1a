"""A model with large buffers: one constant, a queue, one written through `.data`, and one that changes only late."""

import sys

import torch
from faults import at, save_result
from torch import nn

import rankguard

ROWS = 5000  # of 256 bytes


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)
        for name in ("table", "queue", "uncounted", "late"):
            self.register_buffer(name, torch.rand(ROWS, 64))

    def forward(self, inputs, step):
        outputs = self.linear(inputs + self.table[step] + self.queue.mean(0) + self.uncounted.mean(0) + self.late[7])
        self.queue[step] = outputs.detach()[0]
        self.uncounted.data[step + 1] = outputs.detach()[1]
        if step == 9:
            (self.late.data if "unseen" in sys.argv else self.late)[7] = outputs.detach()[2]
        return outputs


@rankguard.resilient
def train(job):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model(), broadcast_buffers=sys.argv[1] == "broadcast")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job.protect(model=model, optimizer=optimizer)
    torch.manual_seed(job.rank)
    for step in job.steps(16):
        loss = model(torch.randn(4, 64), step).square().mean()
        at("forward", step)
        loss.backward()
        with job.update(loss):
            optimizer.step()
            at("update", step)
            optimizer.zero_grad()
    return {"model": model}


save_result("large_buffers", train())
