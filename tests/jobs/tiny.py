"""The job behind tests/fixtures/checkpoint_v*: 2 ranks, saved after 3 steps. Its numbers are exact on any machine.

With the further argument `table`, it has a tensor that never changes, which makes its checkpoints version 2.
"""

import sys

import torch

import rankguard


@rankguard.resilient
def train(job):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2, affine=False))
    torch.nn.init.constant_(net[0].weight, 2.25)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    unchanged = {"table": torch.ones(20_000)} if "table" in sys.argv else {}
    state = job.protect(model=model, optimizer=optimizer, seen=0, **unchanged)
    for _, x in job.batches([torch.ones(2, 2)] * 3, epochs=int(sys.argv[1])):
        (0 * model(x).sum() + net[0].weight.sum()).backward()
        with job.update():
            optimizer.step()
            optimizer.zero_grad()
            state.seen += 1
    print(state.seen, net[0].weight[0, 0].item(), net[1].num_batches_tracked.item())


train()
