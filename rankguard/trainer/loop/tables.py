"""The learning curve and the log of full validation: text files with a row a step."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from rankguard.trainer.backend import Metrics

_GAP = "   "


class Table:
    """A row replaces all from its step on, so one that a fault cut short, or a step done again, leaves no trace."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_step = math.inf  # in the file, once that is known
        self._columns: list[str] = []

    def keep_through(self, step: int) -> None:
        """Drops later rows, each with its comments, and a line that was not finished."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        self._last_step = math.inf  # if a fault cuts this short
        self._columns = []
        if not self.path.is_char_device():  # such as /dev/null
            self._truncate(step)
        self._last_step = step

    def columns(self, step: int) -> list[str]:
        """Drops the rows from this step on, and returns the header's names. A new file has none."""
        if self._last_step >= step:
            self.keep_through(step - 1)
        return self._columns

    def append(self, step: int, columns: Sequence[str], header: str, lines: str) -> None:
        self._last_step = step  # first, so that the row is dropped if a fault cuts this short
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(lines if self._columns else header + lines)
        self._columns = list(columns)

    def sync(self) -> None:
        """Before a checkpoint is published: a restart counts on the rows up to its step."""
        if self.path.is_file():
            with self.path.open("rb") as file:
                os.fsync(file.fileno())

    def _truncate(self, step: int) -> None:
        with self.path.open("r+b") as file:
            header = file.readline()
            comment = file.readline()
            kept = 0
            if step and comment.endswith(b"\n"):
                self._columns = header.decode(errors="replace").split()[2:]
                kept = file.tell() + sum(map(len, takewhile(lambda line: _stays(line, step), file)))
            file.truncate(kept)


class Curve(Table):
    def write(self, step: int, rate: float, trained: Mapping[str, Metrics], validated: Mapping[str, Metrics]) -> None:
        """The metrics are by task. A job's only task has an empty name."""
        values = {}
        for task, metrics in trained.items():
            ending = f"_{task}" if task else ""
            for name, value in metrics.items():
                if task in validated:
                    values[f"{name}_val{ending}"] = validated[task].get(name, math.nan)
                values[f"{name}_trn{ending}"] = value
        columns = self.columns(step)[:-1] or list(values)
        gaps = [" " if _are_a_pair(*names) else _GAP for names in pairwise(["", *columns])]
        header = "".join(f"{gap}{name:>11}" for gap, name in zip(gaps, columns, strict=True))
        row = "".join(f"{gap}{values.get(name, math.nan):11.2e}" for gap, name in zip(gaps, columns, strict=True))
        header = f"# step {header}{_GAP}{'lr':8}\n# nan means that there is no value: a task was idle, or lacks it\n"
        self.append(step, [*columns, "lr"], header, f"{step:7d}{row}{_GAP}{rate:8.1e}\n")


class ValidationLog(Table):
    def write(self, step: int, last_step: int, metrics: Metrics, about: str, remark: str) -> None:
        columns = self.columns(step) or list(metrics)
        widths = [max(4, len(str(last_step))), *(max(18, len(name)) for name in columns)]

        def line(cells: Collection[object]) -> str:
            return _GAP.join(f"{cell:^{width}}" for cell, width in zip(cells, widths, strict=True))

        row = line([step, *(significant(metrics.get(name, math.nan)) for name in columns)])
        lines = f"  {row}\n"
        if remark:
            lines += f"# {remark}\n"
        self.append(step, columns, f"# {line(['step', *columns])}\n# {about}\n", lines)


def significant(value: float) -> str:
    return f"{value:#.5g}".removesuffix(".") if value else "0"


def _are_a_pair(first: str, second: str) -> bool:
    """Whether these are the validation column and the training column of one metric."""
    is_same_metric = first.replace("_val", "_trn") == second.replace("_val", "_trn")
    return is_same_metric and first.count("_val") > second.count("_val")


def _stays(line: bytes, last_step: int) -> bool:
    first = line.lstrip().partition(b" ")[0]
    return line.endswith(b"\n") and not (first.isdigit() and int(first) > last_step)
