"""Runs the agent's small disk calls in a thread, which it waits for only briefly."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

_LONGEST_WAIT_SECONDS = 0.5
_WAITING_SHARE = 0.2  # of the time, at most

T = TypeVar("T")


class DiskCalls:
    """They run in the order in which they were made."""

    def __init__(self, longest_wait: float = _LONGEST_WAIT_SECONDS) -> None:
        self._longest_wait = longest_wait
        self._queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._has_thread = False
        self._overdue: Future[object] | None = None  # the last call, if it was not waited for to its end
        self._allowance = longest_wait
        self._allowance_at = time.monotonic()

    @property
    def is_behind(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def read(self, call: Callable[[], T]) -> T | None:
        """None if the disk is slow. Otherwise it returns or raises as the call does."""
        if self.is_behind:
            return None
        results: list[T] = []
        future = self._submit(lambda: results.append(call()))
        if not future.done():
            return None
        future.result()
        return results[0]

    def change(self, call: Callable[[], object]) -> None:
        """If the disk is slow, the call ends later. Its errors are ignored."""
        self._submit(call)

    def finish(self, seconds: float) -> None:
        if self._overdue:
            wait([self._overdue], seconds)

    def _submit(self, call: Callable[[], object]) -> Future[object]:
        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._run_all, name="rankguard-log-folder", daemon=True).start()
        future: Future[object] = Future()
        began = time.monotonic()
        allowance = min(self._allowance + (began - self._allowance_at) * _WAITING_SHARE, self._longest_wait)
        self._queue.put(partial(_run, call, future))
        with contextlib.suppress(TimeoutError):
            future.exception(0.0 if self.is_behind else allowance)
        self._allowance_at = time.monotonic()
        self._allowance = max(allowance - (self._allowance_at - began), 0.0)
        self._overdue = None if future.done() else future
        return future

    def _run_all(self) -> None:
        while True:
            self._queue.get()()


def _run(call: Callable[[], object], future: Future[object]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
