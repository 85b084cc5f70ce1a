"""`rankguard.protect`, which picks the code for a trainer by its class. It imports no library that is not in use."""

from collections.abc import Iterable
from typing import TypeVar

from rankguard.errors import UsageError

T = TypeVar("T")


def protect(trainer: T, ignore: Iterable[str] = ()) -> T:
    """Has the trainer's next `train()` or `fit()` recover in place under `rankguard run`. Returns the trainer.

    `ignore` names variables or attributes that need not come back after a fault.
    """
    names = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(name, str) for name in names):
        raise UsageError("rankguard.protect() takes names as ignore=, as in ignore=['timer']")
    packages = [cls.__module__.partition(".")[0] for cls in type(trainer).__mro__ if cls.__name__ == "Trainer"]
    match packages[-1:]:
        case ["transformers"]:
            from rankguard.integrations.transformers import entry as transformers_entry

            transformers_entry.protect(trainer, names)
        case ["lightning" | "pytorch_lightning" as package]:
            from rankguard.integrations.lightning import entry as lightning_entry

            lightning_entry.protect(trainer, package, names)
        case _:
            given = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"an object of {type(trainer)}"
            raise UsageError(
                f"rankguard.protect() takes a Trainer of transformers or of Lightning, and was given {given}. For a "
                "loop of your own, use @rankguard.resilient; for another trainer, rankguard.run_trainer()"
            )
    return trainer
