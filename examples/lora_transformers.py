"""Fine-tunes distilgpt2 with LoRA, under transformers' Trainer. It needs accelerate, peft and transformers.

rankguard run --worker_num=2 examples/lora_transformers.py [--text FILE] [--passages N] [--epochs N] [--out FOLDER]
"""

import torch
from fine_tuning import lora_model, parse_arguments, read_passages
from transformers import Trainer, TrainingArguments

import rankguard

args = parse_arguments()
samples = [{"input_ids": tokens, "labels": tokens} for tokens in read_passages(args)]
model = lora_model(args)  # before TrainingArguments, where a standby waits for its rank
held_out = max(1, len(samples) // 10)
trainer = Trainer(
    model,
    TrainingArguments(
        "trainer_output",
        num_train_epochs=args.epochs,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=2e-3,
        logging_steps=5,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=samples[held_out:],
    eval_dataset=samples[:held_out],
)
rankguard.protect(trainer)
trainer.train()
if args.out:
    trainer.save_model(args.out)
