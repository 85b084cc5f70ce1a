"""A script for LightningCLI, which saves its config in the logger's folder."""

import lightning as L
import torch
from faults import at
from lightning.pytorch.cli import LightningCLI

import rankguard


class Model(L.LightningModule):
    def __init__(self, width: int = 4):
        super().__init__()
        self.layer = torch.nn.Linear(width, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(16, 4), 2)

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        at("forward", self.global_step)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class CLI(LightningCLI):
    def before_fit(self):
        rankguard.protect(self.trainer)


defaults = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "log_every_n_steps": 1}
CLI(Model, seed_everything_default=0, trainer_defaults=defaults)
