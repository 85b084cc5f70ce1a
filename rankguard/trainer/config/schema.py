"""Every key of a config, once. Validation and the manual's table both come from here.

Checkpoints hold a config and its digest, so a key keeps its name and its default. A new key needs a default.
"""

import contextlib
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    model_validator,
)

from rankguard.common.quantities import parse_count, parse_duration
from rankguard.trainer.errors import nearest


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else _thousands(value)


def _thousands(value: object) -> object:
    if isinstance(value, str) and value.lower().endswith("k"):
        with contextlib.suppress(ValueError):  # it is then refused as text
            return parse_count(value)
    return value


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return parse_duration(value)
    except ValueError as problem:
        raise ValueError(f"{value[:60]!r} {problem}") from None


def _as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _file_name(value: str) -> str:
    if not value.isprintable() or value.rpartition("/")[2] in ("", ".", ".."):
        raise ValueError(f"{value!r} does not end in a file's name")
    return value


def _word(value: str) -> str:
    if not value.isprintable() or len(value.split()) != 1 or value != value.strip():
        raise ValueError(f"{value!r} cannot head a column: a name must not be empty, or have spaces in it")
    return value


def _either(first: Any, kind: type, second: Any) -> Any:
    """`first` for input of that kind, so that an error speaks of one of the two. Tags are left out of messages."""
    choice = Discriminator(lambda value: "<first>" if isinstance(value, kind) else "<second>")
    return Annotated[Annotated[first, Tag("<first>")] | Annotated[second, Tag("<second>")], choice]


Whole = Annotated[int, BeforeValidator(_whole), Field(gt=-(2**62), lt=2**62)]
Count = Annotated[Whole, Field(gt=0)]
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, BeforeValidator(_as_text)]
TaskName = Annotated[str, AfterValidator(_word)]
FileName = Annotated[str, AfterValidator(_file_name)]


def key(default: Any = ..., *, about: str) -> Any:
    return Field(default, description=about)


class Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, protected_namespaces=(), defer_build=True)
    spellings: ClassVar[dict[str, str]] = {}  # other names of keys, as deepmd-kit has or had them

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, given: Any) -> Any:
        if isinstance(given, str) and "factory" in cls.model_fields:
            return {"factory": given}
        if not isinstance(given, dict):
            return {} if given is None else given
        spelt: dict[str, str] = {}
        for spelling in map(str, given):
            name = cls.spellings.get(spelling, spelling)
            if name in spelt:
                raise ValueError(f"{spelt[name]!r} and {spelling!r} are two names of one key")
            if name in cls.model_fields:
                spelt[name] = spelling
            elif not name.startswith("_"):
                raise ValueError(f"unknown key {name[:60]!r}; {nearest(name, cls.model_fields)}", name)
        return {name: given.get(spelling) for name, spelling in spelt.items()}


class Factory(Section):
    factory: str = key(about="`module:function`. The section may also be just this text.")
    args: dict[str, JsonValue] = key({}, about="The function's keyword arguments.")


class Part(Factory):
    trainable: bool = key(True, about="False freezes the part, and runs it in eval mode.")


def _part_or_name(value: object) -> str:
    is_name = type(value) is int or (isinstance(value, str) and ":" not in value)
    return "<name>" if is_name else "<part>"


PartOrName = Annotated[Annotated[Part, Tag("<part>")] | Annotated[Name, Tag("<name>")], Discriminator(_part_or_name)]


class Branch(Section):
    spellings = {"descriptor": "backbone", "fitting_net": "head"}

    backbone: PartOrName | None = key(None, about="A part, or the name of one in `shared_dict`.")
    head: PartOrName | None = key(None, about="The same.")
    finetune_head: Name = key("", about="The pretrained branch that `--finetune` starts from, or `RANDOM`.")
    model_branch_alias: list[Name] = key([], about="Other names by which a later job may fine-tune from this branch.")
    type_map: list[Name] | None = key(None, about="The names of the labels, in order.")


class Model(Branch):
    shared_dict: dict[str, Part] = key({}, about="Parts that several tasks use, by name.")
    model_dict: dict[TaskName, Branch] | None = key(None, about="Several tasks, each with its own keys as above.")


class Data(Factory):
    batch_size: Count | None = key(None, about="Samples in one rank's batch. Leave it out if the source gives batches.")


class TrainingData(Data):
    shuffle: bool = key(True, about="Whether a source that can be indexed is shuffled in each epoch.")


class ValidationData(Data):
    spellings = {"numb_batch": "numb_btch"}

    numb_btch: Whole = key(1, about="Batches that a display validates on; at least 1.")


class TaskData(Section):
    training_data: TrainingData | None = key(None, about="The data to train on.")
    validation_data: ValidationData | None = key(None, about="The data to validate on.")
    stat_file: FileName | None = key(None, about="For the pre-pass. It is created: as a file if `.h5` or `.hdf5`.")


