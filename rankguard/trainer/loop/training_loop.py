"""The training loop, as a client of `job`. Its own state changes inside `job.update()`, like any script's."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import rankguard
from rankguard.errors import ResultError, UsageError
from rankguard.trainer.backend import LOSS, Backend
from rankguard.trainer.checkpoints.contents import Progress
from rankguard.trainer.config import schedule
from rankguard.trainer.config.schema import Config
from rankguard.trainer.config.tasks import TaskSampler
from rankguard.trainer.data.batches import BatchReader
from rankguard.trainer.data.division import Division, IncompatiblePosition, Position
from rankguard.trainer.data.sources import TRAINING, Sources
from rankguard.trainer.errors import TrainingError
from rankguard.trainer.loop.console import ProgressConsole
from rankguard.trainer.loop.rank_zero import RankZero
from rankguard.trainer.seeds import derive
from rankguard.worker.local_state.batching import Batching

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
        self._tasks = TaskSampler(list(backend.tasks), self._plan.probabilities)
        self._readers = [sources.reader(task, TRAINING) for task in self._tasks.names]
        self._metric = self._config.validating.validation_metric
        self.in_step = False  # then buffers and metrics may be ahead of the weights
        self.rank_zero = RankZero(backend, sources, console)
        self.has_ranking = restored is not None and restored.metric.casefold() == self._metric.casefold()
        # The job's checkpoints store the items under these names, so they must never change.
        self._state = job.protect(
            drawn=restored.drawn if restored else 0,
            positions=[_saved_position(restored, task) for task in self._tasks.names],
            ranking=restored.ranking[: self._config.validating.max_best_ckpt] if restored and self.has_ranking else [],
            saved=self._plan.first_step,
            last=rankguard.per_rank(restored.last if restored else {}),
        )
        job._number_skips_from(self._plan.first_step)
        self._agree_on_divisions()
        saved = zip(self._tasks.names, self._readers, self._state.positions, strict=True)
        self._positions = [self._carry_over(task, reader, *position) for task, reader, position in saved]
        self._divisions = [reader.division.to_json() for reader in self._readers]

    @property
    def step(self) -> int:
        """The steps done in the whole run. The job counts only those of this launch."""
        return self._plan.first_step + self._job.step

    def run(self) -> None:
        job = self._job
        training = self._config.training
        for reader, position in zip(self._readers, self._positions, strict=True):
            _, taken = position
            if taken:  # now, since a step's time limit does not allow for a replay
                reader.seek(position)
        job.every(self.open_files, when=lambda done: not done, timeout=training.work_timeout)
        periodic = {self.display: schedule.displays, self.validate: schedule.validates, self.save: schedule.saves}
        for work, at_step in periodic.items():
            job.every(work, when=partial(self._is_due, at_step), timeout=training.work_timeout)
        with contextlib.ExitStack() as stack:
            stack.callback(self._backend.end)
            stack.callback(self._console.end_bar)
            for reader in self._readers:
                stack.callback(reader.close)
            self._backend.begin()
            self._console.start(self.step, training.numb_steps)
            for _ in job.steps(max(training.numb_steps - self._plan.first_step, 0)):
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

    def _agree_on_divisions(self) -> None:
        """Where the ranks' loaders differ, in length say, their batches count as of unknown size."""
        for reader in self._readers:
            if reader.division.is_own and len(set(self._job.gather(reader.division.to_json()))) > 1:
                reader.division = replace(reader.division, batching=Batching(0))

    def _carry_over(self, task: str, reader: BatchReader, epoch: int, taken: int, division: str = "") -> Position:
        """The protected positions stay as they are until a step commits, so each entry comes to the same result."""
        carry_over = self._job._carry_over
        try:
            if division:
                return reader.carry_over(Division.from_json(division), (epoch, taken))
            if taken and reader.division.is_own:
                unknown = "the checkpoint does not record how its ranks divided the data"
                if carry_over.resized:
                    raise IncompatiblePosition(unknown)
                self._console.warn(f"{unknown} of task {task}, so its position holds only on as many ranks as then")
        except IncompatiblePosition as problem:
            if self.step < self._config.training.numb_steps:
                carry_over.give_up(
                    f"the training data of task {task} is split by rank or makes its own batches, and cannot find its "
                    f"place with other ranks or another batch size than the checkpoint's: {problem}"
                )
            return epoch, 0
        return epoch, taken

    def _is_due(self, at_step: Callable[[Config, int], bool], done: int) -> bool:
        return bool(done or self._plan.has_pending_work) and at_step(self._config, self._plan.first_step + done)

    def _train(self, step: int) -> None:
        state = self._state
        backend = self._backend
        positions = list(self._positions)
        self.in_step = True
        for skipped in range(state.drawn, step):
            with self._job.phase("passing over a skipped step's batches", self._config.training.work_timeout):
                self._draw(skipped, positions)
        task, batches = self._draw(step, positions)
        backend.seed(derive(self._plan.seed, "step", step, self._job.rank))
        metrics, others = backend.compute(task, batches, backend.learning_rate(step))
        state.last = state.last | {task: {name: float(value) for name, value in metrics.items()}}
        try:
            with self._job.update(metrics.get(LOSS), others):
                backend.apply()
                state.drawn = step + 1
                state.positions = [(*at, division) for at, division in zip(positions, self._divisions, strict=True)]
        except ResultError as error:
            problem = str(error).replace("argument 1 of job.update()", "the loss")
            problem = problem.replace("argument 2 of job.update()", "the gradient")
            error.args = (f"{problem}, in training step {step + 1} (task {task})",)
            raise
        self.in_step = False
        self._positions = positions
        self._console.advance(step + 1)

    def _draw(self, step: int, positions: list[Position]) -> tuple[str, list[Any]]:
        task = self._tasks.draw(self._plan.seed, step)
        batches = []
        index = self._tasks.names.index(task)
        for _ in range(self._config.training.accumulation_steps):
            batch, positions[index] = self._readers[index].take(positions[index])
            batches.append(batch)
        return task, batches

    def _progress(self, work_done: bool) -> Progress:
        state = self._state
        names = self._tasks.names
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


def _saved_position(restored: Progress | None, task: str) -> tuple[Any, ...]:
    """A position, and then its division if that is known."""
    if restored is None or task not in restored.positions:
        return 0, 0
    division = [restored.divisions[task]] if task in restored.divisions else []
    return *restored.positions[task], *division
