"""Fine-tunes distilgpt2 with LoRA, in a loop of Hugging Face's Accelerate. It needs accelerate, peft and transformers.

rankguard run --worker_num=2 examples/lora_accelerate.py [--text FILE] [--passages N] [--epochs N] [--out FOLDER]
"""

import torch
from accelerate import Accelerator
from fine_tuning import lora_model, parse_arguments, read_passages
from torch.utils.data import DataLoader
from transformers import get_linear_schedule_with_warmup

import rankguard

BATCH_SIZE = 2
WINDOW = 4  # batches whose gradients are summed


def evaluate(accelerator, model, loader):
    model.eval()
    losses = []
    for tokens in loader:
        with torch.no_grad():
            loss = model(input_ids=tokens, labels=tokens).loss
        losses.append(accelerator.gather_for_metrics(loss.repeat(len(tokens))))
    model.train()
    return torch.cat(losses).mean().item()


@rankguard.resilient
def train(job, args):
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=WINDOW)
    passages = job.once(lambda: read_passages(args))
    held_out = max(1, len(passages) // 10)
    loader = DataLoader(passages[held_out:], BATCH_SIZE, shuffle=True)
    validation = DataLoader(passages[:held_out], BATCH_SIZE)
    model = lora_model(args)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=2e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, args.epochs * len(loader) // WINDOW + 1)
    model, optimizer, schedule, loader, validation = accelerator.prepare(model, optimizer, schedule, loader, validation)
    job.protect(model=model, optimizer=optimizer, schedule=schedule)

    def report():
        accelerator.print(f"epoch {job.epoch}: validation loss {evaluate(accelerator, model, validation):.4f}")

    job.every(report, epochs=1)
    for _, tokens in job.batches(loader, epochs=args.epochs):
        with job.attempt(), accelerator.accumulate(model):
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            with job.update(loss):
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
    if args.out and accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(args.out)
    accelerator.end_training()


if __name__ == "__main__":
    train(parse_arguments())