class Training(TaskData):
    spellings = dict.fromkeys(["num_steps", "num_step", "numb_step", "stop_batch"], "numb_steps")

    data_dict: dict[str, TaskData] | None = key(None, about="With several tasks, those three keys for each.")
    model_prob: _either(list[float], list, dict[str, float]) = key(  # type: ignore[valid-type]
        {}, about="The tasks' weights, by name or in order. If empty, the sizes of their data."
    )
    numb_steps: Annotated[Whole, Field(ge=0)] = key(about="The step at which training ends.")
    seed: Whole | None = key(None, about="Decides weights, tasks, batches and dropout. If unset, one is drawn.")
    accumulation_steps: Count = key(1, about="Batches of one task whose gradients are averaged in a step.")
    gradient_max_norm: Size = key(0.0, about="Gradients are clipped to this norm. 0 is off.")
    disp_freq: Whole = key(1000, about="Display at step 1, and at multiples of this if it is above 0.")
    disp_file: FileName = key("lcurve.out", about="The learning curve.")
    disp_training: bool = key(True, about="False turns display and the curve off.")
    time_training: bool = key(True, about="Display shows the time of a step, and the time left.")
    save_freq: Whole = key(1000, about="Save at the end, and at multiples of this if it is above 0.")
    save_ckpt: FileName = key("model.ckpt", about="What the checkpoints' paths begin with.")
    max_ckpt_keep: Whole = key(5, about="How many are kept. 0 keeps all.")
    work_timeout: Annotated[float, Field(gt=0, lt=1e9), BeforeValidator(_seconds)] = key(
        1800.0, about="Seconds, or a duration such as `30m`, after which one display, validation or save has hung."
    )


class Validating(Section):
    full_validation: bool = key(False, about="Whether passes over all validation data are made.")
    validation_freq: Count = key(5000, about="Steps between two.")
    full_val_start: Annotated[Size, BeforeValidator(_thousands)] = key(
        0.5, about="The first: below 1 a share of `numb_steps`, above 1 a step, and 1 never."
    )
    validation_metric: str = key("loss", about="What ranks them, in any case; lower is better.")
    save_best: bool = key(True, about="False ranks and logs, but saves nothing.")
    max_best_ckpt: Count = key(1, about="How many of the best are kept.")
    save_best_dir: Annotated[str, Field(pattern="^[^\0]*$")] | None = key(
        None, about="Their folder. If unset, that of `save_ckpt`."
    )
    full_val_file: FileName = key("val.log", about="The log of the passes.")


class Optimizer(Section):
    type: Annotated[Literal["adam", "adamw", "sgd"], BeforeValidator(lambda name: str(name).lower())] = key(
        "adam", about="As torch defines them, on either backend."
    )
    weight_decay: Size = key(0.0, about="Decoupled with adamw, else added to the gradient.")
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = key([0.9, 0.999], about="For adam and adamw.")
    eps: Annotated[Size, Field(gt=0)] = key(1e-8, about="For adam and adamw.")
    momentum: Share = key(0.0, about="For sgd.")


class LearningRate(Section):
    type: Literal["constant", "exp", "cosine", "linear"] = key("constant", about="The way from one rate to the other.")
    start_lr: Size = key(1e-3, about="The rate after the warm-up.")
    stop_lr: Size | None = key(
        None, about="The rate that it falls toward, by `numb_steps`. If unset, 0; exp needs one above 0."
    )
    warmup_steps: Annotated[Whole, Field(ge=0)] = key(0, about="Steps in which the rate rises evenly to `start_lr`.")
    decay_steps: Count = key(1, about="The rate falls once in this many steps, and stays in between.")


class HookSettings(Section):
    pre_pass: str | None = key(None, about="`module:function` that looks at a task's data before the model is built.")
    refit_head: str | None = key(None, about="One that fits a fine-tuned head to the new data.")
    label_axis: str | None = key(None, about="One that says which axis of a weight runs over `type_map`.")


class Config(Section):
    backend: str = key(about="`torch`, `jax`, or `module:Class` for one of your own.")
    model: Model = key(about="A backbone and a head; or several tasks.")
    loss: Factory | None = key(None, about="The loss of every task that `loss_dict` does not name.")
    loss_dict: dict[str, Factory] = key({}, about="Losses by task.")
    training: Training = key(about="Data, steps, display and saving.")
    optimizer: Optimizer = key(Optimizer.model_construct(), about="One for all tasks.")
    learning_rate: LearningRate = key(LearningRate.model_construct(), about="A function of the job's step.")
    validating: Validating = key(Validating.model_construct(), about="Full validation, and the best checkpoints.")
    hooks: HookSettings = key(HookSettings.model_construct(), about="Optional, for what is particular to a field.")
