"""Rank 0's work between steps. Any of it may be cut short and done again, and then gives the same files."""

import math
from collections.abc import Callable
from pathlib import Path

from rankguard.errors import ResultError
from rankguard.trainer.backend import LOSS, Backend, Metrics
from rankguard.trainer.checkpoints.contents import Progress, contents, run_of
from rankguard.trainer.checkpoints.retention import INTERIM, BestCheckpoints, Series
from rankguard.trainer.config.tasks import DEFAULT
from rankguard.trainer.data.sources import Sources
from rankguard.trainer.errors import TrainingError, listed
from rankguard.trainer.loop.console import Console
from rankguard.trainer.loop.evaluation import Evaluation
from rankguard.trainer.loop.tables import Curve, ValidationLog, significant
from rankguard.trainer.trees import dotted, leaves_of


class RankZero:
    def __init__(self, backend: Backend, sources: Sources, console: Console) -> None:
        self._backend, self._console, self._config = backend, console, backend.config
        training, validating = self._config.training, self._config.validating
        prefix = Path(training.save_ckpt)
        self.series = Series(prefix, backend.suffix, training.max_ckpt_keep)
        self._best = BestCheckpoints(Path(validating.save_best_dir or prefix.parent), backend.suffix)
        self._curve, self._log = Curve(Path(training.disp_file)), ValidationLog(Path(validating.full_val_file))
        self._evaluation = Evaluation(backend, sources)
        self._keeps_best = validating.full_validation and validating.save_best

    def make_room(self, has_ranking: bool) -> None:
        """For a launch: what it might write over, and has not written itself, is kept."""
        plan = self._backend.plan
        source = plan.request.finetune or plan.request.init_model
        if source and (kept := self.series.rescue(Path(source))):
            self._console.warn(f"this run's checkpoints have the same names as {source}, so that is kept as {kept}")
        for interim in () if plan.request.restart else self.series.steps(INTERIM):
            self._console.warn(
                f"without --restart, this run begins anew; {interim} is kept as {self.series.rescue(interim)}"
            )
        self.set_aside_best(has_ranking)

    def set_aside_best(self, has_ranking: bool) -> None:
        """Those of another run, which this one's ranking would delete."""
        backend, plan = type(self._backend), self._backend.plan

        def is_ours(path: Path) -> bool:
            return has_ranking and run_of(path, backend) == plan.run

        if self._keeps_best and (folder := self._best.set_aside(stays=is_ours)):
            self._console.warn(f"the best checkpoints of an earlier run are now in {folder}")

    def try_validation(self) -> None:
        """Or a typing error in the metric's name would show at half time."""
        if self._config.validating.full_validation:
            self._evaluation.chosen(self._evaluation.full(limit=1))

    def open_files(self, step: int, ranked: list[int]) -> None:
        """Makes them as they were after that step."""
        if self._config.validating.full_validation:
            self._log.keep_through(step)
        if self._config.training.disp_training:
            self._curve.keep_through(step)
        self.series.prepare()
        if later := [path.name for path, saved in self.series.steps().items() if saved > step]:
            hint = "" if self._backend.plan.request.restart else "; --restart would go on from them"
            self._console.warn(f"later checkpoints are here, and count toward max_ckpt_keep: {listed(later, 3)}{hint}")
        self._arrange(ranked)

    def display(self, step: int, last: dict[str, Metrics]) -> None:
        validated = {task: metrics for task in self._evaluation.tasks if (metrics := self._evaluation.sample(task))}
        for task, metrics in validated.items():
            if math.isnan(metrics.get(LOSS, 0)):
                raise TrainingError(f"the validation loss of {task} is NaN at step {step}")
        trained = {
            task: last.get(task) or dict.fromkeys(validated.get(task, ()), math.nan) or self._evaluation.blank(task)
            for task in self._backend.tasks
        }
        if self._config.model.model_dict is None:  # a lone task goes unnamed
            trained, validated = ({"": each[DEFAULT]} if each else {} for each in (trained, validated))
        rate = self._backend.learning_rate(step - 1)
        self._curve.write(step, rate, trained, validated)
        self._console.report(step, rate, trained, validated, self._config.training.time_training)

    def evaluate(self, step: int) -> tuple[Metrics, str]:
        """With the name of the one that ranks."""
        metrics = self._evaluation.full()
        if math.isnan(metrics[name := self._evaluation.chosen(metrics)]):
            raise TrainingError(f"{name} is NaN at step {step}")
        return metrics, name

    def keep_best(self, step: int, progress: Progress) -> str:
        """Returns the path, if this step was saved."""
        ranked = [ranked_step for ranked_step, _ in progress.ranking]
        is_saved = self._keeps_best and step in ranked
        path = str(self._best.save(step, ranked, self._writer(step, progress))) if is_saved else ""
        self._arrange(ranked)  # in any case: a roll-back may have left those of steps that no longer count
        return path

    def log(self, step: int, metrics: Metrics, name: str, path: str) -> None:
        result = f"{name} = {significant(metrics[name])}"
        about = f"means over all validation data; the lowest {name} is best"
        remark = path and f"saved best checkpoint: {path} ({result})"
        self._log.write(step, self._config.training.numb_steps, metrics, about, remark)
        self._console.say(f"step {step}: full validation: {result}" + f", saved as {path}" * bool(path))

    def save(self, step: int, progress: Progress) -> None:
        path = self.series.save(step, self._writer(step, progress), interim=not progress.settled)
        hint = "" if progress.settled else f"; --restart {self.series.link} goes on from it"
        self._console.say(f"step {step}: saved {path}{hint}")

    def _arrange(self, ranked: list[int]) -> None:
        if self._keeps_best and (missing := self._best.arrange(ranked)):
            self._console.warn(f"the best checkpoints of steps {listed(map(str, missing))} are ranked, but not here")

    def _writer(self, step: int, progress: Progress) -> Callable[[Path], None]:
        checkpoint = contents(self._backend, step, progress)
        for path, leaf in leaves_of(checkpoint["model"]).items():
            if hasattr(leaf, "shape") and (leaf != leaf).any():  # it must not displace a good one
                raise ResultError(f"{dotted(path)} holds NaN at step {step}")
        self._curve.sync()
        self._log.sync()

        def write(path: Path) -> None:
            self._backend.write(path, checkpoint)
            self._backend.read(path)  # before it displaces an older one

        return write
