"""Rank 0's work between steps. Any of it may be cut short and done again, and then gives the same files."""

import math
from collections.abc import Callable
from pathlib import Path

from rankguard.errors import ResultError
from rankguard.trainer.backend import LOSS, Backend, Metrics
from rankguard.trainer.checkpoints.contents import Progress, contents, run_id_of
from rankguard.trainer.checkpoints.retention import INTERIM, BestCheckpoints, NumberedCheckpoints
from rankguard.trainer.config.tasks import DEFAULT
from rankguard.trainer.data.sources import Sources
from rankguard.trainer.errors import TrainingError, listed
from rankguard.trainer.loop.console import ProgressConsole
from rankguard.trainer.loop.evaluation import Evaluation
from rankguard.trainer.loop.tables import Curve, ValidationLog, significant
from rankguard.trainer.trees import dotted, leaves_of


class RankZero:
    def __init__(self, backend: Backend, sources: Sources, console: ProgressConsole) -> None:
        self._backend = backend
        self._console = console
        self._config = backend.config
        training = self._config.training
        validating = self._config.validating
        prefix = Path(training.save_ckpt)
        self.checkpoints = NumberedCheckpoints(prefix, backend.suffix, training.max_ckpt_keep)
        self._best = BestCheckpoints(Path(validating.save_best_dir or prefix.parent), backend.suffix)
        self._curve = Curve(Path(training.disp_file))
        self._log = ValidationLog(Path(validating.full_val_file))
        self._evaluation = Evaluation(backend, sources)
        self._keeps_best = validating.full_validation and validating.save_best

    def back_up_earlier_run(self, has_ranking: bool) -> None:
        """At the start of a launch, keeps the earlier checkpoints that it could overwrite."""
        plan = self._backend.plan
        source = plan.request.finetune or plan.request.init_model
        if source and (kept := self.checkpoints.back_up(Path(source))):
            self._console.warn(f"this run's checkpoints have the same names as {source}, so that is kept as {kept}")
        if not plan.request.restart:
            for interim in self.checkpoints.steps(INTERIM):
                kept = self.checkpoints.back_up(interim)
                self._console.warn(f"without --restart, this run begins anew; {interim} is kept as {kept}")
        self.set_aside_best(has_ranking)

    def set_aside_best(self, has_ranking: bool) -> None:
        """Moves away the best checkpoints of another run, which this run's ranking would delete."""
        backend = type(self._backend)
        plan = self._backend.plan

        def is_ours(path: Path) -> bool:
            return has_ranking and run_id_of(path, backend) == plan.run_id

        if self._keeps_best and (folder := self._best.set_aside(stays=is_ours)):
            self._console.warn(f"the best checkpoints of an earlier run are now in {folder}")

    def try_validation(self) -> None:
        """Finds a mistake in the metric's name now, and not at the first full validation."""
        if self._config.validating.full_validation:
            self._evaluation.ranking_metric(self._evaluation.full(limit=1))

    def open_files(self, step: int, ranked: list[int]) -> None:
        """Puts the run's files back as they were after that step."""
        if self._config.validating.full_validation:
            self._log.keep_through(step)
        if self._config.training.disp_training:
            self._curve.keep_through(step)
        self.checkpoints.prepare()
        if later := [path.name for path, saved in self.checkpoints.steps().items() if saved > step]:
            hint = "" if self._backend.plan.request.restart else "; --restart would go on from them"
            self._console.warn(f"later checkpoints are here, and count toward max_ckpt_keep: {listed(later, 3)}{hint}")
        self._arrange(ranked)

    def display(self, step: int, last: dict[str, Metrics]) -> None:
        validated = {task: metrics for task in self._evaluation.tasks if (metrics := self._evaluation.sample(task))}
        for task, metrics in validated.items():
            if math.isnan(metrics.get(LOSS, 0)):
                raise TrainingError(f"the validation loss of {task} is NaN at step {step}")
        trained = {
            task: last.get(task)
            or dict.fromkeys(validated.get(task, ()), math.nan)
            or self._evaluation.nan_metrics(task)
            for task in self._backend.tasks
        }
        if self._config.model.model_dict is None:  # a lone task goes unnamed
            trained = {"": trained[DEFAULT]}
            validated = {"": validated[DEFAULT]} if validated else {}
        rate = self._backend.learning_rate(step - 1)
        self._curve.write(step, rate, trained, validated)
        self._console.report(step, rate, trained, validated, self._config.training.time_training)

    def evaluate(self, step: int) -> tuple[Metrics, str]:
        """Runs full validation. Returns the metrics, and the name of the one that ranks checkpoints."""
        metrics = self._evaluation.full()
        name = self._evaluation.ranking_metric(metrics)
        if math.isnan(metrics[name]):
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
        remark = f"saved best checkpoint: {path} ({result})" if path else ""
        self._log.write(step, self._config.training.numb_steps, metrics, about, remark)
        saved = f", saved as {path}" if path else ""
        self._console.say(f"step {step}: full validation: {result}{saved}")

    def save(self, step: int, progress: Progress) -> None:
        path = self.checkpoints.save(step, self._writer(step, progress), interim=not progress.work_done)
        hint = "" if progress.work_done else f"; --restart {self.checkpoints.link} goes on from it"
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
