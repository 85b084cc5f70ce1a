"""What rank 0 prints: lines, and on a terminal a bar."""

import time
from collections.abc import Mapping
from datetime import timedelta

from tqdm import tqdm

from rankguard.trainer.backend import Metrics

_BAR_SECONDS = 0.2
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}, {remaining} left"
_ERASE = "\r\x1b[K"


class ProgressConsole:
    """It lasts as long as the process, so its clock goes on through a recovery."""

    def __init__(self, is_enabled: bool, columns: int = 0) -> None:
        """`columns` is the terminal's width, or 0 for no bar."""
        self._is_enabled = is_enabled
        self._columns = columns if is_enabled else 0
        self._bar = ""
        self._first_step = -1
        self._last_step = 0
        self._began = 0.0
        self._reported = 0.0
        self._drawn = 0.0

    def say(self, line: str) -> None:
        if self._is_enabled:
            print(f"{_ERASE}{line}\n\r{self._bar}" if self._bar else f"{line}\n", end="", flush=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def start(self, step: int, last_step: int) -> None:
        if not 0 <= self._first_step <= step:
            self._first_step = step
            self._last_step = last_step
            self._began = time.monotonic()
            self._reported = self._began

    def advance(self, step: int) -> None:
        now = time.monotonic()
        if self._columns and (now - self._drawn > _BAR_SECONDS or step == self._last_step):
            self._drawn = now
            width = min(self._columns - 1, 100)
            self._bar = tqdm.format_meter(
                step, self._last_step, now - self._began, width, bar_format=_BAR, initial=self._first_step, ascii=True
            )
            print(f"\r{self._bar}", end="", flush=True)

    def end_bar(self) -> None:
        if self._bar:
            self._bar = ""
            print(_ERASE, end="", flush=True)

    def report(
        self, step: int, rate: float, trained: Mapping[str, Metrics], validated: Mapping[str, Metrics], timed: bool
    ) -> None:
        for task, metrics in trained.items():
            start = f"step {step}: {task}_" if task else f"step {step}: "
            self.say(f"{start}trn: {_cells(metrics)}, lr = {rate:.2e}")
            if task in validated:
                self.say(f"{start}val: {_cells(validated[task])}")
        now = time.monotonic()
        line = f"step {step}: wall time = {now - self._reported:.2f} s"
        self._reported = now
        if timed and step > self._first_step:
            pace = (now - self._began) / (step - self._first_step)
            line += f", {pace:.4f} s/step, {timedelta(seconds=round(pace * (self._last_step - step)))} left"
        self.say(line)


def _cells(metrics: Metrics) -> str:
    return ", ".join(f"{name} = {metrics[name]:.2e}" for name in sorted(metrics))
