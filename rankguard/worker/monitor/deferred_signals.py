"""Defers SIGTERM and its like, which a scheduler sends to all processes at once, so that a worker can save first."""

import ctypes
import os
import signal
import time
from collections.abc import Iterable

from rankguard.proto.status_page import StatusPage

_LAUNCHER_SECONDS = 1.0  # if the launcher has not had the signal by then, it was meant for this process alone


class DeferredSignals:
    def __init__(self, page: StatusPage, signals: Iterable[int]) -> None:
        """A signal that the script handles or ignores stays the script's."""
        self._page = page
        self._signals = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
        self._caught: tuple[int, float] | None = None  # the first signal, and when it came
        for number in self._signals:
            signal.signal(number, self._handle)
        os.register_at_fork(after_in_child=self.end)

    def check(self) -> None:
        """The monitor thread calls it."""
        if self._caught and not self._page.stop_requested:
            number, caught_at = self._caught
            if time.monotonic() - caught_at > _LAUNCHER_SECONDS:
                _die_of(number)

    def end(self) -> None:
        for number in self._signals:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)

    def _handle(self, number: int, _: object) -> None:
        if self._page.terminating:
            _die_of(number)
        if not self._caught:
            self._caught = (number, time.monotonic())


def _die_of(number: int) -> None:
    ctypes.CDLL(None).signal(number, None)  # Python lets only the main thread restore the default
    os.kill(os.getpid(), number)
