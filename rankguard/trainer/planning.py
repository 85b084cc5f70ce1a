"""From a config and the options to a Plan, and from a Plan to a model that is ready to train."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from rankguard.trainer.backend import Backend
from rankguard.trainer.checkpoints import transfer
from rankguard.trainer.checkpoints.contents import TrainerCheckpoint, locate, open_checkpoint
from rankguard.trainer.checkpoints.finetune import Warn, rules_for, with_pretrained_settings
from rankguard.trainer.config.config_file import read_config
from rankguard.trainer.config.digest import RUN_SECTIONS, digest
from rankguard.trainer.config.factories import Factories
from rankguard.trainer.config.plan import Plan, Request
from rankguard.trainer.config.schema import Config
from rankguard.trainer.config.tasks import TaskSampler
from rankguard.trainer.config.validation import branches, data_of, loss_of, parts, validate
from rankguard.trainer.data.sources import OFFERED, TRAINING, VALIDATION, Sources
from rankguard.trainer.errors import ConfigError, nearest

_BACKENDS = {
    "torch": "rankguard.trainer.torch_backend:TorchBackend",
    "jax": "rankguard.trainer.jax_backend:JaxBackend",
}
_HOOK_ARGUMENTS = {
    "pre_pass": ("task", "data", "model", "stat_file"),
    "refit_head": ("task", "data", "backbone", "head", "weights"),
    "label_axis": ("role", "path"),
}


class Inputs:
    """What the user has handed in. The config is read only if a job has no plan yet."""

    def __init__(self, given: Path | Mapping[str, Any], request: Request, backend: str | None = None) -> None:
        self.file = given if isinstance(given, Path) else None
        self.factories = Factories(self.file.absolute().parent if self.file else None)
        self._given = given if self.file else self.factories.plain(given)
        self.backend_name = backend or self.config.backend
        self.backend = _backend_named(self.backend_name, self.factories)
        if start := request.start:
            request = replace(request, **{start: locate(getattr(request, start), self.backend.suffix)})  # type: ignore[arg-type]
        self.request = request

    @cached_property
    def config(self) -> Config:
        return validate(self.factories.plain(read_config(self.file)) if self.file else self._given)

    @property
    def config_digest(self) -> str:
        return digest(self.config)


class Planner:
    """One is made for each entry of the resilient function, so that the checkpoint is read once and then freed."""

    def __init__(self, inputs: Inputs, warn: Warn) -> None:
        self._inputs = inputs
        self._warn = warn

    @cached_property
    def checkpoint(self) -> TrainerCheckpoint | None:
        return open_checkpoint(self._inputs.request, self._inputs.backend)

    def draft(self) -> Plan:
        """The part of the plan that needs no data. It changes no file."""
        inputs = self._inputs
        config = self._inputs.config
        _refuse_unsupported(config, inputs.backend)
        _check_files(config, inputs)
        checkpoint = self.checkpoint
        seed = config.training.seed
        if checkpoint:
            rules = rules_for(config.model, checkpoint, inputs.request, self._warn)
            if inputs.request.use_pretrain_script:
                config = validate(with_pretrained_settings(config, checkpoint, rules, self._warn))
        _check_factories(config, inputs.factories, model_args=not self.has_pre_pass)
        first_step = 0
        has_pending_work = False
        run_id = ""
        if checkpoint and inputs.request.restart:
            if checkpoint.progress is None:
                raise ConfigError(f"{checkpoint.option}: it holds only weights, which --init-model takes")
            first_step = checkpoint.step
            has_pending_work = not checkpoint.progress.work_done
            run_id = checkpoint.progress.run_id
            seed = checkpoint.progress.seed if seed is None else seed
        if seed is None:
            seed = secrets.randbits(31)
        training = config.training.model_copy(update={"seed": seed})
        config = config.model_copy(update={"training": training})
        run_id = run_id or digest(config, RUN_SECTIONS)
        return Plan(
            config,
            inputs.request,
            first_step=first_step,
            has_pending_work=has_pending_work,
            run_id=run_id,
            config_digest=inputs.config_digest,
        )

    @property
    def has_pre_pass(self) -> bool:
        return bool(self._inputs.config.hooks.pre_pass) and not self._inputs.request.skip_neighbor_stat

    def complete(self, plan: Plan, sources: Sources) -> Plan:
        """Looks at the data, and writes the effective config."""
        config = plan.config
        tasks = list(branches(plan.config.model))
        stat_files = {task: _created(data_of(config, task)[1].stat_file) for task in tasks}
        if self.has_pre_pass:
            plan = self._pre_pass(plan, sources, stat_files)
        weights = config.training.model_prob or [sources.weight(task) if len(tasks) > 1 else 1 for task in tasks]
        output = Path(plan.request.output)
        file = self._inputs.file
        if not (file and output.exists() and output.samefile(file)):
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(json.dumps(plan.config.model_dump(exclude_none=True), indent=2) + "\n")
        return replace(plan, probabilities=TaskSampler(tasks, weights).probabilities)

    def load(self, backend: Backend) -> list[str]:
        """Gives the model the checkpoint's weights, and returns the tasks whose heads are to be refitted."""
        if not self.checkpoint:
            return []
        if backend.plan.request.finetune is None:
            transfer.load_whole(backend, self.checkpoint)
            return []
        rules = rules_for(backend.config.model, self.checkpoint, backend.plan.request, warn=lambda _: None)
        transfer.load_by_rules(backend, self.checkpoint, rules, self._inputs.factories, self._warn)
        return [task for task, rule in rules.items() if not rule.resume]

    def _pre_pass(self, plan: Plan, sources: Sources, stat_files: Mapping[str, Path | None]) -> Plan:
        changed = plan.config.model_dump()
        results = {}
        factories = self._inputs.factories
        for task, stat_file in stat_files.items():
            offered = {"task": task, "model": changed["model"], "stat_file": stat_file}
            hook = plan.config.hooks.pre_pass or ""
            data = sources.source(task, TRAINING)
            results[task] = factories.call("hooks.pre_pass", hook, {}, data=data, **offered)
        try:
            changed, results = json.loads(json.dumps([changed, results], default=lambda array: array.tolist()))
        except (AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"hooks.pre_pass: it may give only what JSON can hold, and arrays ({error})") from None
        config = validate(changed)
        _check_factories(config, factories, model_args=True)
        return replace(plan, config=config, pre_pass=results)


