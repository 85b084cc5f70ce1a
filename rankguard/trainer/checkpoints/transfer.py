"""Brings a checkpoint's weights into a fresh model."""

from collections.abc import Callable
from typing import Any

from rankguard.trainer.backend import Backend, Trees
from rankguard.trainer.checkpoints.contents import Checkpoint, by_part
from rankguard.trainer.checkpoints.finetune import Rule, Warn
from rankguard.trainer.config.factories import Factories
from rankguard.trainer.config.validation import ROLES, branches, labels_of, part_of
from rankguard.trainer.errors import ConfigError, listed
from rankguard.trainer.trees import KeyPath, dotted, form, leaves_of, map_leaves, misfit

_SHOWN = 4


def load_whole(backend: Backend, checkpoint: Checkpoint) -> None:
    """For --init-model and --restart, which take all or nothing."""
    fresh, model, sources = backend.weights(), backend.config.model, dict[str, str]()
    for task, names in backend.tasks.items():
        for role, name in zip(ROLES, names, strict=True):
            problem = misfit(leaves_of(fresh[name]), leaves_of(checkpoint.weights[task][role]))
            if checkpoint.model and task in branches(checkpoint.model) and not problem:
                if sources.setdefault(name, source := part_of(checkpoint.model, task, role)[0]) != source:
                    problem = "its tasks did not share that part"
                elif _relabelling(labels_of(model, task), labels_of(checkpoint.model, task)):
                    problem = "it has another type_map"
            if problem:
                raise ConfigError(f"{checkpoint.said} does not fit {name}: {problem}. --finetune takes what fits.")
    backend.load_weights(by_part(backend, checkpoint.weights))
    if backend.plan.request.restart:
        kind, saved = backend.config.optimizer.type, checkpoint.progress and checkpoint.progress.optimizer
        if saved != kind:
            raise ConfigError(f"optimizer.type: {checkpoint.said} has the state of {saved}; --init-model drops it")
        backend.load_optimizer_state(by_part(backend, checkpoint.optimizer))
        backend.load_other_state(checkpoint.other)


def load_by_rules(
    backend: Backend, checkpoint: Checkpoint, rules: dict[str, Rule], factories: Factories, warn: Warn
) -> None:
    weights, taken = backend.weights(), dict[str, int]()
    for task, rule in rules.items():
        has_branch = checkpoint.model and rule.source in branches(checkpoint.model)
        theirs = labels_of(checkpoint.model, rule.source) if checkpoint.model and has_branch else None
        rows = _relabelling(ours := labels_of(backend.config.model, task), theirs)
        hook = backend.config.hooks.label_axis
        if rows and ours and theirs:
            if not (hook or rule.new_head):
                raise ConfigError(f"hooks.label_axis: is needed, since {task} has another type_map than {rule.source}")
            new = listed(label for label in ours if label not in theirs) or "none"
            how = f"rows are matched by name, and new labels ({new}) start fresh" if hook else "no row is moved"
            warn(f"the type_map of {task} differs from the checkpoint's; {how}")
        for role, name in zip(rule.roles, backend.tasks[task], strict=False):
            if name not in taken:

                def axis_of(path: KeyPath, role: str = role, hook: str | None = hook if rows else None) -> Any:
                    return factories.call("hooks.label_axis", hook, {}, role=role, path=dotted(path)) if hook else None

                taken[name] = _copy_leaves(weights, name, checkpoint.weights[rule.source][role], axis_of, rows, warn)
        if not any(taken.get(name) for name in backend.tasks[task]):
            name = backend.tasks[task][0]
            problem = misfit(leaves_of(weights[name]), leaves_of(checkpoint.weights[rule.source][ROLES[0]]))
            raise ConfigError(f"{checkpoint.said}: none of its weights fits {name}: {problem or 'it has none'}")
    backend.load_weights(weights)


def _copy_leaves(
    weights: Trees, name: str, tree: Any, axis_of: Callable[[KeyPath], Any], rows: "_Rows | None", warn: Warn
) -> int:
    """Returns how many were copied, not counting scalars."""
    saved, left = leaves_of(tree), []

    def choose(path: KeyPath, fresh: Any) -> Any:
        if path in saved:
            axis = axis_of(path)
            leaf = rows.merge(dotted(path), fresh, saved[path], axis) if rows and axis is not None else saved[path]
            if form(leaf) == form(fresh):
                return leaf
        left.append(dotted(path))
        return fresh

    weights[name] = map_leaves(choose, weights[name])
    if left:
        warn(f"the checkpoint has nothing of the same shape and type for {listed(left, _SHOWN)} of {name}")
    arrays = (dotted(path) for path, leaf in leaves_of(weights[name]).items() if getattr(leaf, "shape", ()))
    return len(set(arrays) - set(left))


class _Rows:
    """Where the labels that two vocabularies share lie in each."""

    def __init__(self, ours: list[str], theirs: list[str]) -> None:
        places = {label: index for index, label in enumerate(theirs)}
        self._sizes = len(ours), len(theirs)
        self._ours = [index for index, label in enumerate(ours) if label in places]
        self._theirs = [places[ours[index]] for index in self._ours]

    def merge(self, what: str, fresh: Any, saved: Any, axis: int) -> Any:
        """None if they differ in more than their labels."""
        sizes = [leaf.shape[axis] if -leaf.ndim <= axis < leaf.ndim else None for leaf in (fresh, saved)]
        if tuple(sizes) != self._sizes:
            raise ConfigError(f"hooks.label_axis: axis {axis} of {what} is not as long as its type_map")
        merged, theirs = (fresh * 1).swapaxes(0, axis), saved.swapaxes(0, axis)  # a copy, in any library
        if form(merged[0]) != form(theirs[0]):
            return None
        for to, source in zip(self._ours, self._theirs, strict=True):  # as slices, which may lie on another device
            merged[to : to + 1] = theirs[source : source + 1]
        return merged.swapaxes(0, axis)


def _relabelling(ours: list[str] | None, theirs: list[str] | None) -> _Rows | None:
    return _Rows(ours, theirs) if ours and theirs and ours != theirs else None
