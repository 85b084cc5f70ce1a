"""The model of the benchmarks: about 1M parameters, under DDP, with AdamW."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def layers(width=768):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 256))


def build(width=768):
    model = DistributedDataParallel(layers(width))
    return model, torch.optim.AdamW(model.parameters())
