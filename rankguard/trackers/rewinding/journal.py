"""A file of what a logger has written, by stage. Steps would not do, since a trainer logs on several axes."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPEATED_SETUP = sys.maxsize  # later than any stage, so the next restore undoes it


@dataclass
class Clock:
    """Counts the times that the job has taken the trainer's state. That state has the count, too."""

    job: str
    now: int

    @property
    def is_in_repeated_setup(self) -> bool:
        return self.now >= REPEATED_SETUP


class StageJournal:
    def __init__(self, folder: Path, kind: str, clock: Clock) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"rankguard-{kind}-{clock.job}.jsonl"
        self._clock = clock
        self._newest = REPEATED_SETUP if clock.is_in_repeated_setup else -1

    def note_change(self) -> None:
        self._newest = max(self._newest, self._clock.now)

    def append(self, entry: object) -> None:
        self.note_change()
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps([self._clock.now, entry])}")  # the last line may have been cut short

    def entries(self, before: int | None = None) -> Iterator[Any]:
        return (entry for _, time, entry in self._lines() if before is None or time < before)

    def has_any_from(self, time: int) -> bool:
        """It is true until the first cut in a later process, which does not know how far the one before it came."""
        return self._newest >= time

    def cut(self, time: int) -> None:
        """Drops all from that time on."""
        offset = next((offset for offset, written, _ in self._lines() if written >= time), None)
        if offset is not None:
            os.truncate(self._path, offset)
        self._newest = time - 1

    def _lines(self) -> Iterator[tuple[int, int, Any]]:
        offset = 0
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    time, entry = json.loads(line)
                    yield offset, time, entry
                offset += len(line)
