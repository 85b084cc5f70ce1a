"""Trains a small head on a base of 2 MB that is frozen: frozen_base.py ddp|fsdp STEPS.

With TEST_WRITE_AT, that step changes one frozen number through `.data`. Each rank notes a digest of the final weights.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import faults
import torch
import torch.distributed as dist
from torch import nn

import rankguard


@rankguard.resilient
def train(job):
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).requires_grad_(False)
    model = nn.Sequential(base, nn.Linear(256, 2))
    if sys.argv[1] == "fsdp":
        from torch.distributed.fsdp import fully_shard

        wrapped = fully_shard(model)
    else:
        wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model[1].parameters())
    job.protect(model=wrapped, optimizer=optimizer)
    for step in job.steps(int(sys.argv[2])):
        faults.at("forward", step)
        inputs = torch.randn(4, 256, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        wrapped(inputs).square().mean().backward()
        with job.update():
            optimizer.step()
            if str(step) == os.environ.get("TEST_WRITE_AT"):
                base[2].weight.data[100, 100] = 7
    whole = [getattr(tensor, "full_tensor", tensor.detach)() for tensor in model.state_dict().values()]
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in whole)).hexdigest()
    Path(os.environ["TEST_OUT"], f"result_frozen_{dist.get_rank()}.json").write_text(json.dumps(digest))


train()
