"""Scripts for transformers' Trainer whose state lies inside the libraries. The first argument picks one."""

import sys

import datasets
import tokenizers
import torch
import transformers
from faults import OUT, at, end_without_shutdown, save_result, trace

import rankguard

TIMES = ("runtime", "_per_second")
OPTIONS = {
    "output_dir": OUT / "output",
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 8,
    "learning_rate": 0.02,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_strategy": "no",
}
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Faults(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        at("window", state.global_step)

    def on_step_end(self, args, state, control, **_):
        at("step end", state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        at("evaluation", state.global_step)


def make_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="1", mask_token="3")


def masking(**options):
    """A batch with no label comes once in each epoch, since the collator never masks a special token."""
    rows = [{"input_ids": tokens} for tokens in torch.randint(4, 64, (16, 8)).tolist()]
    rows[:2] = [{"input_ids": [0] * 8}] * 2
    return transformers.Trainer(
        transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
        transformers.TrainingArguments(train_sampling_strategy="sequential", **OPTIONS, **options),
        transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm_probability=0.6, seed=3),
        rows,
        rows[-6:],
    )


def masking_in_workers():
    return masking(dataloader_num_workers=1, dataloader_persistent_workers=True)


def moving_reference():
    import trl

    texts = [" ".join(map(str, tokens)) + " " for tokens in torch.randint(4, 64, (22, 6)).tolist()]
    pairs = datasets.Dataset.from_dict({"prompt": texts[2:], "chosen": texts[1:-1], "rejected": texts[:-2]})
    model, reference = (transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)) for _ in range(2))
    config = trl.DPOConfig(sync_ref_model=True, ref_model_sync_steps=2, bf16=False, **OPTIONS)
    return trl.DPOTrainer(model, reference, config, None, pairs, pairs.take(4), make_tokenizer())


def main():
    transformers.set_seed(0)
    trainer = {make.__name__: make for make in (masking, masking_in_workers, moving_reference)}[sys.argv[1]]()
    trainer.add_callback(Faults())
    rankguard.protect(trainer)
    trainer.train()
    trainer.evaluate()
    history = trainer.state.log_history
    logs = [{key: value for key, value in entry.items() if not key.endswith(TIMES)} for entry in history]
    trace("end", logs=logs)
    save_result("trainer", {"model": trainer.model, "reference": getattr(trainer, "ref_model", None), "logs": logs})
    end_without_shutdown()


main()
