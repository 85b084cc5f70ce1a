"""The agent's end of the pipe from the parent process, which tells of signals and of that process's death."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Collection

from rankguard.launcher.parent_process import handled

_REPEAT_SECONDS = 0.5  # make, timeout and Slurm each deliver one signal by two ways


class ParentPipe:
    def __init__(
        self,
        fd: int,
        signals: Collection[signal.Signals],
        on_signal: Callable[[int], None],
        on_parent_death: Callable[[], None],
    ) -> None:
        self._fd = fd
        self._signals = handled(signals)
        self._on_signal = on_signal
        self._on_parent_death = on_parent_death
        self._first_signal_at = 0.0
        self.first_signal: int | None = None
        self.must_end_now = False  # after a second Ctrl-C, or with the parent process gone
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
            self.must_end_now = True
            self._on_parent_death()

    def _note(self, number: int) -> None:
        if self.first_signal is None:
            self.first_signal = number
            self._first_signal_at = time.monotonic()
            self._on_signal(number)
        elif number == signal.SIGINT and time.monotonic() - self._first_signal_at > _REPEAT_SECONDS:
            self.must_end_now = True
            self._on_signal(number)  # a save may be under way
