"""Rank 0's work between steps. Any of it may be cut short and done again, and then gives the same files."""

import math
from collections.abc import Callable
from pathlib import Path

from rankguard.errors import ResultError
from rankguard.trainer.backend import LOSS, Backend, Metrics
from rankguard.trainer.checkpoints import Progress, contents
from rankguard.trainer.console import Console
from rankguard.trainer.data import Sources
from rankguard.trainer.errors import TrainingError, listed
from rankguard.trainer.evaluation import Evaluation
from rankguard.trainer.shelves import Podium, Series
from rankguard.trainer.tables import Curve, ValidationLog, significant
from rankguard.trainer.trees import dotted, leaves_of


class Chief:
    def __init__(self, backend: Backend, sources: Sources, console: Console) -> None:
        self._backend, self._console, self._config = backend, console, backend.config
        training, validating = self._config.training, self._config.validating
        prefix = Path(training.save_ckpt)
        self.series = Series(prefix, backend.suffix, training.max_ckpt_keep)
        self._podium = Podium(Path(validating.save_best_dir or prefix.parent), backend.suffix)
        self._curve, self._log = Curve(Path(training.disp_file)), ValidationLog(Path(validating.full_val_file))
        self._evaluation = Evaluation(backend, sources)
        self._keeps_best = validating.full_validation and validating.save_best

    def clear_podium(self) -> None:
        if self._keeps_best and (folder := self._podium.set_aside()):
            self._console.warn(f"the best checkpoints of an earlier run are now in {folder}")

    def open_files(self, step: int, ranked: list[int]) -> None:
        """Makes them as they were after that step."""
        if self._config.validating.full_validation:
            self._evaluation.chosen(self._evaluation.full(limit=1))  # or a typing error would show at half time
            self._log.keep_through(step)
        if self._config.training.disp_training:
            self._curve.keep_through(step)
        self.series.prepare()
        if later := [path.name for path, saved in self.series.steps().items() if saved > step]:
            self._console.warn(f"later checkpoints are here, and count toward max_ckpt_keep: {listed(later, 3)}")
        if self._keeps_best and (missing := self._podium.arrange(ranked)):
            self._console.warn(f"the best checkpoints of steps {listed(map(str, missing))} are ranked, but not here")

    def display(self, step: int, last: dict[str, Metrics]) -> None:
        validated = {task: metrics for task in self._evaluation.tasks if (metrics := self._evaluation.sample(task))}
        for task, metrics in validated.items():
            if math.isnan(metrics.get(LOSS, 0)):
                raise TrainingError(f"the validation loss of {task} is NaN at step {step}")
        trained = {
            task: last.get(task) or dict.fromkeys(validated.get(task, ()), math.nan) or self._evaluation.blank(task)
            for task in self._backend.tasks
        }
        rate, is_multitask = self._backend.learning_rate(step - 1), self._config.model.model_dict is not None
        by_ending = ({f"_{task}" * is_multitask: own for task, own in each.items()} for each in (trained, validated))
        self._curve.write(step, rate, *by_ending)
        splits = {
            f"{task}_" * is_multitask + split: each[task]
            for task in trained
            for split, each in (("trn", trained), ("val", validated))
            if task in each
        }
        self._console.report(step, splits, rate, self._config.training.time_training)

    def evaluate(self, step: int) -> tuple[Metrics, str]:
        """With the name of the one that ranks."""
        metrics = self._evaluation.full()
        if math.isnan(metrics[name := self._evaluation.chosen(metrics)]):
            raise TrainingError(f"{name} is NaN at step {step}")
        return metrics, name

    def keep_best(self, step: int, progress: Progress) -> str:
        """Returns the path, if this step was saved."""
        ranked = [ranked_step for ranked_step, _ in progress.ranking]
        if self._keeps_best and step in ranked:
            return str(self._podium.save(step, ranked, self._writer(step, progress)))
        return ""

    def log(self, step: int, metrics: Metrics, name: str, path: str) -> None:
        result = f"{name} = {significant(metrics[name])}"
        about = f"means over all validation data; the lowest {name} is best"
        remark = path and f"saved best checkpoint: {path} ({result})"
        self._log.write(step, self._config.training.numb_steps, metrics, about, remark)
        self._console.say(f"step {step}: full validation: {result}" + f", saved as {path}" * bool(path))

    def save(self, step: int, progress: Progress) -> None:
        path = self.series.save(step, self._writer(step, progress), interim=not progress.settled)
        self._console.say(f"step {step}: saved {path}")

    def _writer(self, step: int, progress: Progress) -> Callable[[Path], None]:
        checkpoint = contents(self._backend, step, progress)
        for path, leaf in leaves_of(checkpoint["model"]).items():
            if hasattr(leaf, "shape") and (leaf != leaf).any():  # it must not displace a good one
                raise ResultError(f"{dotted(path)} holds NaN at step {step}")
        self._curve.sync()
        self._log.sync()
        return lambda path: self._backend.write(path, checkpoint)
