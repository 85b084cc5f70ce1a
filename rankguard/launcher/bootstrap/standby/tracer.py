"""The tracer: a process that holds a standby's threads before any effect, and exits once the standby has a rank.

Unlike an audit hook, it sees native code too. Unlike that hook, seccomp or Landlock, it leaves nothing behind.
"""

import contextlib
import os
import re
import signal
import sys

from rankguard.launcher.bootstrap.standby import ptrace
from rankguard.launcher.bootstrap.standby.effects import Effects
from rankguard.launcher.bootstrap.standby.syscall_numbers import HARMLESS, JUDGED

# A thread that seeks to 1 on this descriptor, which cannot exist, is unguarded until it seeks to 0.
UNGUARDED_FD = 2**31 - 2
_STOP_SIGNALS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def main() -> None:
    """The standby reads one byte from our stdout when it is traced, and another when its link is watched."""
    pid, link_fd, temporary_folder, temporary_mark = sys.argv[1:]
    if os.fork():  # the agent adopts us, so the script has no child that it does not know of
        os._exit(0)
    temporary_files = re.compile(f"{re.escape(temporary_folder)}/[^/]*{temporary_mark}.*", re.DOTALL)
    try:
        tracer = _Tracer(int(pid), int(link_fd), Effects(int(pid), temporary_files))
    except OSError as error:
        os.write(1, f"!it cannot be traced: {error.strerror}".encode())
        os._exit(0)
    os.write(1, b".")
    if tracer.guard():
        tracer.detach()
    else:
        _remove_temporary_files(temporary_folder, temporary_mark)
    os._exit(0)


class _Tracer:
    def __init__(self, pid: int, link_fd: int, effects: Effects) -> None:
        self._pid = pid
        self._link_fd = link_fd
        self._effects = effects
        self._listener = 0  # the thread that waits for the assignment
        self._unguarded: set[int] = set()
        self._held: set[int] = set()
        if not JUDGED:
            raise OSError(0, f"the system calls of {os.uname().machine} are not known")
        ptrace.seize(pid)
        ptrace.interrupt(pid)
        os.waitpid(pid, ptrace.ALL_THREADS)
        try:
            ptrace.syscall_info(pid)
        except OSError:
            ptrace.detach(pid)
            raise
        ptrace.run_to_next_call(pid)

    def guard(self) -> bool:
        """Returns True when the assignment has come, and False if the standby has ended without one."""
        while True:
            try:
                thread, status = os.waitpid(-1, ptrace.ALL_THREADS)
                if not os.WIFSTOPPED(status):
                    self._unguarded.discard(thread)
                elif os.WSTOPSIG(status) != ptrace.SYSCALL_STOP:
                    _pass_on(thread, status)
                elif self._on_call(thread):
                    return True
            except ProcessLookupError:
                pass  # it was killed while it was stopped
            except ChildProcessError:
                return False

    def detach(self) -> None:
        """Only a stopped thread can be let go."""
        for thread in self._held:
            with contextlib.suppress(ProcessLookupError):
                ptrace.detach(thread)
        with contextlib.suppress(FileNotFoundError):
            for thread in set(map(int, os.listdir(f"/proc/{self._pid}/task"))) - self._held:  # noqa: PTH208
                with contextlib.suppress(OSError):  # it has ended, or a thread that was let go has started it
                    ptrace.interrupt(thread)
        with contextlib.suppress(ChildProcessError):
            while True:
                thread, status = os.waitpid(-1, ptrace.ALL_THREADS)
                if os.WIFSTOPPED(status):
                    with contextlib.suppress(ProcessLookupError):
                        ptrace.detach(thread, _signal_to_deliver(status))

    def _on_call(self, thread: int) -> bool:
        """Says whether the assignment has come. The standby could not tell us, if a held thread has the GIL."""
        info = ptrace.syscall_info(thread)
        if info.op != ptrace.ENTRY:
            if thread == self._listener and info.number > 0:
                self._held.add(thread)
                return True
        elif info.number not in HARMLESS and (effect := self._effect_of(thread, info.number, info.arguments[:])):
            if not self._held:
                print(f"the standby, process {self._pid}, waits for a rank: the script calls {effect}", file=sys.stderr)
            self._held.add(thread)
            return False
        ptrace.run_to_next_call(thread)
        return False

    def _effect_of(self, thread: int, number: int, arguments: list[int]) -> str:
        name = JUDGED.get(number, f"system call {number}")
        if name == "lseek" and arguments[0] == UNGUARDED_FD:
            (self._unguarded.add if arguments[1] else self._unguarded.discard)(thread)
        elif name == "recvfrom" and arguments[0] == self._link_fd and not self._listener:
            self._listener = thread
            os.write(1, b".")
        return "" if thread in self._unguarded else self._effects.of(name, arguments)


def _pass_on(thread: int, status: int) -> None:
    if status >> 16 == ptrace.EVENT_STOP and os.WSTOPSIG(status) in _STOP_SIGNALS:
        ptrace.stay_stopped(thread)
    else:
        ptrace.run_to_next_call(thread, _signal_to_deliver(status))


def _signal_to_deliver(status: int) -> int:
    is_ours = status >> 16 or os.WSTOPSIG(status) == ptrace.SYSCALL_STOP
    return 0 if is_ours else os.WSTOPSIG(status)


def _remove_temporary_files(folder: str, mark: str) -> None:
    import shutil  # slow to import, and the standby waits for our start

    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            if mark in entry.name:
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