def _backend_named(name: str, factories: Factories) -> type[Backend]:
    if ":" not in name and name not in _BACKENDS:
        raise ConfigError(f"backend: unknown backend {name!r}; {nearest(name, _BACKENDS)}")
    try:
        backend = factories.find("backend", _BACKENDS.get(name, name))
    except ConfigError as error:
        if name in _BACKENDS and isinstance(cause := error.__cause__, ModuleNotFoundError):
            raise ConfigError(f"backend: {cause}; install rankguard with its [{name}] extra") from None
        raise
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise ConfigError(f"backend: {name} is not a subclass of rankguard.trainer.Backend")
    if backend.__abstractmethods__:
        raise ConfigError(f"backend: {name} lacks the methods {', '.join(sorted(backend.__abstractmethods__))}")
    return backend


def _refuse_unsupported(config: Config, backend: type[Backend]) -> None:
    given: Any = config.model_dump(exclude_defaults=True)
    for key in backend.unsupported:
        if reduce(lambda section, name: (section or {}).get(name), key.split("."), given) is not None:
            raise ConfigError(f"{key}: the backend {config.backend} does not support it")


def _check_factories(config: Config, factories: Factories, model_args: bool) -> None:
    """`model_args` is false while a pre-pass may yet supply the model's arguments."""
    for key, part in parts(config.model).items():
        if model_args:
            factories.check(key, part.factory, part.args)
        else:
            factories.find(key, part.factory)
    for task in branches(config.model):
        key, loss = loss_of(config, task)
        factories.check(key, loss.factory, loss.args)
        key, data = data_of(config, task)
        for split in (TRAINING, VALIDATION):
            if spec := getattr(data, split):
                factories.check(f"{key}.{split}", spec.factory, spec.args, OFFERED)
    for name, offered in _HOOK_ARGUMENTS.items():
        if hook := getattr(config.hooks, name):
            factories.check(f"hooks.{name}", hook, offered=offered)


def _check_files(config: Config, inputs: Inputs) -> None:
    """No two outputs may be the same file, and each must be in a folder that exists or can be made."""
    training = config.training
    validating = config.validating
    files = {"--output": inputs.request.output, "training.save_ckpt": f"{training.save_ckpt}-0"}
    if training.disp_training:
        files["training.disp_file"] = training.disp_file
    if validating.full_validation:
        files["validating.full_val_file"] = validating.full_val_file
        files["validating.save_best_dir"] = str(Path(validating.save_best_dir or ".", "best.ckpt-0"))
    owners = {inputs.file.resolve(): "the config"} if inputs.file else {}
    for key, name in files.items():
        path = Path(name).resolve()
        if path.is_dir():
            raise ConfigError(f"{key}: {name} is a folder")
        ancestor = next(parent for parent in path.parents if parent.exists())
        if not ancestor.is_dir():
            raise ConfigError(f"{key}: {ancestor} is not a folder")
        is_own_output = key == "--output" and path.suffix == ".json"  # an effective config that is run again
        if owners.setdefault(path, key) != key and not is_own_output and not path.is_char_device():
            raise ConfigError(f"{key}: {name} is also {owners[path]}")


def _created(stat_file: str | None) -> Path | None:
    if stat_file is None:
        return None
    path = Path(stat_file)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".h5", ".hdf5"):
            path.touch()
        else:
            path.mkdir()
    return path
