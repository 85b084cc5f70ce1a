"""CSVLogger's metrics.csv, which is written anew from a journal. Each process deletes it, and a kill can empty it."""

import csv
from pathlib import Path
from typing import Any

from rankguard.trackers.rewinding.journal import Clock, StageJournal


class MetricsFile:
    def __init__(self, writer: Any, clock: Clock) -> None:
        """`writer` is the logger's `experiment`."""
        self._writer = writer
        self._path = Path(writer.metrics_file_path)
        self._journal = StageJournal(self._path.parent, "csv", clock)
        writer.save()
        if clock.is_in_repeated_setup:
            self._write()
        elif self._path.exists():
            with self._path.open(newline="") as file:
                for row in csv.DictReader(file):
                    self._journal.append(row)
        writer.log_metrics = self._log

    def before_save(self) -> None:
        """Each row is in the journal at once."""

    def rewind(self, time: int) -> None:
        if self._journal.has_any_from(time):
            self._journal.cut(time)
            self._write()

    def release(self) -> None:
        vars(self._writer).pop("log_metrics", None)

    def _log(self, *args: object, **kwargs: object) -> None:
        self._journal.note_change()  # a recovery may interrupt the lines below
        type(self._writer).log_metrics(self._writer, *args, **kwargs)
        row = self._writer.metrics[-1]
        self._journal.append({name: "" if value is None else str(value) for name, value in row.items()})

    def _write(self) -> None:
        self._path.unlink(missing_ok=True)
        self._writer.metrics_keys = []
        self._writer.metrics = list(self._journal.entries())
        self._writer.save()
