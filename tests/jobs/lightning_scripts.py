"""Less usual scripts for Lightning's Trainer, with a model of 2 MB. Its arguments are words that pick a variant."""

import random
import sys

import pytorch_lightning as pl
import torch
import torchmetrics
from faults import OUT, at, end_without_shutdown, save_result
from pytorch_lightning.callbacks import (
    BackboneFinetuning,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset, WeightedRandomSampler, random_split
from torchdata.stateful_dataloader import StatefulDataLoader

import rankguard

WORDS = set(sys.argv[1:])
OPTIONS = dict(word.split("=", 1) for word in WORDS if "=" in word)
SAMPLES = 32


class ShufflesInPlace(Sampler):
    def __init__(self):
        self.order = list(range(SAMPLES))

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class CountsEpochs(Sampler):
    def __init__(self):
        self.openings = 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.openings += 1
        return iter(random.Random(self.openings).sample(range(SAMPLES), SAMPLES))


class Data(pl.LightningDataModule):
    def setup(self, stage):
        inputs = torch.randn(SAMPLES + 8, 8)
        self.training, self.validation = random_split(TensorDataset(inputs, (inputs[:, 0] > 0).long()), [SAMPLES, 8])

    def train_dataloader(self):
        data = self.training
        if "samplers" not in WORDS:
            return {"plain": DataLoader(data, 4, shuffle=True)}
        weighted = WeightedRandomSampler([1.0] * SAMPLES, SAMPLES, generator=torch.Generator().manual_seed(1))
        return {
            "plain": DataLoader(data, 4, shuffle=True),
            "with a worker": DataLoader(data, 4, shuffle=True, num_workers=1),
            "weighted": DataLoader(data, 4, sampler=weighted),
            "in place": DataLoader(data, 4, sampler=ShufflesInPlace()),
            "counting": DataLoader(data, 4, sampler=CountsEpochs()),
            "stateful": StatefulDataLoader(data, batch_size=4, shuffle=True),
            "stateful, counting": StatefulDataLoader(data, batch_size=4, sampler=CountsEpochs()),
            "stateful, with a worker": StatefulDataLoader(data, batch_size=4, shuffle=True, num_workers=1),
            "stateful, persistent": StatefulDataLoader(
                data, batch_size=4, shuffle=True, num_workers=1, persistent_workers=True
            ),
        }

    def val_dataloader(self):
        return DataLoader(self.validation, 2)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 700), nn.BatchNorm1d(700), nn.Linear(700, 700), nn.Linear(700, 2))
        self.metrics = torchmetrics.MetricCollection([torchmetrics.AUROC("binary"), torchmetrics.F1Score("binary")])
        self.seen = {}

    @property
    def backbone(self):
        return self.layers[2]

    def training_step(self, batches, index):
        for name, (x, _) in batches.items():
            self.seen.setdefault(name, []).append(x.sum().item())
        x, y = map(torch.cat, zip(*batches.values(), strict=True))
        logits = self.layers(x)
        at("forward", self.trainer.fit_loop.total_batch_idx)
        self.metrics.update(logits.softmax(1)[:, 1], y)
        self.log_dict(self.metrics, on_step=False, on_epoch=True)
        return nn.functional.cross_entropy(logits, y)

    def validation_step(self, batch, index):
        self.log("validation_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def on_train_epoch_start(self):
        at("epoch start", self.current_epoch)

    def on_train_batch_end(self, *_):
        at("batch end", self.global_step)

    def configure_optimizers(self):
        if "lbfgs" in WORDS:
            return torch.optim.LBFGS(self.parameters(), 0.01, max_iter=3, history_size=2)
        optimizer = torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 0.001)
        if "finetuning" in WORDS:
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def norms_of(module):
    return [None if weight.grad is None else weight.grad.norm().item() for weight in module.parameters()]


class Norms(pl.Callback):
    """Its hooks read the gradients only through helpers."""

    def record(self, module):
        module.seen.setdefault("norms", []).append(norms_of(module))

    def on_train_batch_start(self, trainer, module, batch, index):
        self.record(module)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.record(module)
        module.log("largest", outputs["loss"], reduce_fx="max", on_step=False, on_epoch=True, sync_dist=True)

    def on_train_epoch_end(self, trainer, module):
        at("epoch end", trainer.current_epoch)
        self.record(module)


pl.seed_everything(0)
callbacks = [ModelCheckpoint(OUT / "output", "{step}", every_n_train_steps=6, save_top_k=-1)]
if "swa" in WORDS:
    callbacks.append(StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3, device=None))
if "ema" in WORDS:
    callbacks.append(EMAWeightAveraging(decay=0.9))
if "finetuning" in WORDS:
    callbacks.append(BackboneFinetuning(unfreeze_backbone_at_epoch=1))
options = {"max_epochs": 3, "logger": False}
if "norms" in WORDS:
    callbacks.append(Norms())
    options["check_val_every_n_epoch"] = 2
model = Model()
trainer = pl.Trainer(accelerator="cpu", devices=2, callbacks=callbacks, **options)
if "protect" in WORDS:
    rankguard.protect(trainer)
if "tuner" in WORDS:
    Tuner(trainer).lr_find(model, datamodule=Data())
trainer.fit(model, Data(), ckpt_path=OPTIONS.get("resume"))
rates = [group["lr"] for group in trainer.optimizers[0].param_groups]
save_result("trainer", {"weights": model, "metrics": trainer.callback_metrics, "rates": rates, **model.seen})
end_without_shutdown()
