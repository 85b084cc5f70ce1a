"""A file of every point that was logged, from which a tracker's own files are put right after a fault."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    step: int
    time: float
    values: dict[str, float]


class Journal:
    """It only grows, so it still has the points that a roll-back has replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, row: Row) -> None:
        line = json.dumps({"step": row.step, "time": row.time, "values": row.values})
        with self._path.open("a") as file:
            file.write(f"\n{line}")  # the last line may have been cut short

    def rows(self) -> list[Row]:
        """One for each step. A line undoes all later steps, and replaces the same names in its own."""
        rows: list[Row] = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError):
                fields = json.loads(line)
                while rows and rows[-1].step > fields["step"]:
                    rows.pop()
                earlier = rows.pop().values if rows and rows[-1].step == fields["step"] else {}
                rows.append(Row(fields["step"], fields["time"], earlier | fields["values"]))
        return rows
