"""The agent's side of the pipe from the parent process: the signals that the job gets, and the parent process's death."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Collection

from rankguard.launcher.parent_process import handled

_REPEAT_SECONDS = 0.5  # make, timeout and Slurm each deliver one signal by two ways


class ParentPipe:
    def __init__(
        self, fd: int, signals: Collection[signal.Signals], signalled: Callable[[int], None], cut: Callable[[], None]
    ) -> None:
        self._fd, self._signals = fd, handled(signals)
        self._signalled, self._cut = signalled, cut
        self._first_at = 0.0
        self.first: int | None = None
        self.out_of_patience = False  # after a second Ctrl-C, or with the parent process gone
        loop = asyncio.get_running_loop()
        loop.add_reader(fd, self._read)
        for number in self._signals:
            loop.add_signal_handler(number, self._note, number)

    def _read(self) -> None:
        numbers = os.read(self._fd, 64)
        for number in numbers:
            if number in self._signals:
                self._note(number)
        if not numbers:
            asyncio.get_running_loop().remove_reader(self._fd)
            self.out_of_patience = True
            self._cut()

    def _note(self, number: int) -> None:
        if self.first is None:
            self.first, self._first_at = number, time.monotonic()
            self._signalled(number)
        elif number == signal.SIGINT and time.monotonic() - self._first_at > _REPEAT_SECONDS:
            self.out_of_patience = True
            self._signalled(number)  # a save may be under way
