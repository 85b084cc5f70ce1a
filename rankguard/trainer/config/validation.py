"""Checks a config against the schema and against itself, and finds a task's sections in it."""

import os
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from rankguard.common.paths import UrlError, refuse_url
from rankguard.trainer.config import schema
from rankguard.trainer.config.schema import Branch, Config, Factory, Model, Part, Section, TaskData
from rankguard.trainer.config.tasks import DEFAULT, TaskSampler
from rankguard.trainer.errors import ConfigError, nearest

ROLES = ("backbone", "head")
_SHOWN = 5
_WORDING = {"missing": "is needed", "model_type": "should be a section of keys", "dict_type": "should be a mapping"}

S = TypeVar("S", bound=Section)


def validate(given: object) -> Config:
    config = parse(Config, given)
    _check_model(config.model)
    _check_tasks(config)
    _check_settings(config)
    _check_paths(config)
    return config


def check_local(key: str, path: str | os.PathLike[str]) -> None:
    try:
        refuse_url(path, f"{key}: {os.fspath(path)}")
    except UrlError as error:
        raise ConfigError(str(error)) from None


def parse(section: type[S], given: object) -> S:
    try:
        return section.model_validate(given)
    except ValidationError as error:
        raise ConfigError(". Also ".join(map(_described, error.errors()[:_SHOWN]))) from None


def branches(model: Model) -> dict[str, Branch]:
    return {DEFAULT: model} if model.model_dict is None else model.model_dict


def branch_key(model: Model, task: str) -> str:
    return "model" if model.model_dict is None else f"model.model_dict.{task}"


def part_of(model: Model, task: str, role: str) -> tuple[str, Part]:
    """The part and its key in the config, which is also its name. Tasks that share a part get the same key."""
    part = getattr(branches(model)[task], role)
    key = f"{branch_key(model, task)}.{role}"
    if part is None:
        raise ConfigError(f"{key}: is needed")
    if isinstance(part, Part):
        return key, part
    if part not in model.shared_dict:
        problem = f"{part!r} is neither module:function nor a name in model.shared_dict"
        raise ConfigError(f"{key}: {problem}; {nearest(part, model.shared_dict)}")
    return f"model.shared_dict.{part}", model.shared_dict[part]


def parts(model: Model) -> dict[str, Part]:
    return dict(part_of(model, task, role) for task in branches(model) for role in ROLES)


def labels_of(model: Model, task: str) -> list[str] | None:
    return branches(model)[task].type_map or model.type_map


def data_of(config: Config, task: str) -> tuple[str, TaskData]:
    by_task = config.training.data_dict
    return ("training", config.training) if by_task is None else (f"training.data_dict.{task}", by_task[task])


def loss_of(config: Config, task: str) -> tuple[str, Factory]:
    if task in config.loss_dict:
        return f"loss_dict.{task}", config.loss_dict[task]
    if config.loss is None:
        alternative = "" if config.model.model_dict is None else f", or loss_dict.{task}"
        raise ConfigError(f"loss: is needed{alternative}")
    return "loss", config.loss


def validated_tasks(config: Config) -> list[str]:
    return [task for task in branches(config.model) if data_of(config, task)[1].validation_data]


def aliases(model: Model) -> dict[str, str]:
    """The task of each alias."""
    tasks: dict[str, str] = {}
    for task, branch in branches(model).items():
        for alias in branch.model_branch_alias:
            other = tasks.get(alias)
            if other is None and alias != task and alias in branches(model):
                other = alias
            if other is not None:
                raise ConfigError(f"{branch_key(model, task)}.model_branch_alias: {alias!r} already names {other!r}")
            tasks[alias] = task
    return tasks


def _check_model(model: Model) -> None:
    if model.model_dict is not None:
        for name in ("backbone", "head", "finetune_head", "model_branch_alias"):
            if getattr(model, name):
                hint = "; to share it, put it in model.shared_dict and give each task its name" if name in ROLES else ""
                raise ConfigError(f"model.{name}: with model.model_dict, it belongs to each task{hint}")
    try:
        TaskSampler(list(branches(model)))
    except ValueError as error:
        raise ConfigError(f"model.model_dict: {error}") from None
    aliases(model)
    for task in branches(model):
        own_parts = [part_of(model, task, role) for role in ROLES]
        if not any(part.trainable for _, part in own_parts):
            raise ConfigError(f"{branch_key(model, task)}: neither its backbone nor its head is trainable")
        labels = labels_of(model, task) or []
        if len(set(labels)) < len(labels):
            raise ConfigError(f"{branch_key(model, task)}.type_map: a label is given twice")


