"""Writes what `rankguard.protect` says of some trainers. Each key ends in what its message is to name."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning
import pytorch_lightning
import torch
import transformers
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

import rankguard


class OwnEpochs(transformers.Trainer):
    def _run_epoch(self, **arguments):
        pass


def message_for(trainer):
    try:
        assert rankguard.protect(trainer) is trainer
    except rankguard.UsageError as error:
        return str(error)
    return ""


def of_transformers(cls=transformers.Trainer, **options):
    """The options are set afterwards, since most would need a GPU or another library."""
    trainer = cls(torch.nn.Linear(1, 1), transformers.TrainingArguments("output", use_cpu=True))
    vars(trainer.args).update(options)
    return message_for(trainer)


def of_lightning(strategy_class=None, **options):
    trainer = lightning.Trainer(accelerator="cpu", logger=False, **options)
    if strategy_class:
        trainer._accelerator_connector.strategy = object.__new__(strategy_class)
    return message_for(trainer)


messages = {
    "supported": [of_transformers(), of_lightning(), message_for(pytorch_lightning.Trainer(logger=False))],
    "transformers/DeepSpeed": of_transformers(deepspeed="config.json"),
    "transformers/FSDP1": of_transformers(fsdp_plugin_args={"fsdp_version": 1}),
    "transformers/auto_find_batch_size": of_transformers(auto_find_batch_size=True),
    "transformers/enable_jit_checkpoint": of_transformers(enable_jit_checkpoint=True),
    "transformers/the optimizer lomo": of_transformers(optim=SimpleNamespace(value="lomo")),
    "transformers/OwnEpochs, which has its own _run_epoch()": of_transformers(OwnEpochs),
    "lightning/DeepSpeed": of_lightning(DeepSpeedStrategy),
    "lightning/FSDP1": of_lightning(FSDPStrategy),
    "lightning/a strategy that starts its processes with spawn": of_lightning(strategy="ddp_spawn", devices=2),
    "lightning/a strategy that starts its processes with fork": of_lightning(strategy="ddp_fork", devices=2),
}
with mock.patch("transformers.__version__", "5.270.1"), mock.patch("lightning.pytorch.__version__", "2.5.6"):
    messages["transformers/transformers 5.270.1"] = of_transformers()
    messages["lightning/lightning 2.5.6"] = of_lightning()
Path("messages.json").write_text(json.dumps(messages))
