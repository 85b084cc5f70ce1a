"""The training loop, as a client of `job`. Its own state changes inside `job.update()`, like any script's."""

import contextlib
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import TypeVar

import rankguard
from rankguard.errors import ResultError, UsageError
from rankguard.trainer.backend import LOSS, Backend
from rankguard.trainer.checkpoints.contents import Progress
from rankguard.trainer.config import schedule
from rankguard.trainer.config.schema import Config
from rankguard.trainer.data.sources import Sources
from rankguard.trainer.errors import TrainingError
from rankguard.trainer.loop.console import ProgressConsole
from rankguard.trainer.loop.rank_zero import RankZero
from rankguard.trainer.loop.training_data import SavedPosition, TrainingData
from rankguard.trainer.seeds import derive

T = TypeVar("T")


class TrainingLoop:
    def __init__(
        self,
        job: rankguard.Job,
        backend: Backend,
        sources: Sources,
        console: ProgressConsole,
        restored: Progress | None,
    ) -> None:
        """`restored` is what --restart goes on from. After a fault, `protect()` replaces it with newer state."""
        self._job = job
        self._backend = backend
        self._console = console
        self._plan = backend.plan
        self._config = backend.config
        self._data = TrainingData(job, backend, sources, console)
        self._metric = self._config.validating.validation_metric
        self.in_step = False  # then buffers and metrics may be ahead of the weights
        self.rank_zero = RankZero(backend, sources, console)
        self.has_ranking = restored is not None and restored.metric.casefold() == self._metric.casefold()
        # The job's checkpoints store the items under these names, so they must never change.
        self._state = job.protect(
            drawn=restored.drawn if restored else 0,
            positions=[_saved_position(restored, task) for task in self._data.tasks],
            ranking=restored.ranking[: self._config.validating.max_best_ckpt] if restored and self.has_ranking else [],
            saved=self._plan.first_step,
            last=rankguard.per_rank(restored.last if restored else {}),
        )
        job._number_skips_from(self._plan.first_step)

    @property
    def step(self) -> int:
        """The steps done in the whole run. The job counts only those of this launch."""
        return self._plan.first_step + self._job.step

    def run(self) -> None:
        job = self._job
        training = self._config.training
        self._data.seek(self._data.positions_in(self._state.positions))
        job.every(self.open_files, when=lambda done: not done, timeout=training.work_timeout)
        periodic = {self.display: schedule.displays, self.validate: schedule.validates, self.save: schedule.saves}
        for work, at_step in periodic.items():
            job.every(work, when=partial(self._is_due, at_step), timeout=training.work_timeout)
        with contextlib.ExitStack() as stack:
            stack.callback(self._backend.end)
            stack.callback(self._console.end_bar)
            stack.callback(self._data.close)
            self._backend.begin()
            self._console.start(self.step, training.numb_steps)
            for _ in job.steps(max(training.numb_steps - self._plan.first_step, 0)):
                with job.attempt():
                    self._train(self.step)

    def open_files(self) -> None:
        ranked = [step for step, _ in self._state.ranking]
        self._on_rank_zero("a trial of validation", self.rank_zero.try_validation)
        self._on_rank_zero("opening the files", lambda: self.rank_zero.open_files(self.step, ranked))

    def display(self) -> None:
        self._on_rank_zero("the display", lambda: self.rank_zero.display(self.step, self._state.last))

    def validate(self) -> None:
        step = self.step
        rank_zero = self.rank_zero
        metrics, name = self._on_rank_zero("full validation, in evaluating,", lambda: rank_zero.evaluate(step))
        entries = (dict(self._state.ranking) | {step: metrics[name]}).items()
        ranking = sorted(entries, key=itemgetter(1, 0))[: self._config.validating.max_best_ckpt]  # ties by step
        progress = self._progress(work_done=False).model_copy(update={"ranking": ranking})
        path = self._on_rank_zero("full validation, in saving the best,", lambda: rank_zero.keep_best(step, progress))
        self._on_rank_zero("full validation, in writing its log,", lambda: rank_zero.log(step, metrics, name, path))
        with self._job.update():
            self._state.ranking = ranking

    def save(self) -> None:
        self._on_rank_zero("saving", lambda: self.rank_zero.save(self.step, self._progress(work_done=True)))
        with self._job.update():
            self._state.saved = self.step

    def save_interim(self) -> None:
        """For a job that is told to save or stop. The step's display, validation or save may be unfinished."""
        if self._job.rank == 0 and not self.in_step and self.step != self._state.saved:
            self.rank_zero.save(self.step, self._progress(work_done=False))

    def _is_due(self, at_step: Callable[[Config, int], bool], done: int) -> bool:
        return bool(done or self._plan.has_pending_work) and at_step(self._config, self._plan.first_step + done)

    def _train(self, step: int) -> None:
        state = self._state
        backend = self._backend
        positions = self._data.positions_in(state.positions)
        self.in_step = True
        for skipped in range(state.drawn, step):
            with self._job.phase("passing over a skipped step's batches", self._config.training.work_timeout):
                self._data.draw(skipped, positions)
        task, batches = self._data.draw(step, positions)
        backend.seed(derive(self._plan.seed, "step", step, self._job.rank))
        metrics, others = backend.compute(task, batches, backend.learning_rate(step))
        state.last = state.last | {task: {name: float(value) for name, value in metrics.items()}}
        try:
            with self._job.update(metrics.get(LOSS), others):
                backend.apply()
                state.drawn = step + 1
                state.positions = self._data.to_saved(positions)
        except ResultError as error:
            problem = str(error).replace("argument 1 of job.update()", "the loss")
            problem = problem.replace("argument 2 of job.update()", "the gradient")
            error.args = (f"{problem}, in training step {step + 1} (task {task})",)
            raise
        self.in_step = False
        self._console.advance(step + 1)

    def _progress(self, work_done: bool) -> Progress:
        state = self._state
        names = self._data.tasks
        return Progress(
            seed=self._plan.seed,
            run_id=self._plan.run_id,
            optimizer=self._config.optimizer.type,
            work_done=work_done,
            drawn=state.drawn,
            positions={task: saved[:2] for task, saved in zip(names, state.positions, strict=True)},
            divisions={task: saved[2] for task, saved in zip(names, state.positions, strict=True) if saved[2:]},
            last={task: state.last[task] for task in names if task in state.last},
            metric=self._metric,
            ranking=state.ranking,
        )

    def _on_rank_zero(self, phase: str, work: Callable[[], T]) -> T:
        def run() -> T:
            try:
                return work()
            except (UsageError, ResultError):
                raise
            except Exception as error:
                cause = error if isinstance(error, TrainingError) else f"{type(error).__name__}: {error}"
                raise TrainingError(f"{phase} failed at step {self.step}: {cause}") from error

        return self._job.broadcast(run)


def _saved_position(restored: Progress | None, task: str) -> SavedPosition:
    if restored is None or task not in restored.positions:
        return 0, 0
    division = [restored.divisions[task]] if task in restored.divisions else []
    return *restored.positions[task], *division
