"""The agent's child processes: watching, ending and reaping them."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable

import psutil

from rankguard.common.syscalls import pidfd_open, pidfd_send_signal

# These outlive a worker on purpose, to unlink the shared memory or temporary files that it left. Then they exit.
_CLEANUP_COMMANDS = ("resource_tracker import main", "torch_shm_manager", "standby.tracer import main")
_CLEANUP_SECONDS = 3.0  # torch's waits 2 s for new clients first
_KILL_SECONDS = 5.0
_POLL_SECONDS = 0.01


class ChildProcess:
    """A child that leads a session, which holds whatever it starts."""

    def __init__(self, pid: int, process_tree: "ProcessTree") -> None:
        self.pid = pid
        self._process_tree = process_tree
        self._pidfd = pidfd_open(pid)
        loop = asyncio.get_running_loop()
        self.exit: asyncio.Future[int] = loop.create_future()  # the code, negative for a signal
        loop.add_reader(self._pidfd, self._reap)

    def kill(self) -> None:
        if not self.exit.done():
            pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def _reap(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        self.exit.set_result(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]))
        self._process_tree.forget(self)


class ProcessTree:
    """All descendants of the agent, which adopts those that lose their parent."""

    def __init__(self) -> None:
        self._children: dict[int, ChildProcess] = {}
        self.fork_under_way = False  # a child is on its way whose id is not known yet

    def adopt(self, pid: int) -> ChildProcess:
        self._children[pid] = ChildProcess(pid, self)
        return self._children[pid]

    def forget(self, child: ChildProcess) -> None:
        del self._children[child.pid]

    def reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while not self.fork_under_way and (zombie := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if zombie.si_pid in self._children:
                    return
                os.waitpid(zombie.si_pid, 0)

    def of_the_script(self, workers: Collection[int]) -> list[psutil.Process]:
        """These children, and all else that is not of the agent's helpers. Any thread may call it."""
        helpers = {os.getpid(), *self._children}.difference(workers)  # by session
        return [p for p in descendants() if session_of(p) not in helpers and not _is_cleanup_process(p)]

    def kill_strays(self) -> None:
        """Ends what former workers left behind in sessions of their own. No worker or fork may be under way."""
        kill_all(lambda: self.of_the_script(workers=()))


def descendants() -> list[psutil.Process]:
    return [process for process in psutil.Process().children(recursive=True) if is_running(process)]


def session_members(leaders: Iterable[ChildProcess]) -> list[psutil.Process]:
    """The processes in these children's sessions. A session's id is not used again while it has members."""
    sessions = {leader.pid for leader in leaders}
    return [
        process for process in descendants() if session_of(process) in sessions and not _is_cleanup_process(process)
    ]


def session_of(process: psutil.Process) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(process.pid)
    return None


def bind_threads(pid: int, cpus: Collection[int]) -> None:
    """Goes again for any thread that was started meanwhile. With no CPUs, it leaves them free."""
    bound: set[int] = set()
    with contextlib.suppress(psutil.Error):
        while cpus and (threads := {thread.id for thread in psutil.Process(pid).threads()} - bound):
            bound |= threads
            for thread in threads:
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, cpus)


def send_signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil checks that the id has not passed to another process
            process.send_signal(number)


def kill_all(find: Callable[[], list[psutil.Process]]) -> None:
    """Goes again for any that forked meanwhile. One that is stuck in the kernel dies when it comes out."""
    deadline = time.monotonic() + _KILL_SECONDS
    while (living := find()) and time.monotonic() < deadline:
        send_signal(living, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def kill_with_cleanup(find: Callable[[], list[psutil.Process]]) -> None:
    """For the very end. The cleanup processes go last, so that nothing stays in shared memory."""
    kill_all(lambda: [process for process in find() if not _is_cleanup_process(process)])
    send_signal(find(), signal.SIGCONT)
    deadline = time.monotonic() + _CLEANUP_SECONDS
    while find() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    kill_all(find)


def reap_all() -> None:
    """A container's first process may not reap what we leave it."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def _is_cleanup_process(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return any(part in command for part in _CLEANUP_COMMANDS)
    return False
