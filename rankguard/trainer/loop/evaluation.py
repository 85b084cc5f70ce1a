"""Metrics on validation data, which rank 0 alone computes."""

import math
from collections.abc import Iterable
from itertools import islice

from rankguard.trainer.backend import LOSS, Backend, Metrics, mean
from rankguard.trainer.config.validation import data_of, validated_tasks
from rankguard.trainer.data.batches import BatchReader, rows_in
from rankguard.trainer.data.sources import VALIDATION, Sources
from rankguard.trainer.errors import ConfigError, nearest
from rankguard.trainer.seeds import derive


class Evaluation:
    def __init__(self, backend: Backend, sources: Sources) -> None:
        self._backend = backend
        self._sources = sources
        self._config = backend.config
        self._readers: dict[str, BatchReader] = {}
        self.tasks = validated_tasks(self._config)

    def sample(self, task: str) -> Metrics:
        """Always on the same batches, so that the curve shows the model's change alone."""
        spec = data_of(self._config, task)[1].validation_data
        count = max(spec.numb_btch, 1) if spec else 1
        metrics, _ = self._evaluate_batches(task, count)
        return mean(metrics)

    def full(self, limit: int | None = None) -> Metrics:
        """The metrics on all validation data, by column of the log. Each batch is weighted by its rows."""
        by_task = {task: mean(*self._evaluate_batches(task, limit)) for task in self.tasks}
        if self._config.model.model_dict is None:
            return by_task[self.tasks[0]]
        columns = {f"{name}_{task}": value for task, metrics in by_task.items() for name, value in metrics.items()}
        overall = mean(list(by_task.values()))
        chosen = self._named_among(overall)
        if chosen:
            columns.setdefault(chosen, overall[chosen])
        return columns

    def ranking_metric(self, metrics: Metrics) -> str:
        """The name of the metric that ranks checkpoints."""
        if name := self._named_among(metrics):
            return name
        wanted = self._config.validating.validation_metric
        shared = [name.removesuffix(f"_{task}") for name in metrics for task in self.tasks]
        raise ConfigError(
            f"validating.validation_metric: no loss gives {wanted!r}; {nearest(wanted, [*shared, *metrics])}"
        )

    def nan_metrics(self, task: str) -> Metrics:
        """The columns of a task that has not been trained yet."""
        names = self._backend.evaluate(task, self._sources.example(task)) or [LOSS]
        return dict.fromkeys(names, math.nan)

    def _named_among(self, names: Iterable[str]) -> str | None:
        wanted = self._config.validating.validation_metric
        matches = [name for name in names if name.casefold() == wanted.casefold()]
        return wanted if wanted in matches else next(iter(matches), None)

    def _evaluate_batches(self, task: str, limit: int | None) -> tuple[list[Metrics], list[float]]:
        if task not in self._readers:
            self._readers[task] = self._sources.reader(task, VALIDATION)
        metrics = []
        rows = list[float]()
        for batch in islice(self._readers[task].one_pass(), limit):
            self._backend.seed(derive(self._backend.plan.seed, "evaluation", len(rows)))
            metrics.append(self._backend.evaluate(task, batch))
            rows.append(rows_in(batch))
        if not rows:
            raise ConfigError(f"{data_of(self._config, task)[0]}.{VALIDATION}: the data is empty")
        return metrics, rows
