"""The trainer's resilient function. It plans once, and sets up on each rank that is new or has left its loop."""

import contextlib
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import rankguard
from rankguard.trainer.backend import Backend
from rankguard.trainer.checkpoints.contents import by_task
from rankguard.trainer.config.plan import Plan, Request, flag
from rankguard.trainer.config.validation import ROLES, branches, check_local, validated_tasks
from rankguard.trainer.data.sources import TRAINING, VALIDATION, Ranks, Sources
from rankguard.trainer.errors import ConfigError
from rankguard.trainer.loop.console import ProgressConsole
from rankguard.trainer.loop.training_loop import TrainingLoop
from rankguard.trainer.planning import Inputs, Planner
from rankguard.trainer.trees import first_mismatch, leaves_of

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
    with _errors_naming_file(given):
        inputs = Inputs(given, request, backend)
    trainer = _Trainer(inputs, columns)
    resilient = rankguard.resilient(framework=inputs.backend.framework, callbacks=[trainer])
    with inputs.backend.session():
        return resilient(trainer.enter)()


def check(file: Path, request: Request, resumes: bool) -> Inputs:
    """The checks that need no running job. A job that `resumes` has its plan already. No file is changed."""
    with _errors_naming_file(file):
        inputs = Inputs(file, request)
        planner = Planner(inputs, warn=lambda _: None)
        if resumes:
            return inputs
        plan = planner.draft()
        if request.start and not planner.has_pre_pass:
            sources = Sources(plan.config, inputs.backend, inputs.factories, {})
            planner.load(inputs.backend(plan, inputs.factories, sources.example))
    return inputs


@contextlib.contextmanager
def _errors_naming_file(given: object) -> Iterator[None]:
    """Puts the config's path in front of a ConfigError's message."""
    try:
        yield
    except ConfigError as error:
        if isinstance(given, Path):
            error.args = (f"{given}: {error}",)
        raise


class _Trainer(rankguard.Callback):
    """Lasts as long as the process, and makes a new TrainingLoop each time that the function is entered."""

    def __init__(self, inputs: Inputs, columns: int) -> None:
        self._inputs = inputs
        self._columns = columns
        self._sources_by_seed: dict[str, Any] = {}
        # Weak, since it holds devices and the model. The job keeps it alive for as long as it can go on.
        self._loop: Callable[[], TrainingLoop | None] = lambda: None
        self._is_recovering = False

    def enter(self, job: rankguard.Job) -> Path:
        self._loop = lambda: None
        with _errors_naming_file(self._inputs.file):
            loop = self._set_up(job)
            self._loop = weakref.ref(loop)
            self._is_recovering = False
            loop.run()
        self._loop = lambda: None
        return loop.rank_zero.checkpoints.link

    def on_stop(self, incident: rankguard.Incident) -> None:
        if not incident.kind:  # no fault: the job is ending, and could not wait for the next step
            self._save_interim()
        self._is_recovering = True

    def on_resume(self, incident: rankguard.Incident) -> None:
        self._is_recovering = False
        if loop := self._loop():
            loop.in_step = False

    def on_save(self, incident: rankguard.Incident) -> None:
        self._save_interim()

    def _save_interim(self) -> None:
        if not self._is_recovering and (loop := self._loop()):
            loop.save_interim()

    def _set_up(self, job: rankguard.Job) -> TrainingLoop:
        inputs = self._inputs
        console = job.once(lambda: ProgressConsole(job.rank == 0, self._columns))
        planner = Planner(inputs, console.warn)
        repair = job._attempt.repair
        repair.restores_in_protect = True  # all that follows is built from the saved plan
        state = job.protect(plan="")
        is_new = not state.plan
        if is_new:
            state.plan = job.broadcast(lambda: self._plan(job, planner, console).to_json())
        plan = Plan.from_json(state.plan)
        has_just_resumed = repair.saved_ranks > 0 and job.generation == 0  # from the job's own checkpoint
        if has_just_resumed:
            self._check_resumption(plan, console)
        sources = self._sources(job, plan)
        backend = inputs.backend(plan, inputs.factories, sources.example, job.device)
        if is_new:
            for task in planner.load(backend):
                self._refit(job, backend, sources, task)
            backend.make_ranks_equal()
        backend.join(job)
        restored = planner.checkpoint.progress if is_new and plan.request.restart and planner.checkpoint else None
        loop = TrainingLoop(job, backend, sources, console, restored)
        if is_new:  # not in job.every(): a roll-back to step 0 would take this run's files for another's
            job.broadcast(lambda: loop.rank_zero.back_up_earlier_run(loop.has_ranking))
        elif has_just_resumed and job.rank == 0:  # --resume_from may bring it to another run's folder
            loop.rank_zero.set_aside_best(has_ranking=True)
        return loop

    def _sources(self, job: rankguard.Job, plan: Plan) -> Sources:
        made = self._sources_by_seed.setdefault(str(plan.seed), {})  # a job that starts over may draw another seed
        ranks = Ranks(job.rank, job.world_size, job.gather)
        return Sources(plan.config, self._inputs.backend, self._inputs.factories, made, ranks)

    def _plan(self, job: rankguard.Job, planner: Planner, console: ProgressConsole) -> Plan:
        plan = planner.draft()
        sources = self._sources(job, plan)
        plan = planner.complete(plan, sources)
        config = plan.config
        start = f", from {getattr(plan.request, plan.request.start)}" if plan.request.start else ""
        if plan.first_step < config.training.numb_steps:
            steps = f"steps {plan.first_step + 1} to {config.training.numb_steps}"
        else:
            steps = f"no step is left after {plan.first_step}"
        console.say(f"training with {config.backend}, world size {job.world_size}, seed {plan.seed}{start}: {steps}")
        for task in branches(config.model):
            name = f" of {task}" if config.model.model_dict else ""
            probability = plan.probabilities[task] if config.model.model_dict else None
            console.say(f"training data{name}: {sources.summary(task, TRAINING, probability)}")
            if task in validated_tasks(config):
                console.say(f"validation data{name}: {sources.summary(task, VALIDATION, None)}")
        return plan

    def _check_resumption(self, plan: Plan, console: ProgressConsole) -> None:
        if plan.config_digest != self._inputs.config_digest:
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
            if problem := first_mismatch(leaves_of(weights["head"]), leaves_of(head)):
                raise ConfigError(f"hooks.refit_head: it should return the head's weights, but {problem}")
            return head

        _, head_name = backend.tasks[task]
        backend.load_weights(backend.weights() | {head_name: job.broadcast(refitted)})
