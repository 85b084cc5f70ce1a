"""What the LoRA examples share: their arguments, their text and their model."""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

CONTEXT = 64


def parse_arguments():
    parser = argparse.ArgumentParser(description="Fine-tunes a language model with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own documentation topics)")
    parser.add_argument("--passages", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a folder for the adapter")
    return parser.parse_args()


def read_passages(args):
    """Rows of CONTEXT tokens."""
    from pydoc_data.topics import topics

    text = args.text.read_text() if args.text else "".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < args.passages * CONTEXT:
        raise ValueError(f"the text has {len(tokens)} tokens, and {args.passages} passages need {CONTEXT} each")
    return tokens[: args.passages * CONTEXT].view(args.passages, CONTEXT)


def lora_model(args):
    set_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora).train()
