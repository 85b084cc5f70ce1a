"""Tells the guard against a full cgroup which processes it may end, and tells the rank and the user when it has."""

import asyncio
import contextlib
import socket
from collections.abc import Mapping

import psutil

from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system.oom_guard import OomGuard
from rankguard.launcher.system.processes import ProcessTree, session_of
from rankguard.launcher.workers.local_rank import LocalRank
from rankguard.launcher.workers.standby_keeper import StandbyKeeper


class MemoryKills:
    def __init__(
        self, ranks: Mapping[int, LocalRank], standby: StandbyKeeper, process_tree: ProcessTree, job_log: JobLog
    ) -> None:
        self.guard = OomGuard(self._candidates, self._on_kill)
        self._ranks = ranks
        self._standby = standby
        self._process_tree = process_tree
        self._job_log = job_log
        self._loop = asyncio.get_running_loop()

    def _candidates(self) -> list[psutil.Process]:
        """In the guard's thread."""
        children = [self._standby.child, *(rank.child for rank in list(self._ranks.values()))]
        return self._process_tree.of_the_script([child.pid for child in children if child])

    def _on_kill(self, process: psutil.Process, size: int) -> None:
        """In the guard's thread. The loop hears of it before it can hear of the death."""
        sessions = {session_of(process)}
        with contextlib.suppress(psutil.Error):
            sessions.update(map(session_of, process.parents()))  # it may have a session of its own
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._tell, process.pid, sessions, size)

    def _tell(self, pid: int, sessions: set[int | None], size: int) -> None:
        owner = "the standby" if self._standby.child and self._standby.child.pid in sessions else "the script"
        for rank in self._ranks.values():
            if rank.child and rank.child.pid in sessions:
                rank.note_kill_for_memory()
                owner = f"rank {rank.number}"
        self._job_log.warn(
            f"on {socket.gethostname()}, the job has all but reached its memory limit, where the kernel would kill all "
            f"its processes; so process {pid} of {owner} is killed, which holds {size >> 20} MiB"
        )
