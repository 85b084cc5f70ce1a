"""Takes over a trainer's methods, and leaves its loop where a stage ends."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from rankguard.common.replacing import replacing
from rankguard.worker.trainers import process
from rankguard.worker.trainers.loop import TrainerLoop

_PROTECTED = "rankguard_protected"


class EndOfStage(BaseException):
    """Leaves the library's loop where a stage ends. It is no Exception, so that `except Exception` lets it by."""

    def __init__(self, following: str) -> None:
        self.following = following


def wrapping(holder: object, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """In the block, calls of an object's method or a module's function go to `wrapper`, with the original first."""
    return replacing(holder, **{name: functools.partial(wrapper, getattr(holder, name))})


def take_over(trainer: object, name: str, backend: Callable[[], str | None], train: Callable[..., Any]) -> None:
    """Under `rankguard run`, the trainer's method calls `train` with a TrainerLoop, itself and its arguments."""
    method = getattr(trainer, name)
    if hasattr(method, _PROTECTED) or not process.is_supervised():
        return

    @functools.wraps(method)
    def protected(*args: object, **kwargs: object) -> object:
        def with_loop(loop: TrainerLoop) -> object:
            return train(loop, method, *args, **kwargs)

        if not process.has_trained():
            return process.run_trainer(with_loop, backend())
        print("rankguard: warning: only a script's first training is protected, and this one is not", file=sys.stderr)
        return method(*args, **kwargs)

    setattr(protected, _PROTECTED, True)
    setattr(trainer, name, protected)


def by_class_name(objects: Iterable[object]) -> dict[str, object]:
    """Names that stay the same when the script gains another callback."""
    named: dict[str, object] = {}
    counts: Counter[str] = Counter()
    for value in objects:
        name = type(value).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}_{counts[name]}"] = value
    return named
