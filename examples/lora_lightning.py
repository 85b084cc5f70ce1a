"""Fine-tunes distilgpt2 with LoRA, under Lightning's Trainer. It needs lightning, peft and transformers.

rankguard run --worker_num=2 examples/lora_lightning.py [--text FILE] [--passages N] [--epochs N] [--out FOLDER]
"""

import os

import lightning as L
import torch
from fine_tuning import lora_model, parse_arguments, read_passages
from torch.utils.data import DataLoader

import rankguard


class FineTuning(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens):
        self.log("validation_loss", self.model(input_ids=tokens, labels=tokens).loss, sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], lr=2e-3)


args = parse_arguments()
passages = read_passages(args)
module = FineTuning(lora_model(args))
held_out = max(1, len(passages) // 10)
trainer = L.Trainer(
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    num_nodes=int(os.environ.get("WORLD_SIZE", "1")) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
    strategy="ddp",
    max_epochs=args.epochs,
    accumulate_grad_batches=2,
    log_every_n_steps=5,
)
rankguard.protect(trainer)
trainer.fit(module, DataLoader(passages[held_out:], 2, shuffle=True), DataLoader(passages[:held_out], 2))
if args.out and trainer.is_global_zero:
    module.model.save_pretrained(args.out)
