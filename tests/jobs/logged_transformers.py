"""An ordinary script for transformers' Trainer with `report_to`. Its arguments are words that pick a variant."""

import os
import sys
from pathlib import Path

import torch
from faults import at, own_rank
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.integrations import TensorBoardCallback, WandbCallback

import rankguard

WORDS = set(sys.argv[1:])
OUTPUT = Path(os.environ["TEST_OUT"], "output")


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Faults(TrainerCallback):
    """It comes after the trackers."""

    def on_optimizer_step(self, args, state, control, **_):
        at("update", state.global_step)

    def on_step_begin(self, args, state, control, **_):
        at("forward", state.global_step)

    def on_log(self, args, state, control, logs, **_):
        at("evaluated" if "eval_loss" in logs else "logged", state.global_step)

    def on_train_end(self, args, state, control, **_):
        at("train end")


class OwnBoard(TensorBoardCallback):
    pass


class OwnWandb(WandbCallback):
    pass


set_seed(0)
data = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(16)]
OUTPUT.mkdir(exist_ok=True)
os.environ["WANDB_DIR"] = str(OUTPUT)
run = None
if "early" in WORDS and own_rank() == 0:
    import wandb

    run = wandb.init(project="test", config={"own": 1})
    run.log({"before": 1})
arguments = TrainingArguments(
    OUTPUT,
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=2,
    max_steps=12,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=4,
    save_strategy="no",
    report_to=[] if "derived" in WORDS else ["tensorboard", "wandb"],
)
callbacks = [OwnBoard(), OwnWandb(), Faults()] if "derived" in WORDS else [Faults()]
trainer = Trainer(Model(4, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks)
if "early" in WORDS:
    # Before the training, TensorBoard's files go to ./runs. In OUTPUT, the clock would decide if later ones join them.
    (OUTPUT / "early").mkdir(exist_ok=True)
    os.chdir(OUTPUT / "early")
    trainer.log({"before": 1.0})
if "protect" in WORDS:
    rankguard.protect(trainer)
trainer.train()
trainer.evaluate(metric_key_prefix="last")
if run:
    run.log({"after": 1})
    run.finish()
    assert wandb.run is None
