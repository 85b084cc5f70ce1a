"""Which pretrained branch each task starts from, and which settings it takes over. No tensor is touched here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankguard.trainer.checkpoints.contents import TrainerCheckpoint
from rankguard.trainer.config.plan import Request
from rankguard.trainer.config.schema import Config, Model
from rankguard.trainer.config.tasks import RANDOM
from rankguard.trainer.config.validation import ROLES, aliases, branch_key, branches, part_of
from rankguard.trainer.errors import ConfigError, listed, nearest

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Rule:
    source: str
    new_head: bool = False
    resume: bool = False  # the task goes on as it was, so nothing is refitted

    @property
    def roles(self) -> tuple[str, ...]:
        return ROLES[:1] if self.new_head else ROLES


def rules_for(model: Model, checkpoint: TrainerCheckpoint, request: Request, warn: Warn) -> dict[str, Rule]:
    """Tasks that name their source come first: the first to use a shared part decides where it comes from."""
    if request.finetune is None:
        _require_same_tasks(model, checkpoint)
        return {task: Rule(task, resume=True) for task in branches(model)}
    if model.model_dict is not None and request.model_branch:
        raise ConfigError("--model-branch is for one task; with several, give each a finetune_head")
    rules = {}
    for task, branch in branches(model).items():
        wanted = request.model_branch or branch.finetune_head
        key = "--model-branch" if request.model_branch else f"{branch_key(model, task)}.finetune_head"
        first = next(iter(checkpoint.weights))
        if not wanted and model.model_dict is not None and task in checkpoint.weights:
            rules[task] = Rule(task, resume=True)
        elif not wanted and model.model_dict is None and not checkpoint.is_multitask:
            rules[task] = Rule(first)
        elif wanted in ("", RANDOM):
            rules[task] = Rule(first, new_head=True)
            if checkpoint.is_multitask or not wanted:
                warn(f"{task} gets a new head, on the backbone of {first}; {key} can name a branch to take whole")
        else:
            rules[task] = Rule(_branch_named(wanted, checkpoint, key))
    return dict(sorted(rules.items(), key=lambda item: item[1].new_head))


def with_pretrained_settings(config: Config, checkpoint: TrainerCheckpoint, rules: dict[str, Rule], warn: Warn) -> Any:
    """The config as plain data, with the checkpoint's `args`. Its factories are only compared, never taken."""
    if checkpoint.model is None or set(branches(checkpoint.model)) != set(checkpoint.weights):
        raise ConfigError(f"{checkpoint.option}: it holds no model config for --use-pretrain-script")
    result = config.model_dump()
    done = set()
    for task, rule in rules.items():
        for role in rule.roles:
            key, ours = part_of(config.model, task, role)
            _, theirs = part_of(checkpoint.model, rule.source, role)
            if key in done:
                continue
            done.add(key)
            if ours.factory != theirs.factory:
                raise ConfigError(
                    f"{key}: the checkpoint's {role} was made by {theirs.factory!r}, not {ours.factory!r}. A "
                    "checkpoint may not choose the code that runs, so name that factory here if you trust it."
                )
            if changes := _changes(ours.args, theirs.args):
                warn(f"the checkpoint's settings replace those of {key}: {', '.join(changes)}")
            _part_in(result["model"], task, role)["args"] = theirs.model_dump()["args"]
    return result


def _changes(old_args: dict[str, Any], new_args: dict[str, Any]) -> list[str]:
    old = {name: repr(value) for name, value in old_args.items()}
    new = {name: repr(value) for name, value in new_args.items()}
    names = (name for name in old | new if old.get(name) != new.get(name))
    return [f"{name}: {old.get(name, 'unset')} -> {new.get(name, 'unset')}" for name in names]


def _part_in(model: dict[str, Any], task: str, role: str) -> Any:
    part = (model if model["model_dict"] is None else model["model_dict"][task])[role]
    return model["shared_dict"][part] if isinstance(part, str) else part


def _branch_named(wanted: str, checkpoint: TrainerCheckpoint, key: str) -> str:
    names = {name: name for name in checkpoint.weights}
    if checkpoint.model:
        names |= {alias: task for alias, task in aliases(checkpoint.model).items() if task in names}
    if wanted not in names:
        message = f"{key}: {checkpoint.option} has no branch {wanted!r}; it has {listed(names, 40)}"
        hint = nearest(wanted, [*names, RANDOM])
        raise ConfigError(f"{message}; {hint}" if hint.endswith("?") else message)
    return names[wanted]


def _require_same_tasks(model: Model, checkpoint: TrainerCheckpoint) -> None:
    tasks = branches(model)
    if set(tasks) != set(checkpoint.weights) or checkpoint.is_multitask != (model.model_dict is not None):
        raise ConfigError(
            f"{checkpoint.option}: its tasks ({listed(checkpoint.weights)}) are not those of "
            f"model.model_dict ({listed(model.model_dict or ['none'])}); --finetune can start from other tasks"
        )
