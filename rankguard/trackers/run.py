"""What the trackers share: seeing that the steps have gone back, or that another process wrote the last points."""

import abc
import numbers
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import SupportsFloat

from rankguard.common.paths import refuse_url
from rankguard.errors import UsageError
from rankguard.trackers.journal import Journal, Row


class Run(abc.ABC):
    """It touches no file and needs no rank until its first `log`, so a standby can make it."""

    def __init__(self, folder: str | os.PathLike[str], journal_name: str) -> None:
        refuse_url(os.fspath(folder), f"the tracker's folder {folder}")
        self.folder = Path(folder).absolute()
        self._journal = Journal(self.folder / journal_name)
        self._last: Row | None = None  # None unless the tracker's files are open, and have all that the journal has
        self._is_closed = False

    def log(self, values: Mapping[str, SupportsFloat], step: int) -> None:
        """Only rank 0 writes. A step below the last one undoes the points after it."""
        if not isinstance(step, numbers.Integral) or step < 0:
            raise UsageError(f"a tracker's step must be a whole number from 0 on, not {step!r}")
        if not (_is_rank_zero() and values):
            return
        row = Row(int(step), time.time(), {str(name): _number(name, value) for name, value in values.items()})
        last = self._last
        self._last = None  # a recovery may interrupt any of these lines
        self._is_closed = False
        if last is None:
            self.folder.mkdir(parents=True, exist_ok=True)
        self._journal.append(row)
        earlier = last.values if last and last.step == row.step else {}
        whole = Row(row.step, row.time, earlier | row.values)
        if last is None or row.step < last.step:
            whole = self._reopen()
        elif earlier.keys().isdisjoint(row.values):
            self._add(row)
        else:
            self._replace_last(whole)
        self._last = whole

    def close(self) -> None:
        """Completes the tracker's files, also in a process that has replaced rank 0 after the last `log`."""
        if self._is_closed or not _is_rank_zero():
            return
        if self._last is None and self._journal.rows():
            self._reopen()
        self._last = None
        self._close()
        self._is_closed = True

    def _reopen(self) -> Row:
        rows = self._journal.rows()
        self._close()
        self._open(rows)
        return rows[-1]

    @abc.abstractmethod
    def _open(self, rows: list[Row]) -> None:
        """Makes the tracker's files show just these rows. They may have later ones, or lack the last two."""

    @abc.abstractmethod
    def _add(self, row: Row) -> None: ...

    @abc.abstractmethod
    def _replace_last(self, row: Row) -> None: ...

    @abc.abstractmethod
    def _close(self) -> None: ...


def _is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)  # torch warns of float() on a loss
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot log {name!r}, which is not one number: {error}") from None
