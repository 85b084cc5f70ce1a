"""Ends the job's largest process just before a memory limit at which the kernel would end all of them.

The kernel does that in a cgroup with `memory.oom.group`, as the kubelet sets it. The launcher would go too, and with it
every snapshot.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from rankguard.common.memory import OWN_PROCESS, cgroup_counts, memory_cgroups, unreclaimable_memory
from rankguard.launcher.system.precedence import FIRST_TO_BE_KILLED
from rankguard.launcher.system.processes import is_running, send_signal

_LEAST_ROOM = 32 << 20
_LEAD_SECONDS = 0.1  # to find a process, and for it to stop taking memory
_LARGEST_RESERVE = 1 / 16  # of the limit: a burst that ends below that is no reason to kill
_FASTEST_GROWTH = 16 << 30  # bytes a second, of many threads that touch new pages
_SHORTEST_WAIT_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 1.0
_EXIT_SECONDS = 10.0  # a large process takes seconds to give its memory back


class Reading(NamedTuple):
    room: int  # until the kernel kills
    limit: int
    private: int  # without shared memory, which has the snapshots, whose room is checked before they are taken
    time: float


def is_about_to_run_out(before: Reading, now: Reading) -> bool:
    """A job that stays where it is, however near the limit, is left alone."""
    growth = (now.private - before.private) / (now.time - before.time)
    reserve = min(max(growth * _LEAD_SECONDS, _LEAST_ROOM), now.limit * _LARGEST_RESERVE)
    return now.room < min(before.room, reserve)


class OomGuard:
    """It has a thread of its own, since the agent's loop may be busy for longer than the room lasts."""

    def __init__(
        self,
        candidates: Callable[[], Iterable[psutil.Process]],
        on_kill: Callable[[psutil.Process, int], None],
        proc: Path = OWN_PROCESS,
    ) -> None:
        """`on_kill` gets the process and its size. It runs before the kill, and must not block."""
        self._candidates = candidates
        self._on_kill = on_kill
        self._folders = _folders_with_group_kill(proc)

    def start(self) -> None:
        if self._folders:
            threading.Thread(target=self._watch, name="rankguard-oom-guard", daemon=True).start()

    def read(self) -> Reading | None:
        """Of the tightest limit, if there is one. A pod's limit can change while it runs."""
        return min(filter(None, map(_read, self._folders)), default=None)

    def _watch(self) -> None:
        before = self.read()
        while True:
            room = before.room if before else math.inf
            time.sleep(min(max(room / _FASTEST_GROWTH, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS))
            now = self.read()
            if before and now and is_about_to_run_out(before, now):
                self._end_largest(before)
                now = self.read()
            before = now

    def _end_largest(self, before: Reading) -> None:
        sizes = {process: _private_bytes(process) for process in self._candidates()}
        victim = max(sizes, key=lambda process: (_is_first_to_go(process), sizes[process]), default=None)
        # A cgroup's files are not read at one instant, so a growing page cache can look like use for one reading.
        now = self.read()
        if victim and now and is_about_to_run_out(before, now):
            self._on_kill(victim, sizes[victim])
            send_signal([victim], signal.SIGKILL)
            deadline = time.monotonic() + _EXIT_SECONDS
            while is_running(victim) and time.monotonic() < deadline:
                time.sleep(_SHORTEST_WAIT_SECONDS)


def _folders_with_group_kill(proc: Path) -> list[Path]:
    """The nearest cgroup that is killed as a whole, and those above it. Their limits are the ones that bring that."""
    folders = memory_cgroups(proc)
    for index, folder in enumerate(folders):
        with contextlib.suppress(OSError):
            if (folder / "memory.oom.group").read_text().strip() == "1":
                return folders[index:]
    return []


def _read(folder: Path) -> Reading | None:
    with contextlib.suppress(OSError, ValueError):  # it has no limit
        limit = int((folder / "memory.max").read_text())
        if counts := cgroup_counts(folder):  # without them, page cache cannot be told from use
            held = unreclaimable_memory(folder, counts)
            return Reading(limit - held + _swap_room(folder), limit, held - counts.get("shmem", 0), time.monotonic())
    return None


def _swap_room(folder: Path) -> int:
    """The kernel swaps before it kills."""
    with contextlib.suppress(FileNotFoundError):
        if (limit := (folder / "memory.swap.max").read_text().strip()) != "0":
            free: int = psutil.swap_memory().free
            used = int((folder / "memory.swap.current").read_text())
            return free if limit == "max" else min(free, max(int(limit) - used, 0))
    return 0


def _private_bytes(process: psutil.Process) -> int:
    """Its end frees no mapped file and no snapshot."""
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
    return 0


def _is_first_to_go(process: psutil.Process) -> bool:
    """By the mark that the standby has for the kernel's killer."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{process.pid}/oom_score_adj").read_text()) == FIRST_TO_BE_KILLED
    return False
