"""Tells whether the kernel's out-of-memory killer has just killed a process in this job's cgroup."""

import contextlib
import re
import time
from collections import deque
from pathlib import Path

from rankguard.common.memory import OWN_PROCESS, memory_cgroups

_MEMORY_SECONDS = 10.0  # a large process takes seconds to die
_COUNT = re.compile(r"^oom_kill (\d+)", re.MULTILINE)


class OomWatch:
    def __init__(self, proc: Path = OWN_PROCESS) -> None:
        self._file = _counter_file(proc)
        self._explained = self._count()  # kills that are too old to matter, or were put down to a worker
        self._samples: deque[tuple[float, int]] = deque()

    def sample(self) -> None:
        """Call it now and then, so that an old kill of some other process is forgotten."""
        now = time.monotonic()
        self._samples.append((now, self._count()))
        while now - self._samples[0][0] > _MEMORY_SECONDS:
            self._explained = max(self._explained, self._samples.popleft()[1])

    def confirms_kill(self) -> bool:
        confirmed = self._count() > self._explained
        if confirmed:
            self._explained += 1
        return confirmed

    def _count(self) -> int:
        with contextlib.suppress(OSError):
            if self._file and (found := _COUNT.search(self._file.read_text())):
                return int(found[1])
        return 0


def _counter_file(proc: Path) -> Path | None:
    """That of the nearest group that counts memory, in cgroup v1 or v2."""
    files = (folder / name for folder in memory_cgroups(proc) for name in ("memory.oom_control", "memory.events"))
    with contextlib.suppress(OSError):
        return next((file for file in files if file.exists()), None)
    return None
