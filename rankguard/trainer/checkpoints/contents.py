"""What a trainer's checkpoint holds, and reading one that a user names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from rankguard.errors import CheckpointError
from rankguard.trainer.backend import Backend, Metrics, Trees
from rankguard.trainer.config.plan import Request, flag
from rankguard.trainer.config.schema import Model
from rankguard.trainer.config.tasks import DEFAULT
from rankguard.trainer.config.validation import ROLES, parse
from rankguard.trainer.data.division import Division
from rankguard.trainer.errors import ConfigError, nearest

FORMAT_VERSION = 1
SUFFIXES = {".pt": "torch", ".pth": "torch", ".jax": "jax"}

ByTask = dict[str, dict[str, Any]]  # by task, and then by role


class Progress(BaseModel):
    """All that a restart needs beside weights and optimizer."""

    model_config = ConfigDict(defer_build=True)

    seed: int
    run_id: str
    optimizer: str
    work_done: bool  # the step's display, validation and save are all done
    drawn: int = Field(ge=0)  # the steps whose batches the positions count
    positions: dict[str, tuple[int, int]]
    divisions: dict[str, str] = {}  # how each task's data was divided among the ranks; older files do not say
    last: dict[str, Metrics]  # each task's training metrics, on rank 0
    metric: str
    ranking: list[tuple[int, float]]  # steps and values, the best first

    def to_stored(self) -> dict[str, Any]:
        """These keys are the file format, so they stay as they are when a field gets another name."""
        return {
            "seed": self.seed,
            "run": self.run_id,
            "optimizer": self.optimizer,
            "settled": self.work_done,
            "drawn": self.drawn,
            "positions": self.positions,
            "divisions": self.divisions,
            "last": self.last,
            "metric": self.metric,
            "ranking": self.ranking,
        }

    @classmethod
    def from_stored(cls, stored: Any) -> "Progress":
        try:
            progress = cls(
                seed=stored["seed"],
                run_id=stored["run"],
                optimizer=stored["optimizer"],
                work_done=stored["settled"],
                drawn=stored["drawn"],
                positions=stored["positions"],
                divisions=stored.get("divisions", {}),
                last=stored["last"],
                metric=stored["metric"],
                ranking=stored["ranking"],
            )
            for division in progress.divisions.values():
                Division.from_json(division)  # so that a malformed one is refused with its file's name
        except (LookupError, TypeError, ValueError):
            raise CheckpointError("its trainer's state is malformed") from None
        return progress


@dataclass(frozen=True)
class TrainerCheckpoint:
    option: str  # the option and its value, for messages
    step: int
    weights: ByTask
    optimizer: ByTask
    other: Any
    model: Model | None
    progress: Progress | None

    @property
    def is_multitask(self) -> bool:
        return self.model.model_dict is not None if self.model else list(self.weights) != [DEFAULT]


def contents(backend: Backend, step: int, progress: Progress) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "step": step,
        "config": backend.config.model.model_dump(),
        "model": by_task(backend, backend.weights()),
        "optimizer": by_task(backend, backend.optimizer_state()),
        "other": backend.other_state(),
        "trainer": progress.to_stored(),
    }


def by_task(backend: Backend, trees: Trees) -> ByTask:
    return {
        task: {role: trees[name] for role, name in zip(ROLES, names, strict=True) if name in trees}
        for task, names in backend.tasks.items()
    }


def by_part(backend: Backend, trees: ByTask) -> Trees:
    return {
        name: trees[task][role]
        for task, names in backend.tasks.items()
        for role, name in zip(ROLES, names, strict=True)
        if role in trees.get(task, ())
    }


def locate(given: str, suffix: str) -> str:
    """A prefix gets the backend's suffix, unless it names a checkpoint as it is."""
    path = Path(given).expanduser()
    if path.suffix in (*SUFFIXES, suffix) or (path.exists() and not Path(f"{path}{suffix}").exists()):
        return str(path)
    return f"{path}{suffix}"


def open_checkpoint(request: Request, backend: type[Backend]) -> TrainerCheckpoint | None:
    if request.start is None:
        return None
    path = Path(getattr(request, request.start))
    option = f"{flag(request.start)} {path}"
    if not path.exists():
        beside = (other.name for other in path.parent.glob(f"*{backend.suffix}") if other.exists())
        problem = f"it is a link to {path.readlink()}, which is gone" if path.is_symlink() else "there is no such file"
        raise ConfigError(f"{option}: {problem}; {nearest(path.name, beside)}")
    if SUFFIXES.get(path.suffix, backend.framework) != backend.framework:
        raise ConfigError(
            f"{option}: a {SUFFIXES[path.suffix]} checkpoint does not fit the {backend.framework} backend"
        )
    try:
        return _parsed(option, backend.read(path))
    except (CheckpointError, ConfigError) as error:
        raise ConfigError(f"{option}: {error}") from None


def run_id_of(path: Path, backend: type[Backend]) -> str | None:
    try:
        progress = _parsed("", backend.read(path)).progress
    except (CheckpointError, ConfigError):
        return None
    return progress.run_id if progress else None


def _parsed(option: str, saved: Any) -> TrainerCheckpoint:
    if not (isinstance(saved, Mapping) and type(saved.get("format_version")) is int):
        raise CheckpointError("the trainer did not write it (for a job's own checkpoint, give --resume_from)")
    if (version := saved["format_version"]) > FORMAT_VERSION:
        raise CheckpointError(f"it has format version {version}, and this rankguard reads up to {FORMAT_VERSION}")
    step = saved.get("step")
    weights = saved.get("model")
    optimizer = saved.get("optimizer", {})
    has_weights = _is_by_task(weights) and weights and all(set(ROLES) <= set(own) for own in weights.values())
    if not (type(step) is int and step >= 0 and weights and has_weights and _is_by_task(optimizer)):
        raise CheckpointError("its step, weights or optimizer are missing or malformed")
    progress = Progress.from_stored(saved["trainer"]) if "trainer" in saved else None
    model = parse(Model, saved["config"]) if "config" in saved else None
    return TrainerCheckpoint(option, step, weights, optimizer, saved.get("other", {}), model, progress)


def _is_by_task(trees: object) -> bool:
    return isinstance(trees, dict) and all(isinstance(k, str) and isinstance(own, dict) for k, own in trees.items())
