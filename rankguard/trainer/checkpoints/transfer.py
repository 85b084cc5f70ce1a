"""Brings a checkpoint's weights into a fresh model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard.trainer.backend import Backend, Trees
from rankguard.trainer.checkpoints.contents import TrainerCheckpoint, by_part
from rankguard.trainer.checkpoints.finetune import Rule, Warn
from rankguard.trainer.config.factories import Factories
from rankguard.trainer.config.validation import ROLES, branches, labels_of, part_of
from rankguard.trainer.errors import ConfigError, listed
from rankguard.trainer.trees import KeyPath, dotted, first_mismatch, leaves_of, map_leaves, type_and_shape

_SHOWN = 4


def load_whole(backend: Backend, checkpoint: TrainerCheckpoint) -> None:
    """For --init-model and --restart, which take all or nothing."""
    fresh = backend.weights()
    model = backend.config.model
    sources = dict[str, str]()
    for task, names in backend.tasks.items():
        for role, name in zip(ROLES, names, strict=True):
            problem = first_mismatch(leaves_of(fresh[name]), leaves_of(checkpoint.weights[task][role]))
            if checkpoint.model and task in branches(checkpoint.model) and not problem:
                source, _ = part_of(checkpoint.model, task, role)
                if sources.setdefault(name, source) != source:
                    problem = "its tasks did not share that part"
                elif _relabelling(labels_of(model, task), labels_of(checkpoint.model, task)):
                    problem = "it has another type_map"
            if problem:
                raise ConfigError(f"{checkpoint.option} does not fit {name}: {problem}. --finetune takes what fits.")
    backend.load_weights(by_part(backend, checkpoint.weights))
    if backend.plan.request.restart:
        kind = backend.config.optimizer.type
        saved = checkpoint.progress and checkpoint.progress.optimizer
        if saved != kind:
            raise ConfigError(f"optimizer.type: {checkpoint.option} has the state of {saved}; --init-model drops it")
        backend.load_optimizer_state(by_part(backend, checkpoint.optimizer))
        backend.load_other_state(checkpoint.other)


def load_by_rules(
    backend: Backend, checkpoint: TrainerCheckpoint, rules: dict[str, Rule], factories: Factories, warn: Warn
) -> None:
    """For --finetune, which takes what fits."""
    weights = backend.weights()
    taken: dict[str, int] = {}  # how many arrays were copied, by part
    hook = backend.config.hooks.label_axis

    def label_axis(role: str, path: KeyPath) -> Any:
        return factories.call("hooks.label_axis", hook, {}, role=role, path=dotted(path)) if hook else None

    for task, rule in rules.items():
        ours = labels_of(backend.config.model, task)
        theirs = None
        if checkpoint.model and rule.source in branches(checkpoint.model):
            theirs = labels_of(checkpoint.model, rule.source)
        rows = _relabelling(ours, theirs)
        if rows and ours and theirs:
            if not (hook or rule.new_head):
                raise ConfigError(f"hooks.label_axis: is needed, since {task} has another type_map than {rule.source}")
            new = listed(label for label in ours if label not in theirs) or "none"
            how = f"rows are matched by name, and new labels ({new}) start fresh" if hook else "no row is moved"
            warn(f"the type_map of {task} differs from the checkpoint's; {how}")
        for role, name in zip(rule.roles, backend.tasks[task], strict=False):
            if name not in taken:
                saved = checkpoint.weights[rule.source][role]
                taken[name] = _copy_leaves(weights, name, saved, partial(label_axis, role), rows, warn)
        if not any(taken.get(name) for name in backend.tasks[task]):
            name = backend.tasks[task][0]
            problem = first_mismatch(leaves_of(weights[name]), leaves_of(checkpoint.weights[rule.source][ROLES[0]]))
            raise ConfigError(f"{checkpoint.option}: none of its weights fits {name}: {problem or 'it has none'}")
    backend.load_weights(weights)


def _copy_leaves(
    weights: Trees, name: str, tree: Any, axis_of: Callable[[KeyPath], Any], rows: "_LabelRows | None", warn: Warn
) -> int:
    """Returns how many were copied, not counting scalars."""
    saved = leaves_of(tree)
    not_copied = []

    def choose(path: KeyPath, fresh: Any) -> Any:
        if path in saved:
            leaf = saved[path]
            if rows and (axis := axis_of(path)) is not None:
                leaf = rows.merge(dotted(path), fresh, leaf, axis)
            if type_and_shape(leaf) == type_and_shape(fresh):
                return leaf
        not_copied.append(dotted(path))
        return fresh

    weights[name] = map_leaves(choose, weights[name])
    if not_copied:
        warn(f"the checkpoint has nothing of the same shape and type for {listed(not_copied, _SHOWN)} of {name}")
    arrays = (dotted(path) for path, leaf in leaves_of(weights[name]).items() if getattr(leaf, "shape", ()))
    return len(set(arrays) - set(not_copied))


class _LabelRows:
    """Where the labels that two vocabularies share lie in each."""

    def __init__(self, ours: list[str], theirs: list[str]) -> None:
        places = {label: index for index, label in enumerate(theirs)}
        self._sizes = len(ours), len(theirs)
        self._ours = [index for index, label in enumerate(ours) if label in places]
        self._theirs = [places[ours[index]] for index in self._ours]

    def merge(self, what: str, fresh: Any, saved: Any, axis: int) -> Any:
        """`fresh`, with the saved rows of the shared labels. None if the arrays differ in more than their labels."""
        sizes = [leaf.shape[axis] if -leaf.ndim <= axis < leaf.ndim else None for leaf in (fresh, saved)]
        if tuple(sizes) != self._sizes:
            raise ConfigError(f"hooks.label_axis: axis {axis} of {what} is not as long as its type_map")
        merged = (fresh * 1).swapaxes(0, axis)  # a copy, in any library
        theirs = saved.swapaxes(0, axis)
        if type_and_shape(merged[0]) != type_and_shape(theirs[0]):
            return None
        for to, source in zip(self._ours, self._theirs, strict=True):  # as slices, which may lie on another device
            merged[to : to + 1] = theirs[source : source + 1]
        return merged.swapaxes(0, axis)


def _relabelling(ours: list[str] | None, theirs: list[str] | None) -> _LabelRows | None:
    return _LabelRows(ours, theirs) if ours and theirs and ours != theirs else None
