import torch
from torch import nn


def backbone(rows, columns):
    return nn.Sequential(nn.Linear(rows, columns), nn.BatchNorm1d(columns), nn.Dropout(0.2), nn.Tanh())


def head(rows, columns):
    return nn.Linear(rows, columns)


def compiled(rows, columns):
    return torch.compile(head(rows, columns), backend="eager")
