"""One run of the job in a drill, and the events and digests that it has recorded."""

import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from rankguard.cli.eventlog.reader import read_log
from rankguard.launcher.logs.file_names import EVENTS_FILE
from rankguard.launcher.system.linux import die_with_parent
from rankguard.proto.drill_folder import DRILL_VARIABLE, DrillFolder, PlannedFault, StateDigests
from rankguard.proto.events import Event


@dataclass
class Trial:
    folder: DrillFolder
    ranks: int
    exit_code: int = 0

    def run(self, flags: Sequence[str], task: Sequence[str], plan: list[PlannedFault]) -> None:
        self.folder.write_plan(plan)
        with self.console.open("wb") as console:
            self.exit_code = subprocess.call(
                [sys.executable, "-m", "rankguard", "run", *flags, f"--log_dir={self.folder.path}", "--", *task],
                env=os.environ | {DRILL_VARIABLE: str(self.folder.path.absolute())},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                preexec_fn=die_with_parent,
            )

    @property
    def console(self) -> Path:
        return self.folder.path / "console.log"

    def events(self, event_type: type[Event]) -> list[dict[str, Any]]:
        if not (self.folder.path / EVENTS_FILE).exists():
            return []
        events = read_log([self.folder.path]).events
        return [{**event.fields, "time": event.time} for event in events if event.is_a(event_type)]

    @cached_property
    def states(self) -> list[dict[int, StateDigests]]:
        """By rank and commit index. After a roll-back, the later record counts."""
        return [{state.commit_index: state for state in self.folder.states(rank)} for rank in range(self.ranks)]

    @property
    def names(self) -> list[str]:
        """Of the items and variables that some rank has had."""
        states = [state for of_rank in self.states for state in of_rank.values()]
        return list(dict.fromkeys(name for state in states for name in (*state.digests, *state.variables)))

    @property
    def steps(self) -> int:
        return max((state.step for of_rank in self.states for state in of_rank.values()), default=0)

    @property
    def commit_intervals(self) -> list[float]:
        """The seconds between two commits, from the second step on."""
        return [after.time - before.time for before, after in pairwise(self.states[0].values()) if before.step]

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.commit_intervals)
