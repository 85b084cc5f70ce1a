"""An ordinary script for Lightning with its own loggers. Its arguments are words that pick a variant."""

import os
import sys
from pathlib import Path

import lightning as L
import torch
from faults import at, trace
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, Timer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from torch.utils.data import DataLoader

import rankguard

WORDS = set(sys.argv[1:])
OUTPUT = Path(os.environ["TEST_OUT"], "output")


class Model(L.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, on_epoch=True)
        trace("time", step=self.global_step, seconds=timer.time_elapsed())
        at("forward", self.global_step)
        return loss

    def on_before_optimizer_step(self, optimizer):
        writer().add_scalars("bias", {"value": self.layer.bias, "gradient": self.layer.bias.grad}, self.global_step)

    def validation_step(self, batch, index):
        at("evaluation" if index else "", self.global_step)
        self.log("validation", self.layer(batch).square().mean(), on_step=True, on_epoch=True, sync_dist=True)

    def on_validation_epoch_end(self):
        picture = self.layer.weight.detach().sigmoid().reshape(1, 2, 2)
        writer().add_image("weights", picture, self.global_step)
        writer().add_text("note", f"epoch {self.current_epoch}", self.global_step)
        if "wandb" in WORDS:
            remote.log_image("weights", [(picture * 255).byte()])
            (run or remote.experiment).log({"own": self.global_step})
        at("evaluated", self.global_step)

    def on_train_end(self):
        at("train end")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        optimizer.register_step_post_hook(lambda *_: at("update", self.global_step))
        return optimizer


class OwnCsv(CSVLogger):
    pass


class OwnBoard(TensorBoardLogger):
    pass


class OwnWandb(WandbLogger):
    pass


if "derived" in WORDS:
    CSVLogger, TensorBoardLogger, WandbLogger = OwnCsv, OwnBoard, OwnWandb


def data(size):
    return DataLoader(torch.randn(size, 4, generator=torch.Generator().manual_seed(size)), 2)


def writer():
    return trainer.loggers[-1].experiment


L.seed_everything(0)
loggers = [CSVLogger(OUTPUT, "csv"), TensorBoardLogger(OUTPUT, "board")]
if "wandb" in WORDS:
    OUTPUT.mkdir(exist_ok=True)
    remote = WandbLogger(save_dir=OUTPUT, offline=True, project="test")
    loggers.insert(0, remote)
    run = remote.experiment if "early" in WORDS else None
checkpoint = ModelCheckpoint(monitor="validation_epoch")
timer = Timer({"days": 1})
trainer = L.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=3,
    logger=True if "default" in WORDS else loggers,
    default_root_dir=OUTPUT,
    log_every_n_steps=1,
    callbacks=[checkpoint, LearningRateMonitor("step"), timer],
)
model = Model()
if "early" in WORDS:
    trainer.validate(model, data(8))
    for logger in trainer.loggers:
        logger.log_metrics({"before": 1.0}, 0)
        logger.save()
if "protect" in WORDS:
    rankguard.protect(trainer)
trainer.fit(model, data(16), data(8))
for logger in trainer.loggers:
    logger.log_metrics({"after": 1.0}, 0)
    logger.finalize("success")
trace("end", best=os.path.relpath(checkpoint.best_model_path, OUTPUT))
