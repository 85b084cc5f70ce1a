"""The agent's child processes: watching, ending and reaping them."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence

import psutil


class Child:
    """A child that leads a process group. When it exits, the rest of its group is killed."""

    def __init__(self, pid: int, family: "Family") -> None:
        self.pid = pid
        self._family = family
        self._pidfd = os.pidfd_open(pid)
        loop = asyncio.get_running_loop()
        self.exit: asyncio.Future[int] = loop.create_future()  # the code, negative for a signal
        loop.add_reader(self._pidfd, self._reap)

    def send_signal(self, number: int) -> None:
        # Until we reap the child, its id and its group's id cannot pass to another process.
        if not self.exit.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    async def wait(self) -> int:
        return await asyncio.shield(self.exit)

    def _reap(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        self.send_signal(signal.SIGKILL)
        self.exit.set_result(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]))
        self._family.forget(self)


class Family:
    """All descendants of the agent, which adopts those that lose their parent."""

    def __init__(self) -> None:
        self._children: dict[int, Child] = {}
        self.expecting = False  # a child is on its way whose id is not known yet

    def adopt(self, pid: int) -> Child:
        self._children[pid] = Child(pid, self)
        return self._children[pid]

    def forget(self, child: Child) -> None:
        del self._children[child.pid]

    def start_python(self, args: Sequence[str], environment: Mapping[str, str], fds: Mapping[int, int]) -> Child:
        """`fds` maps the child's descriptors to ours. -P keeps the working folder off its import path."""
        actions: list[tuple[int, int, int] | tuple[int, int, str, int, int]] = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            *((os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in fds.items()),
        ]
        command = [sys.executable, "-P", "-u", "-m", *args]
        return self.adopt(os.posix_spawn(sys.executable, command, environment, file_actions=actions, setsid=True))

    def reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while not self.expecting and (zombie := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if zombie.si_pid in self._children:
                    return
                os.waitpid(zombie.si_pid, 0)


def kill_descendants(deadline_seconds: float = 5.0) -> None:
    """For the very end, when the event loop has stopped. Goes again for any that forked meanwhile."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        gone, _ = psutil.wait_procs(descendants, timeout=deadline_seconds)
        if not gone:
            return
