"""Small PyTorch parts for the configs."""

import torch
from torch import nn

from rankguard.trainer import torch_gradients


def backbone(rows, columns):
    return nn.Sequential(nn.Linear(rows, columns), nn.BatchNorm1d(columns), nn.Dropout(0.2), nn.Tanh())


def head(rows, columns):
    return nn.Linear(rows, columns)


def compiled(rows, columns):
    return torch.compile(head(rows, columns), backend="eager")


class Experts(nn.Module):
    """In small buckets, with an expert that only some batches use, and one that none does."""

    def __init__(self, rows, columns):
        super().__init__()
        torch_gradients._BUCKET_BYTES = 100
        self.experts = nn.ModuleList(nn.Linear(rows, columns) for _ in range(3))
        self.lookup = nn.Embedding(2, columns, sparse=True)

    def forward(self, x):
        y = self.experts[0](x) + self.lookup((x[:, 1] > 0).long())
        rare = x[:, 0] > 1.2
        return y + rare[:, None] * self.experts[1](x) if rare.any() else y
