"""A TensorBoard run. Each new event file tells TensorBoard from which step on it replaces the older ones."""

import os
import time
from pathlib import Path
from typing import Any

from rankguard.trackers.journal import Row
from rankguard.trackers.run import Run


class TensorBoardRun(Run):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(folder, "tensorboard-journal.jsonl")
        self._make_writer: Any = SummaryWriter
        self.writer: Any = None  # on rank 0 after a `log`; another takes its place after a fault

    def _open(self, rows: list[Row]) -> None:
        self._write_from(rows[-2:])

    def _replace_last(self, row: Row) -> None:
        self._close()
        self._write_from([row])

    def _write_from(self, rows: list[Row]) -> None:
        wait_for_later_name(self.folder)
        self.writer = self._make_writer(str(self.folder), purge_step=rows[0].step)
        for row in rows:
            self._add(row)

    def _add(self, row: Row) -> None:
        for name, value in row.values.items():
            self.writer.add_scalar(name, value, row.step, walltime=row.time)
        self.writer.flush()  # or a kill would lose the points of up to two minutes

    def _close(self) -> None:
        if self.writer:
            self.writer.close()
            self.writer = None


def wait_for_later_name(folder: Path) -> None:
    """TensorBoard reads the files in the order of their names, in which only the second is sure to rise."""
    if any(folder.rglob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(1 - time.time() % 1)