def _check_tasks(config: Config) -> None:
    training = config.training
    tasks = branches(config.model)
    if (config.model.model_dict is None) != (training.data_dict is None):
        raise ConfigError("model.model_dict and training.data_dict: several tasks need both, and one task neither")
    if training.data_dict is not None:
        for name in TaskData.model_fields:
            if getattr(training, name):
                raise ConfigError(f"training.{name}: with several tasks, it belongs in training.data_dict.<task>")
    for key, by_task in (("training.data_dict", training.data_dict or {}), ("loss_dict", config.loss_dict)):
        for task in by_task:
            if task not in tasks:
                raise ConfigError(f"{key}: unknown task {task!r}; {nearest(task, tasks)}")
    for task in tasks:
        if training.data_dict is not None and task not in training.data_dict:
            raise ConfigError(f"training.data_dict.{task}: is needed")
        key, data = data_of(config, task)
        if data.training_data is None:
            raise ConfigError(f"{key}.training_data: is needed")
        loss_of(config, task)
    try:
        TaskSampler(list(tasks), training.model_prob or None)
    except ValueError as error:
        raise ConfigError(f"training.model_prob: {error}") from None


def _check_settings(config: Config) -> None:
    rate = config.learning_rate
    optimizer = config.optimizer
    if config.validating.full_validation and not validated_tasks(config):
        raise ConfigError("validating.full_validation: no task has validation_data")
    if rate.type == "exp" and not (rate.stop_lr and rate.start_lr):
        raise ConfigError("learning_rate: type exp needs a start_lr and a stop_lr above 0")
    if rate.type == "constant" and rate.stop_lr is not None:
        raise ConfigError("learning_rate.stop_lr: has no effect unless type is exp, cosine or linear")
    unused = ("betas", "eps") if optimizer.type == "sgd" else ("momentum",)
    for name in unused:
        if getattr(optimizer, name) != schema.Optimizer.model_fields[name].default:
            raise ConfigError(f"optimizer.{name}: has no effect with type {optimizer.type}")


def _check_paths(config: Config) -> None:
    """A factory's args are not checked, since they may well be URLs."""
    paths = {
        "training.disp_file": config.training.disp_file,
        "training.save_ckpt": config.training.save_ckpt,
        "validating.save_best_dir": config.validating.save_best_dir,
        "validating.full_val_file": config.validating.full_val_file,
    }
    for task in branches(config.model):
        key, data = data_of(config, task)
        paths[f"{key}.stat_file"] = data.stat_file
    for key, path in paths.items():
        check_local(key, path or "")


def _described(error: Mapping[str, Any]) -> str:
    place = ".".join(str(name) for name in error["loc"] if not str(name).startswith(("<", "[key]")))
    if error["type"] == "value_error":
        problem, *unknown = error["ctx"]["error"].args
        sections = [name for name, keys in _keys_by_section() if unknown and unknown[0] in keys and name != place]
        if sections:
            problem = f"{problem.partition(';')[0]}; it belongs in {sections[0] or 'no section'}"
    elif error["type"] == "missing":
        problem = _WORDING["missing"]
    else:
        wording = _WORDING.get(error["type"]) or error["msg"].removeprefix("Input ").replace("a valid ", "a ")
        problem = f"{wording.replace('a integer', 'a whole number')}, not {reprlib.repr(error['input'])}"
        if error["type"] == "string_type" and isinstance(error["input"], bool | float):
            problem += "; put it in quotes"
    return f"{place}: {problem}" if place else problem


def _keys_by_section() -> Iterator[tuple[str, Mapping[str, object]]]:
    """To say where a wrongly indented key belongs. Keys that many sections have are left out."""
    yield "", Config.model_fields
    for name, field in Config.model_fields.items():
        if isinstance(section := field.annotation, type) and issubclass(section, Section) and not get_args(section):
            yield name, {key: about for key, about in section.model_fields.items() if key != "type"}
    yield "training_data or validation_data", {"batch_size": None}
    yield "learning_rate, as start_lr", {"lr": None}
