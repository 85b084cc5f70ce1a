"""The training loop, as a client of `job`. Its own state changes inside `job.update()`, like any script's."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import rankguard
from rankguard.errors import ResultError, UsageError
from rankguard.trainer.backend import LOSS, Backend
from rankguard.trainer.checkpoints.contents import Progress
from rankguard.trainer.config import schedule
from rankguard.trainer.config.schema import Config
from rankguard.trainer.config.tasks import Tasks
from rankguard.trainer.data.batches import Indexed, Stream
from rankguard.trainer.data.division import CannotGoOn, Division, Position
from rankguard.trainer.data.sources import TRAINING, Sources
from rankguard.trainer.errors import TrainingError
from rankguard.trainer.loop.console import Console
from rankguard.trainer.loop.rank_zero import RankZero
from rankguard.trainer.seeds import derive
from rankguard.worker.local_state.batching import Batching

T = TypeVar("T")


class Driver:
    def __init__(
        self, job: rankguard.Job, backend: Backend, sources: Sources, console: Console, restored: Progress | None
    ) -> None:
        """`restored` is what a restart goes on from. After a fault, `protect()` has what is newer."""
        self._job, self._backend, self._console = job, backend, console
        self._plan, self._config = backend.plan, backend.config
        self._tasks = Tasks(list(backend.tasks), self._plan.probabilities)
        self._feeds = [sources.feed(task, TRAINING) for task in self._tasks.names]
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
        saved = zip(self._tasks.names, self._feeds, self._state.positions, strict=True)
        self._positions = [self._carry_over(task, feed, *position) for task, feed, position in saved]
        self._divisions = [feed.division.to_json() for feed in self._feeds]

    @property
    def step(self) -> int:
        """How many are done. The job counts only those of this launch."""
        return self._plan.first_step + self._job.step

    def run(self) -> None:
        job, training = self._job, self._config.training
        for feed, position in zip(self._feeds, self._positions, strict=True):
            if position[1]:  # now, since a step's time limit does not allow for a replay
                feed.seek(position)
        job.every(self.open_files, when=lambda done: not done, timeout=training.work_timeout)
        works = {self.display: schedule.displays, self.validate: schedule.validates, self.save: schedule.saves}
        for work, at_step in works.items():
            job.every(work, when=partial(self._is_due, at_step), timeout=training.work_timeout)
        with contextlib.ExitStack() as stack:
            stack.callback(self._backend.end)
            stack.callback(self._console.end_bar)
            for feed in self._feeds:
                stack.callback(feed.close)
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
        step, rank_zero = self.step, self.rank_zero
        metrics, name = self._on_rank_zero("full validation, in evaluating,", lambda: rank_zero.evaluate(step))
        entries = (dict(self._state.ranking) | {step: metrics[name]}).items()
        ranking = sorted(entries, key=lambda entry: entry[::-1])[: self._config.validating.max_best_ckpt]
        progress = self._progress(settled=False).model_copy(update={"ranking": ranking})
        path = self._on_rank_zero("full validation, in saving the best,", lambda: rank_zero.keep_best(step, progress))
        self._on_rank_zero("full validation, in writing its log,", lambda: rank_zero.log(step, metrics, name, path))
        with self._job.update():
            self._state.ranking = ranking

    def save(self) -> None:
        self._on_rank_zero("saving", lambda: self.rank_zero.save(self.step, self._progress(settled=True)))
        with self._job.update():
            self._state.saved = self.step

    def save_interim(self) -> None:
        """When the job is told to save or stop. It may be in the middle of a step's work."""
        if not (self._job.rank or self.in_step) and self.step != self._state.saved:
            self.rank_zero.save(self.step, self._progress(settled=False))

    def _agree_on_divisions(self) -> None:
        """Where the ranks' loaders differ, in length say, their batches count as of unknown size."""
        for feed in self._feeds:
            if feed.division.is_own and len(set(self._job.gather(feed.division.to_json()))) > 1:
                feed.division = replace(feed.division, batching=Batching(0))

    def _carry_over(self, task: str, feed: Indexed | Stream, epoch: int, taken: int, division: str = "") -> Position:
        """The protected positions stay as they are until a step commits, so each entry comes to the same result."""
        carry_over = self._job._carry_over
        try:
            if division:
                return feed.carry_over(Division.from_json(division), (epoch, taken))
            if taken and feed.division.is_own:
                unknown = "the checkpoint does not record how its ranks divided the data"
                if carry_over.resized:
                    raise CannotGoOn(unknown)
                self._console.warn(f"{unknown} of task {task}, so its position holds only on as many ranks as then")
        except CannotGoOn as problem:
            if self.step < self._config.training.numb_steps:
                carry_over.give_up(
                    f"the training data of task {task} is split by rank or makes its own batches, and cannot find its "
                    f"place with other ranks or another batch size than the checkpoint's: {problem}"
                )
            return epoch, 0
        return epoch, taken

    def _is_due(self, at_step: Callable[[Config, int], bool], done: int) -> bool:
        return bool(done or self._plan.unsettled) and at_step(self._config, self._plan.first_step + done)

    def _train(self, step: int) -> None:
        state, backend, positions = self._state, self._backend, list(self._positions)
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
        self.in_step, self._positions = False, positions
        self._console.advance(step + 1)

    def _draw(self, step: int, positions: list[Position]) -> tuple[str, list[Any]]:
        task, batches = self._tasks.draw(self._plan.seed, step), []
        index = self._tasks.names.index(task)
        for _ in range(self._config.training.accumulation_steps):
            batch, positions[index] = self._feeds[index].take(positions[index])
            batches.append(batch)
        return task, batches

    def _progress(self, settled: bool) -> Progress:
        state, names = self._state, self._tasks.names
        return Progress(
            seed=self._plan.seed,
            run=self._plan.run,
            optimizer=self._config.optimizer.type,
            settled=settled,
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
