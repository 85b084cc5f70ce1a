"""An ordinary script for transformers' Trainer with a tiny model. Its arguments are words that pick a variant.

Without the word `protect` it does not call rankguard.
"""

import os
import sys
from pathlib import Path

import torch
from accelerate import PartialState
from faults import at, digest, due, end_without_shutdown, save_result, trace
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import rankguard

WORDS = set(sys.argv[1:])
OPTIONS = dict(word.split("=", 1) for word in WORDS if "=" in word)
OUTPUT = Path(os.environ["TEST_OUT"], "output")
TIMES = ("runtime", "_per_second")
seen = []


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.tokens = torch.randint(2, 64, (size, 8), generator=torch.Generator().manual_seed(size))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index].clone()
        tokens[torch.randint(8, ())] = 1
        return {"input_ids": tokens, "labels": tokens}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"input_ids": tokens, "labels": tokens} for tokens in Noisy(22).tokens)


class Witness(TrainerCallback):
    """It has state of each kind: the same on all ranks, a rank's own, and a global."""

    def __init__(self):
        self.events = 0
        self.own = []

    def note(self, point, state):
        self.events += 1
        at(point, state.global_step)

    def on_epoch_begin(self, args, state, control, **_):
        self.note("epoch start", state)

    def on_step_begin(self, args, state, control, model, **_):
        if "late_checkpointing" in WORDS and state.global_step == 1:
            model.activation_checkpointing_enable()

    def on_substep_end(self, args, state, control, **_):
        self.note("window", state)

    def on_optimizer_step(self, args, state, control, **_):
        self.note("update", state)

    def on_step_end(self, args, state, control, **_):
        self.own.append(torch.rand(()).item() + args.process_index)
        seen.append(state.global_step)
        trace("step", step=state.global_step)
        self.note("step end", state)

    def on_prediction_step(self, args, state, control, **_):
        self.note("evaluation", state)

    def on_log(self, args, state, control, logs, **_):
        trace("log", step=state.global_step, keys=sorted(logs))

    def on_save(self, args, state, control, **_):
        self.note("saved", state)

    def on_train_end(self, args, state, control, **_):
        at("train end")


def in_forward_pass(module, inputs, output):
    at("forward" if module.training else "", trainer.state.global_step)
    return output * float("nan") if module.training and due("nan", trainer.state.global_step) else output


def make_trainer(model, options):
    if WORDS.isdisjoint({"sft", "dpo"}):
        train = Stream() if "stream" in WORDS else Noisy(22)
        return Trainer(model, TrainingArguments(OUTPUT, **options), train_dataset=train, eval_dataset=Noisy(6))
    import datasets
    import tokenizers
    import trl
    from transformers import PreTrainedTokenizerFast

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="1")
    texts = [" ".join(map(str, tokens.tolist())) + " " for tokens in Noisy(24).tokens]
    options |= {"bf16": False, "max_length": 32}
    if "sft" in WORDS:
        data = datasets.Dataset.from_dict({"text": texts[2:]})
        return trl.SFTTrainer(model, trl.SFTConfig(OUTPUT, **options), None, data, data.take(6), tokenizer)
    data = datasets.Dataset.from_dict({"prompt": texts[2:], "chosen": texts[1:-1], "rejected": texts[:-2]})
    if "precompute" in WORDS:  # that needs a dataset on disk
        folder = OUTPUT.with_name("pairs")
        with PartialState(cpu=True, backend="gloo").main_process_first():
            if not folder.exists():
                data.save_to_disk(folder)
        data = datasets.load_from_disk(folder)
    config = trl.DPOConfig(OUTPUT, precompute_ref_log_probs="precompute" in WORDS, **options)
    reference = None if "lora" in WORDS else make_model()
    return trl.DPOTrainer(model, reference, config, None, data, data.take(6), tokenizer)


def make_model():
    if "unseeded" not in WORDS:
        set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    if "lora" in WORDS:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        )
    return model


def let_accelerate_shard_on_cpus():
    """It would drop the FSDP plugin where there is no GPU."""
    from accelerate.state import AcceleratorState
    from accelerate.utils import DistributedType

    original = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, **kwargs)
        if plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = plugin

    AcceleratorState.__init__ = init


options = {
    "use_cpu": True,
    "ddp_backend": "gloo" if "RANK" in os.environ else None,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": int(OPTIONS.get("steps", 10)),
    "learning_rate": 0.05,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": None if "keep" in WORDS else 2,
    "load_best_model_at_end": True,
    "report_to": [],
}
if "epochs" in WORDS:
    options |= {"max_steps": -1, "eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    options |= {
        "eval_on_start": True,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0},
    }
    options |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "neftune_noise_alpha": 5}
    options |= {"include_num_input_tokens_seen": "all", "activation_checkpointing": True}
if "constant" in WORDS:
    options |= {"lr_scheduler_type": "constant", "load_best_model_at_end": False}
if "fsdp" in WORDS:
    let_accelerate_shard_on_cpus()
    options |= {"fsdp": True, "fsdp_config": {"version": 2}}

trainer = make_trainer(make_model(), options)
witness = Witness()
trainer.add_callback(witness)
if "early_stop" in WORDS:
    trainer.add_callback(EarlyStoppingCallback(2, early_stopping_threshold=1.0))
trainer.model.get_input_embeddings().register_forward_hook(in_forward_pass)
if "evaluate_first" in WORDS:
    trainer.evaluate()
before = trainer.accelerator.gather(torch.tensor([trainer.args.process_index])).tolist()
if "protect" in WORDS:
    rankguard.protect(trainer)
result = trainer.train(resume_from_checkpoint=OPTIONS.get("resume"))
state = trainer.state
logs = [{key: value for key, value in entry.items() if not key.endswith(TIMES)} for entry in state.log_history]
weights = {name: getattr(p, "full_tensor", lambda p=p: p)() for name, p in trainer.model.named_parameters()}
trace("end", steps=state.global_step, logs=logs, losses=digest(logs))
save_result(
    "trainer",
    {
        "weights": weights,
        "logs": logs,
        "best": (state.best_metric, state.best_model_checkpoint and Path(state.best_model_checkpoint).name),
        "files": sorted(path.name for path in OUTPUT.glob("checkpoint-*")) if trainer.is_world_process_zero() else [],
        "witness": (witness.events, witness.own, seen, before),
        "result": (result.global_step, result.training_loss),
    },
)
end_without_shutdown()
