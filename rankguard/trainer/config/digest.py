"""A digest of a config that stays the same from one release to the next.

A job's checkpoints hold it, and a job resumes only if its config still has that digest.
"""

import json
from collections.abc import Sequence
from typing import Any

import xxhash

from rankguard.trainer.config import schema

RUN_SECTIONS = ("model", "training", "optimizer", "learning_rate")  # their digest identifies a run

_FACTORY = "factory args"
_BRANCH = "backbone head finetune_head model_branch_alias type_map"
_TASK_DATA = "training_data validation_data stat_file"
# The keys of the first release, in the order in which they are hashed. This is stored format: never edit it.
# A key that is not listed counts only where it differs from its default, so the schema may gain keys freely.
_ORIGINAL_KEYS: dict[type[schema.Section], str] = {
    schema.Config: "backend model loss loss_dict training optimizer learning_rate validating hooks",
    schema.Factory: _FACTORY,
    schema.Part: f"{_FACTORY} trainable",
    schema.Branch: _BRANCH,
    schema.Model: f"{_BRANCH} shared_dict model_dict",
    schema.TrainingData: f"{_FACTORY} batch_size shuffle",
    schema.ValidationData: f"{_FACTORY} batch_size numb_btch",
    schema.TaskData: _TASK_DATA,
    schema.Training: (
        f"{_TASK_DATA} data_dict model_prob numb_steps seed accumulation_steps gradient_max_norm disp_freq disp_file "
        "disp_training time_training save_freq save_ckpt max_ckpt_keep work_timeout"
    ),
    schema.Validating: (
        "full_validation validation_freq full_val_start validation_metric save_best max_best_ckpt save_best_dir "
        "full_val_file"
    ),
    schema.Optimizer: "type weight_decay betas eps momentum",
    schema.LearningRate: "type start_lr stop_lr warmup_steps decay_steps",
    schema.HookSettings: "pre_pass refit_head label_axis",
}


def digest(config: schema.Config, sections: Sequence[str] | None = None) -> str:
    """Of the whole config, or of just these top-level keys."""
    values = _stable_form(config)
    if sections is not None:
        values = {name: values[name] for name in sections}
    return xxhash.xxh3_64_hexdigest(json.dumps(values).encode())


def _stable_form(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _stable_form(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_stable_form(member) for member in value]
    if not isinstance(value, schema.Section):
        return value
    fields = type(value).model_fields
    values = {name: _stable_form(getattr(value, name)) for name in _ORIGINAL_KEYS.get(type(value), "").split()}
    for name in sorted(fields.keys() - values.keys()):
        added = _stable_form(getattr(value, name))
        if added != _stable_form(fields[name].default):
            values[name] = added
    return values
