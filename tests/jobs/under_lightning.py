"""An ordinary script for Lightning's Trainer with a tiny model. Its arguments are words that pick a variant.

Without the word `protect` it does not call rankguard.
"""

import os
import sys
from pathlib import Path

import lightning as L
import torch
import torchmetrics
from faults import at, due, end_without_shutdown, save_result, trace
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset, IterableDataset

import rankguard

WORDS = set(sys.argv[1:])
OPTIONS = dict(word.split("=", 1) for word in WORDS if "=" in word)
OUTPUT = Path(os.environ["TEST_OUT"], "output")


class Noisy(Dataset):
    def __init__(self, size):
        self.inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * torch.randn(8), int(self.inputs[index, 0] > 0)


class Stream(IterableDataset):
    def __iter__(self):
        samples = Noisy(20)
        return (samples[index] for index in range(int(os.environ["RANK"]), 20, 2))


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        norm = nn.Identity() if "fsdp" in WORDS else nn.BatchNorm1d(16)
        self.layers = nn.Sequential(nn.Linear(8, 16), norm, nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.validation_accuracy = self.accuracy.clone()
        self.validation_losses = []
        self.automatic_optimization = "manual" not in WORDS

    def configure_model(self):
        if "fsdp" in WORDS:
            fully_shard(self.layers[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        self.noise = torch.randn(8)

    def training_step(self, batch, index):
        x, y = batch["first"] if "two_loaders" in WORDS else batch
        if "two_loaders" in WORDS:
            x = x + batch["second"][0].mean()
        logits = self.layers(x + self.noise)
        at("window" if index % 2 else "forward", self.trainer.fit_loop.total_batch_idx)
        loss = nn.functional.cross_entropy(logits, y) * (float("nan") if due("nan", self.global_step) else 1)
        self.accuracy(logits, y)
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch, index):
        x, y = batch
        at("evaluation", self.global_step)
        logits = self.layers(x)
        self.validation_losses.append(nn.functional.cross_entropy(logits, y))
        self.validation_accuracy(logits, y)
        self.log("validation_accuracy", self.validation_accuracy)

    def on_validation_epoch_end(self):
        self.log("validation_loss", torch.stack(self.validation_losses).mean(), sync_dist=True)
        self.validation_losses.clear()

    def on_save_checkpoint(self, checkpoint):
        at("save", self.global_step)

    def configure_optimizers(self):
        if "manual" in WORDS:
            return [torch.optim.AdamW(part.parameters(), 0.05) for part in (self.layers[:2], self.layers[2:])]
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        optimizer.register_step_post_hook(lambda *_: at("update", self.global_step))
        by_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"}
        on_plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        by_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [by_step, by_epoch, {"scheduler": on_plateau, "monitor": "validation_loss"}]


class Witness(L.Callback):
    def __init__(self):
        self.own = []

    def on_train_epoch_start(self, trainer, module):
        self.own.append(torch.rand(()).item())
        at("epoch start", trainer.global_step)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        gradient = module.layers[-1].bias.grad
        self.own.append(
            (outputs["loss"].item(), outputs["logits"], batch, None if gradient is None else repr(gradient))
        )
        trace("step", step=trainer.global_step)
        at("batch end", trainer.global_step)

    def on_train_epoch_end(self, trainer, module):
        at("epoch end", trainer.global_step)


class Late(ModelCheckpoint):
    """Its fault comes when the file is written already."""

    def _save_last_checkpoint(self, trainer, candidates):
        at("saved", trainer.global_step)
        super()._save_last_checkpoint(trainer, candidates)


class Rows(Logger):
    name = "rows"
    version = 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step):
        self.rows.append((step, metrics))


L.seed_everything(0, workers=True)
workers = {"num_workers": 1, "persistent_workers": True} if "workers" in WORDS else {}
train = DataLoader(Stream(), 2) if "stream" in WORDS else DataLoader(Noisy(20), 2, shuffle=True, **workers)
if "two_loaders" in WORDS:
    train = {"first": train, "second": DataLoader(Noisy(8), 2, shuffle=True)}
witness = Witness()
checkpoint = Late(OUTPUT, monitor="validation_loss", save_top_k=-1 if "keep" in WORDS else 2, save_last=True)
callbacks = [witness, checkpoint, LearningRateMonitor()]
options = {"max_epochs": int(OPTIONS.get("epochs", 4)), "strategy": "ddp"}
if "manual" not in WORDS:
    options |= {"accumulate_grad_batches": 2, "gradient_clip_val": None if "fsdp" in WORDS else 1.0}
if "early_stop" in WORDS:
    callbacks.append(EarlyStopping("validation_loss", min_delta=10, patience=2))
if "two_loaders" in WORDS:
    callbacks.append(GradientAccumulationScheduler({0: 1, 1: 3}))
    options |= {"accumulate_grad_batches": 1, "val_check_interval": 2, "num_sanity_val_steps": 0}
if "fsdp" in WORDS:
    options["strategy"] = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
model = Model()
trainer = L.Trainer(accelerator="cpu", devices=2, callbacks=callbacks, logger=Rows(), log_every_n_steps=2, **options)
if "protect" in WORDS:
    rankguard.protect(trainer)
trainer.fit(model, train, DataLoader(Noisy(8), 2, **workers), ckpt_path=OPTIONS.get("resume"))
weights = {name: getattr(p, "full_tensor", lambda p=p: p)() for name, p in model.state_dict().items()}
trace("end", steps=trainer.global_step, logs=trainer.logger.rows)
save_result(
    "trainer",
    {
        "weights": weights,
        "logs": trainer.logger.rows,
        "metrics": trainer.callback_metrics,
        "best": (checkpoint.best_model_score, Path(checkpoint.best_model_path).name),
        "files": sorted(path.name for path in OUTPUT.glob("*")) if trainer.is_global_zero else [],
        "witness": witness.own,
        "result": (trainer.global_step, trainer.current_epoch),
    },
)
end_without_shutdown()
