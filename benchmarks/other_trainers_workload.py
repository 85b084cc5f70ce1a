"""The job of other_trainers.py: LoRA on a language model, under either library's trainer."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from taking_turns import Turns
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import rankguard

WARM_UP = 12  # steps

parser = argparse.ArgumentParser()
for flag in ("--side", "--library", "--model"):
    parser.add_argument(flag)
parser.add_argument("--kill", action="store_true")
parser.add_argument("--turns", type=int, default=0)
args = parser.parse_args()
steps_in_a_turn = 10 if args.model == "tiny" else 2
warm_up = 10 * WARM_UP if args.model == "tiny" else WARM_UP
steps = warm_up + args.turns * steps_in_a_turn + 1
output = Path(f"{args.side} output")
set_seed(0)
if args.model == "tiny":
    base = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2))
else:
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)).train()
tokens = torch.randint(256, (4 * steps, 64))
turns = []


def begin_step(done):
    if args.turns:
        if not turns:
            turns.append(Turns(args.side, ("rankguard", "torchrun"), args.turns, steps_in_a_turn, warm_up))
        turns[0].step()
    elif done == warm_up and os.environ["RANK"] == "1" and not Path("killed").exists():
        while args.side == "rankguard" and "waits for a rank" not in Path("rankguard_logs/scheduler.log").read_text():
            time.sleep(0.1)  # as in a job that has run for a while
        Path("killed").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)


def end_step(done):
    if done == warm_up + 1:
        Path(f"finished {os.environ['RANK']}").write_text(str(time.time()))


def under_transformers():
    class Timing(TrainerCallback):
        def on_step_begin(self, _, state, control, **kwargs):
            begin_step(state.global_step)

        def on_step_end(self, _, state, control, **kwargs):
            end_step(state.global_step)

        def on_save(self, _, state, control, **kwargs):
            torch.distributed.barrier()  # the kill must not cut the save short

    options = {"max_steps": steps, "save_steps": warm_up if args.kill else 10 * steps, "disable_tqdm": True}
    training = TrainingArguments(output, per_device_train_batch_size=2, use_cpu=True, **options)
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, training, train_dataset=samples, callbacks=[Timing()])
    rankguard.protect(trainer, ignore=["turns"])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output) if output.exists() else None)


def under_lightning():
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            begin_step(self.global_step)
            loss = self.model(input_ids=batch, labels=batch).loss
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs, batch, index):
            end_step(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad])

    saving = L.pytorch.callbacks.ModelCheckpoint(
        output, "newest", every_n_train_steps=warm_up if args.kill else 10 * steps
    )
    options = {"max_steps": steps, "logger": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", callbacks=[saving], **options)
    rankguard.protect(trainer, ignore=["turns"])
    newest = output / "newest.ckpt"
    trainer.fit(Module(), torch.utils.data.DataLoader(tokens, 2), ckpt_path=newest if newest.exists() else None)


{"transformers": under_transformers, "lightning": under_lightning}[args.library]()
if args.side == "torchrun":  # a group that a library still holds may abort as Python shuts down
    torch.distributed.barrier()
    os._exit(0)
