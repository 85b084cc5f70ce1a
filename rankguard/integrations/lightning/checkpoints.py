"""Lightning's own checkpoints beside rankguard's state: the one that a job starts from, and the names of new ones."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rankguard.integrations.hooking import wrapping
from rankguard.integrations.lightning.private import Internals
from rankguard.worker import TrainerLoop

# rankguard's own state has these, and no hook needs the last two.
_LEFT_OUT = ("state_dict", "optimizer_states", "lr_schedulers", "hyper_parameters", "datamodule_hyper_parameters")


@contextlib.contextmanager
def repeating_first_load(loop: TrainerLoop, internals: Internals) -> Iterator[None]:
    """A later set-up must see what `ckpt_path` gave the first one. That file may be gone by then.

    The loops' counters decide whether there is a sanity check, and so which collectives the set-up runs.
    """
    repeated: dict[str, Any] = {}

    def after_load(checkpoint: dict[str, Any]) -> None:
        kept = loop.remember(
            "resumed from", lambda: {key: checkpoint[key] for key in checkpoint if key not in _LEFT_OUT}
        )
        if loop.resumes and kept:
            repeated.update(kept)
            internals.call_load_hooks(kept | {"state_dict": internals.trainer.lightning_module.state_dict()})

    def load_loops() -> None:
        if repeated:
            internals.load_loops(repeated)

    with internals.wrapping_load(after_load), internals.after_loading_loops(load_loops):
        yield


@contextlib.contextmanager
def keeping_names(loop: TrainerLoop, internals: Internals) -> Iterator[None]:
    """ModelCheckpoint adds a version to a name that is taken. A file from a save that is done again does not count."""
    trainer = internals.trainer
    callbacks = [c for c in trainer.checkpoint_callbacks if isinstance(c, internals.pl.callbacks.ModelCheckpoint)]
    taken = loop.remember("checkpoint files", lambda: _files_of(callbacks, internals) if trainer.is_global_zero else [])
    saved: list[str] = []
    loop.watch(saved_checkpoints=saved)

    def save(original: Callable[..., None], filepath: object, *args: object, **kwargs: object) -> None:
        loop.note_long_work()
        original(filepath, *args, **kwargs)
        if str(filepath) not in saved:
            saved.append(str(filepath))

    def exists(file_system: Any, original: Callable[..., bool], filepath: object, _: object) -> bool:
        is_known = str(filepath) in saved or internals.path_in(file_system, filepath) in taken
        return original(filepath, trainer) and bool(trainer.strategy.reduce_boolean_decision(is_known, all=False))

    with contextlib.ExitStack() as changes:
        changes.enter_context(wrapping(trainer, "save_checkpoint", save))
        for callback in callbacks:
            changes.enter_context(
                wrapping(callback, "file_exists", partial(exists, internals.file_system_of(callback)))
            )
        yield


def _files_of(callbacks: list[Any], internals: Internals) -> list[str]:
    files: list[str] = []
    for callback in callbacks:
        depth = 1 + (callback.filename or "").count("/")
        files += internals.file_system_of(callback).find(str(callback.dirpath), maxdepth=depth, withdirs=True)
    return files
