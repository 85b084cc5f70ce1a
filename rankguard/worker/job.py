"""`Job`, the object that a resilient function is given: it checks arguments, and passes calls to the attempt."""

import contextlib
import functools
import numbers
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from rankguard.errors import UsageError
from rankguard.worker.attempt import Attempt
from rankguard.worker.loops.loader_resize import LoaderResize
from rankguard.worker.loops.runner import PeriodicWork
from rankguard.worker.protected.api import State

T = TypeVar("T")


class Job:
    """What a resilient function is given."""

    def __init__(self, attempt: Attempt) -> None:
        self._current: Attempt | None = attempt
        self._monitor = attempt.runtime.monitor
        self._group = attempt.runtime.framework.group
        self._await_rank = attempt.runtime.await_rank
        self.world_size = int(os.environ.get("WORLD_SIZE", "1"))

    # These are read only when they are asked for, since a standby has none of them yet.

    @functools.cached_property
    def rank(self) -> int:
        self._await_rank()
        return self._monitor.rank

    @functools.cached_property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", "0"))

    @property
    def device(self) -> Any:
        return self._group.device

    @property
    def generation(self) -> int:
        """0 at the start, and higher after each recovery."""
        self._await_rank()
        return self._monitor.generation

    @property
    def step(self) -> int:
        """In a step, its number. Elsewhere, how many steps are done."""
        self._attempt.found.note_position_read()
        return self._attempt.loops.step

    @property
    def epoch(self) -> int:
        """In a step, its epoch's number. Elsewhere, how many epochs are done."""
        self._attempt.found.note_position_read()
        return self._attempt.committer.cursor.epoch

    def protect(self, /, **items: object) -> State:
        """Names state, for checkpoints and audits. After a fault it is restored when the resumed loop starts."""
        attempt = self._outside_loops("protect", self._attempt)
        state, keys = attempt.protected.add(items)
        attempt.repair.restore(keys)
        return state

    def ignore(self, *names: str) -> None:
        """Names variables or attributes that need not come back after a fault."""
        for name in names:
            if not isinstance(name, str):
                raise UsageError(f"job.ignore() takes names, as in job.ignore('timer'), not a {type(name).__name__}")
        self._outside_loops("ignore", self._attempt_so_far).found.ignore(names)

    def steps(self, n: int) -> Iterator[int]:
        """A loop of `n` steps. Their numbers go on from the loop before; committed ones are left out."""
        loop = self._attempt.loops.run(_whole_number("job.steps(n)", n, least=0), None)
        return (step for step, _ in loop)

    def batches(self, loader: Iterable[Any], epochs: int = 1, per_step: int = 1) -> Iterator[tuple[int, Any]]:
        """A loop of `(step, batch)`. With `per_step` above 1, each batch is a list of up to that many."""
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise UsageError(f"job.batches() needs something to iterate over, not a {type(loader).__qualname__}")
        attempt = self._attempt
        epochs = _whole_number("job.batches(epochs=)", epochs, least=0)
        per_step = _whole_number("job.batches(per_step=)", per_step)
        if epochs > 1 and isinstance(loader, Iterator) and type(loader).__module__ in ("builtins", "itertools"):
            raise UsageError(f"job.batches() cannot run {epochs} epochs over a {type(loader).__name__}: one uses it up")
        loop = attempt.loops.run(epochs, lambda: attempt.resumable_for(loader), per_step)
        return ((step, batches if per_step > 1 else batches[0]) for step, batches in loop)

    def attempt(self) -> contextlib.AbstractContextManager[None]:
        """The block holds a step's whole body. After a fault in it the loop goes on, and nothing is set up again."""
        return self._attempt.loops.attempt()

    def update(self, *values: object) -> contextlib.AbstractContextManager[None]:
        """The block runs once all ranks have come here with finite values, and its end commits the step."""
        return self._attempt.loops.update(values)

    def every(
        self,
        fn: Callable[[], object],
        steps: int | None = None,
        epochs: int | None = None,
        timeout: float | None = None,
        when: Callable[[int], bool] | None = None,
    ) -> None:
        """Calls `fn` on all ranks after every so many steps or epochs, and again if a fault cuts it short.

        `when` picks the moments instead: it is asked with the number of steps done, from 0 on.
        """
        conditions = [given for given in (steps, epochs, when) if given is not None]
        if not callable(fn) or len(conditions) != 1 or not (when is None or callable(when)):
            raise UsageError("job.every() takes a function, and either steps= or epochs=, or a function as when=")
        name = f"job.every({getattr(fn, '__name__', type(fn).__name__)})"
        _check_timeout(name, timeout)

        def run() -> None:
            with self.phase(name, timeout):
                fn()

        after_step = when if steps is None else _at_multiples(_whole_number("job.every(steps=)", steps))
        after_epoch = None if epochs is None else _at_multiples(_whole_number("job.every(epochs=)", epochs))
        self._outside_loops("every", self._attempt).loops.add_periodic_work(PeriodicWork(run, after_step, after_epoch))
        self._attempt.found.note_work(fn)

    def finish(self) -> None:
        """Inside `update()`: ends the loop after this step, and after the job.every() work that is due."""
        self._attempt.loops.finish()

    def once(self, fn: Callable[[], T]) -> T:
        """Calls `fn` once a process, and keeps the result across recoveries."""
        if not callable(fn):
            raise UsageError("job.once() takes a function, as in job.once(lambda: load(path))")
        attempt = self._attempt_so_far
        in_loop = attempt.loops.active is not None
        with attempt.runtime.monitor.phases.running_once():
            result: T = attempt.runtime.setup_replay.once(fn, in_loop, attempt.found.call_once)
        return result

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. All ranks must call it."""
        return self._attempt.collectives.gather(value)

    def broadcast(self, fn: Callable[[], T]) -> T:
        """Calls `fn` on rank 0 alone, and returns its result on all ranks. If it raises, all ranks do."""
        if not callable(fn):
            raise UsageError("job.broadcast() takes a function, as in job.broadcast(lambda: validate(model))")
        return self._attempt.collectives.broadcast(fn)

    def phase(self, name: str, timeout: float | None = None) -> contextlib.AbstractContextManager[None]:
        """Names a stretch of work. A rank that stays in it for more than `timeout` seconds has hung."""
        _check_timeout(f"job.phase({name!r})", timeout)
        return self._attempt_so_far.runtime.monitor.limit(str(name), timeout)

    def _number_skips_from(self, first_step: int) -> None:
        """For the trainer, whose steps go on from those of the checkpoint that it restarts from."""
        self._attempt.loops.skipped.first_step = first_step
        self._attempt.loops.skipped.note_resumption(0)

    @property
    def _carry_over(self) -> LoaderResize:
        """For the trainer, which keeps its own positions."""
        return self._attempt.loops.loader_resize

    def _outside_loops(self, method: str, attempt: Attempt) -> Attempt:
        if attempt.loops.active is not None:
            raise UsageError(f"job.{method}() belongs before the loop, not in it")
        return attempt

    def _invalidate(self) -> None:
        """A job that the script has stored must not keep the failed attempt's objects alive."""
        self._current = None

    @property
    def _attempt(self) -> Attempt:
        self._await_rank()
        return self._attempt_so_far

    @property
    def _attempt_so_far(self) -> Attempt:
        """For what a standby may do too."""
        if self._current is None:
            raise UsageError("this job object is from before a recovery; use the one that the function was given")
        return self._current


def _check_timeout(what: str, timeout: float | None) -> None:
    if timeout is not None and not (isinstance(timeout, numbers.Real) and 0 < timeout < 1e9):
        raise UsageError(f"the timeout of {what} must be a number of seconds above 0, not {timeout!r}")


def _at_multiples(period: int) -> Callable[[int], bool]:
    return lambda done: done > 0 and done % period == 0


def _whole_number(what: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{what} takes a whole number from {least} up, not {value!r}")
    return min(operator.index(value), sys.maxsize // 2)  # sums of counts are kept in 64 bits
