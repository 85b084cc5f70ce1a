"""The way in: a resilient function that plans once, and then sets up and trains at each entry."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import rankguard
from rankguard.trainer.backend import Backend
from rankguard.trainer.checkpoints.contents import by_task
from rankguard.trainer.config.plan import Plan, Request, flag
from rankguard.trainer.config.validation import ROLES, branches, check_local, validated_tasks
from rankguard.trainer.data.sources import TRAINING, VALIDATION, Ranks, Sources
from rankguard.trainer.errors import ConfigError
from rankguard.trainer.loop.console import Console
from rankguard.trainer.loop.driver import Driver
from rankguard.trainer.planning import Inputs, Planner
from rankguard.trainer.trees import leaves_of, misfit

PathName = str | os.PathLike[str]


def train(
    config: PathName | Mapping[str, Any],
    *,
    restart: PathName | None = None,
    init_model: PathName | None = None,
    finetune: PathName | None = None,
    model_branch: str = "",
    use_pretrain_script: bool = False,
    output: PathName = "out.json",
    skip_neighbor_stat: bool = False,
) -> Path:
    """`rankguard train` from Python. Returns the link to the last checkpoint.

    `config` is a file, or its contents, in which a function may stand for its name. Under `rankguard run` the job
    recovers from faults; this is then the script's one resilient function.
    """
    paths = {"config": config, "restart": restart, "init_model": init_model, "finetune": finetune, "output": output}
    for name, path in paths.items():
        if isinstance(path, str | os.PathLike):
            check_local(name, path)
    restart, init_model, finetune = (None if p is None else os.fspath(p) for p in (restart, init_model, finetune))
    request = Request(
        restart, init_model, finetune, model_branch, use_pretrain_script, os.fspath(output), skip_neighbor_stat
    )
    given = config if isinstance(config, Mapping) else Path(config)
    return run(given, request, columns=shutil.get_terminal_size().columns if sys.stdout.isatty() else 0)


def run(given: Path | Mapping[str, Any], request: Request, columns: int, backend: str | None = None) -> Path:
    with _naming(given):
        inputs = Inputs(given, request, backend)
    launch = _Launch(inputs, columns)
    with inputs.backend.session():
        return rankguard.resilient(framework=inputs.backend.framework, callbacks=[launch])(launch.enter)()


def check(file: Path, request: Request, resumes: bool) -> Inputs:
    """Refuses what can be known to be wrong with no job, and changes no file. A job that `resumes` needs no start."""
    with _naming(file):
        planner = Planner(inputs := Inputs(file, request), warn=lambda _: None)
        if resumes:
            return inputs
        plan = planner.draft()
        if request.start and not planner.has_pre_pass:
            sources = Sources(plan.config, inputs.backend, inputs.factories, {})
            planner.load(inputs.backend(plan, inputs.factories, sources.example))
    return inputs


@contextlib.contextmanager
def _naming(given: object) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if isinstance(given, Path):
            error.args = (f"{given}: {error}",)
        raise


class _Launch(rankguard.Callback):
    """What lasts as long as the process."""

    def __init__(self, inputs: Inputs, columns: int) -> None:
        self._inputs, self._columns = inputs, columns
        self._made: dict[str, Any] = {}
        self._driver: Driver | None = None
        self._resumes = False  # from a checkpoint of the job's own, and not of the trainer

    def enter(self, job: rankguard.Job) -> Path:
        with _naming(self._inputs.file):
            self._driver = self._set_up(job)
            self._driver.run()
        link, self._driver = self._driver.rank_zero.series.link, None
        return link

    def on_stop(self, incident: rankguard.Incident) -> None:
        driver, self._driver = self._driver, None  # it holds this generation's group and devices
        if driver and not incident.kind:  # no fault: the job is ending, and could not wait for the next step
            driver.save_interim()

    def on_load(self, incident: rankguard.Incident) -> None:
        self._resumes = True

    def on_save(self, incident: rankguard.Incident) -> None:
        if self._driver:
            self._driver.save_interim()

    def _set_up(self, job: rankguard.Job) -> Driver:
        inputs, console = self._inputs, job.once(lambda: Console(not job.rank, self._columns))
        planner, kept = Planner(inputs, console.warn), job.protect(plan="")
        is_new = not kept.plan
        if is_new:
            kept.plan = job.broadcast(lambda: self._plan(job, planner, console).to_json())
        plan = Plan.from_json(kept.plan)
        if self._resumes and not job.generation:
            self._check_resumption(plan, console)
        sources = self._sources(job, plan)
        backend = inputs.backend(plan, inputs.factories, sources.example, job.device)
        for task in planner.load(backend) if is_new else ():
            self._refit(job, backend, sources, task)
        backend.join(job)
        restored = planner.checkpoint.progress if is_new and plan.request.restart and planner.checkpoint else None
        driver = Driver(job, backend, sources, console, restored)
        if is_new:  # not as work: a roll-back to step 0 would take this run's files for another's
            job.broadcast(lambda: driver.rank_zero.make_room(driver.has_ranking))
        elif self._resumes and not (job.rank or job.generation):  # --resume_from may bring it to another run's folder
            driver.rank_zero.set_aside_best(has_ranking=True)
        return driver

    def _sources(self, job: rankguard.Job, plan: Plan) -> Sources:
        made = self._made.setdefault(str(plan.seed), {})  # a job that starts over may draw another seed
        ranks = Ranks(job.rank, job.world_size, job.gather)
        return Sources(plan.config, self._inputs.backend, self._inputs.factories, made, ranks)

    def _plan(self, job: rankguard.Job, planner: Planner, console: Console) -> Plan:
        plan = planner.draft()
        plan = planner.complete(plan, sources := self._sources(job, plan))
        config, tasks = plan.config, list(branches(plan.config.model))
        start = f", from {getattr(plan.request, plan.request.start)}" if plan.request.start else ""
        left = f"steps {plan.first_step + 1} to {config.training.numb_steps}"
        left = left if plan.first_step < config.training.numb_steps else f"no step is left after {plan.first_step}"
        console.say(f"training with {config.backend}, world size {job.world_size}, seed {plan.seed}{start}: {left}")
        for task in tasks:
            name, probability = (f" of {task}", plan.probabilities[task]) if config.model.model_dict else ("", None)
            console.say(f"training data{name}: {sources.summary(task, TRAINING, probability)}")
            if task in validated_tasks(config):
                console.say(f"validation data{name}: {sources.summary(task, VALIDATION, None)}")
        return plan

    def _check_resumption(self, plan: Plan, console: Console) -> None:
        if plan.origin != self._inputs.origin:
            raise ConfigError(
                "the config has changed since the job began that this one resumes. Name another --checkpoint_dir, "
                "give no --resume_from, and add --restart if there are steps to keep."
            )
        if (start := self._inputs.request.start) and self._inputs.request != plan.request:
            console.warn(f"the job resumes from --checkpoint_dir or --resume_from, so {flag(start)} is not used")

    def _refit(self, job: rankguard.Job, backend: Backend, sources: Sources, task: str) -> None:
        if not (hook := backend.config.hooks.refit_head):
            return

        def refitted() -> Any:
            offered = dict(zip(ROLES, (backend.parts[name] for name in backend.tasks[task]), strict=True))
            offered |= {"task": task, "data": sources.source(task, TRAINING)}
            weights = by_task(backend, backend.weights())[task]
            head = self._inputs.factories.call("hooks.refit_head", hook, {}, weights=weights, **offered)
            if problem := misfit(leaves_of(weights["head"]), leaves_of(head)):
                raise ConfigError(f"hooks.refit_head: it should return the head's weights, but {problem}")
            return head

        backend.load_weights(backend.weights() | {backend.tasks[task][1]: job.broadcast(refitted)})
