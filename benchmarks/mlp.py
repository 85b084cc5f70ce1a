"""The model of the benchmarks: about 1M parameters, under DDP, with AdamW."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def build():
    torch.manual_seed(0)
    layers = [nn.Linear(256, 768), nn.GELU(), nn.Linear(768, 768), nn.GELU(), nn.Linear(768, 256)]
    model = DistributedDataParallel(nn.Sequential(*layers))
    return model, torch.optim.AdamW(model.parameters())
