"""What the training loop asks of a tensor library."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import rankguard
from rankguard.trainer.config import schedule
from rankguard.trainer.config.factories import Factories
from rankguard.trainer.config.plan import Plan
from rankguard.trainer.config.validation import ROLES, branches, loss_of, part_of, parts
from rankguard.trainer.errors import ConfigError
from rankguard.trainer.seeds import derive, seed_globals

Metrics = dict[str, float]
Trees = dict[str, Any]  # by the part's name; each is arrays in dicts, lists and tuples

LOSS = "loss"


class Backend(ABC):
    """One is made for each entry of the resilient function. A healthy rank keeps it through a recovery.

    Only `make_ranks_equal`, `join` and `compute` may communicate.
    """

    framework: ClassVar[str] = "numpy"  # for rankguard.resilient
    suffix: ClassVar[str] = ".np"
    unsupported: ClassVar[tuple[str, ...]] = ()  # keys such as "model.shared_dict", which are then refused

    def __init__(self, plan: Plan, factories: Factories, example: Callable[[str], Any], device: Any = None) -> None:
        """`example` gives a batch of a task, and leaves the position in its data as it is."""
        self.plan = plan
        self.config = plan.config
        self.example = example
        self.device = device
        model = plan.config.model
        self.tasks = {task: [part_of(model, task, role)[0] for role in ROLES] for task in branches(model)}
        self.trainable = [name for name, part in parts(model).items() if part.trainable]
        self.parts: dict[str, Any] = {}
        for name, part in parts(model).items():
            self.seed(derive(plan.seed, name))
            self.parts[name] = factories.call(name, part.factory, part.args)
        self.losses: dict[str, Any] = {}
        for task in self.tasks:
            key, loss = loss_of(plan.config, task)
            self.losses[task] = factories.call(key, loss.factory, loss.args)
            if not callable(self.losses[task]):
                raise ConfigError(f"{key}: {loss.factory} should return a function of the outputs and the targets")
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Makes fresh weights and an optimizer for `self.parts`, which the factories have returned."""

    @abstractmethod
    def join(self, job: "rankguard.Job") -> None:
        """Passes weights and optimizer to `job.protect()`. A recovery may restore them between any two steps."""

    @abstractmethod
    def compute(self, task: str, batches: Sequence[Any], rate: float) -> tuple[Metrics, object]:
        """The forward and backward passes. Returns this rank's metrics, and whatever else must be finite, or None."""

    @abstractmethod
    def apply(self) -> None:
        """Applies the update that was computed last. It runs inside `job.update()`."""

    @abstractmethod
    def weights(self) -> Trees:
        """The parts' weights. They may share memory with the live ones."""

    @abstractmethod
    def load_weights(self, weights: Trees) -> None:
        """Called before `join`. The weights have the form of `weights()`."""

    def optimizer_state(self) -> Trees:
        return {}

    def load_optimizer_state(self, state: Trees) -> None:  # noqa: B027
        """Called before `join`. A part that was frozen has no state."""

    def other_state(self) -> Any:
        """Whatever else steps have changed, for a restart."""
        return {}

    def load_other_state(self, state: Any) -> None:  # noqa: B027
        """Called before `join`, with what `other_state` returned."""

    def make_ranks_equal(self) -> None:  # noqa: B027
        """Called before `join`, unless protected state is about to replace the weights."""

    def evaluate(self, task: str, batch: Any) -> Metrics:
        """The metrics of one batch, on this rank alone and in eval mode."""
        return {}

    def learning_rate(self, step: int) -> float:
        return schedule.learning_rate(self.config, step)

    def begin(self) -> None:  # noqa: B027
        """Called before the loop."""

    def end(self) -> None:  # noqa: B027
        """Called after the loop, however it ends, and also if `begin` raises."""

    @classmethod
    def seed(cls, seed: int) -> None:
        """Seeds the global generators."""
        seed_globals(seed)

    @classmethod
    def collate(cls, samples: Sequence[Any]) -> Any:
        if isinstance(first := samples[0], Mapping):
            return {name: cls.collate([sample[name] for sample in samples]) for name in first}
        if isinstance(first, tuple) or (isinstance(first, list) and not np.isscalar(first[0])):
            return tuple(map(cls.collate, zip(*samples, strict=True)))
        return np.stack(samples)

    @classmethod
    def adopt(cls, source: Any) -> Any:
        """Returns a source of data in a form that outlives a recovery."""
        return source

    @classmethod
    def write(cls, path: Path, checkpoint: dict[str, Any]) -> None:
        rankguard.save(path, checkpoint, cls.framework, checkpoint["step"])

    @classmethod
    def read(cls, path: Path) -> Any:
        """Reads a checkpoint, and must not run code from the file. Raises CheckpointError."""
        return rankguard.load(path)

    @classmethod
    def session(cls) -> contextlib.AbstractContextManager[None]:
        """A context around the resilient function, entered once."""
        return contextlib.nullcontext()


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    """A batch that is no pair goes whole to the backbone and to the loss."""
    return (batch[0], batch[1]) if isinstance(batch, tuple | list) and len(batch) == 2 else (batch, batch)


def named_metrics(result: Any) -> dict[str, Any]:
    """Checks what a loss has returned, and gives it as metrics by name."""
    metrics = dict(result) if isinstance(result, Mapping) else {LOSS: result}
    if LOSS not in metrics:
        raise ConfigError(f"a loss must return a number, or metrics with one named {LOSS!r}; it gave {list(metrics)}")
    for name, value in metrics.items():
        if not isinstance(name, str) or name.split() != [name]:
            raise ConfigError(f"a loss gave a metric named {name!r}, which cannot head a column")
        shape = getattr(value, "shape", () if isinstance(value, int | float) else None)
        if shape is None or any(size != 1 for size in shape):
            what = f"a {type(value).__name__}" if shape is None else f"an array of shape {list(shape)}"
            raise ConfigError(f"a loss gave {what} as {name!r}, where one number belongs")
    return metrics


def mean(metrics: Sequence[Metrics], weights: Sequence[float] | None = None) -> Metrics:
    """The mean of each metric, over the entries that have it."""
    weighted: dict[str, list[tuple[float, float]]] = {}
    for values, weight in zip(metrics, weights or [1] * len(metrics), strict=True):
        for name, value in values.items():
            weighted.setdefault(name, []).append((float(value), weight))
    return {name: sum(v * w for v, w in pairs) / sum(w for _, w in pairs) for name, pairs in weighted.items()}
