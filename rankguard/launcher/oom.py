"""Tells whether the kernel's out-of-memory killer has just struck in this job's cgroup."""

import contextlib
import re
import time
from collections import deque
from pathlib import Path

_MEMORY_SECONDS = 10.0  # a large process takes seconds to die
_COUNT = re.compile(r"^oom_kill (\d+)", re.MULTILINE)


class OomWatch:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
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
        self._explained += confirmed
        return confirmed

    def _count(self) -> int:
        with contextlib.suppress(OSError):
            if self._file and (found := _COUNT.search(self._file.read_text())):
                return int(found[1])
        return 0


def _counter_file(proc: Path) -> Path | None:
    """cgroup v1's memory controller if the host has one, else v2's nearest group that counts memory."""
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in (proc / "cgroup").read_text(errors="replace").splitlines()]
        mounts = [line.split() for line in (proc / "mountinfo").read_text(errors="replace").splitlines()]
        for controller, kind, name in (("memory", "cgroup", "memory.oom_control"), ("", "cgroup2", "memory.events")):
            paths = [Path(path) for _, controllers, path in groups if controller in controllers.split(",")]
            for _, _, _, root, point, *_, mounted, _, flags in mounts if paths else ():
                if mounted == kind and controller in ("", *flags.split(",")) and paths[0].is_relative_to(root):
                    inside = paths[0].relative_to(root)
                    for folder in (inside, *inside.parents):
                        if (file := Path(point, folder, name)).exists():
                            return file
    return None
