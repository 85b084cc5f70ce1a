"""The process that the user started. It forks the agent, and whichever of the two outlives the other cleans up.

The agent has a session of its own, so a SIGKILL for the command's process group misses it. Signals reach it
as bytes on a pipe, whose closing tells it that this process is gone.
"""

import contextlib
import os
import signal
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

import psutil

from rankguard.faults.classify import signal_name
from rankguard.launcher.logs.job_log import JobLog
from rankguard.launcher.system import linux
from rankguard.launcher.system.processes import descendants, kill_with_cleanup, reap_all, send_signal, session_of

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "fish", "busybox")


def handled(signals: Collection[signal.Signals]) -> list[signal.Signals]:
    """One that was ignored when we started stays so, as nohup expects."""
    return [number for number in signals if signal.getsignal(number) != signal.SIG_IGN]


def run_and_wait(run_agent: Callable[[int], int], signals: Collection[signal.Signals], job_log: JobLog) -> int:
    """Forks the agent, and returns the job's exit code. `run_agent` gets the parent's pipe."""
    # A shell may have started children before it became this program, as in `rankguard run > >(tee log)`.
    inherited = set(descendants())
    parent_pipe, our_end = os.pipe()
    os.set_blocking(our_end, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in handled([signal.SIGINT]):
        signal.signal(number, signal.SIG_DFL)
    signal.set_wakeup_fd(our_end, warn_on_full_buffer=False)
    for number in handled(signals):
        signal.signal(number, lambda *_: None)
    linux.adopt_orphans()
    if not (agent := os.fork()):
        signal.set_wakeup_fd(-1)
        os.close(our_end)
        _become_agent(run_agent, parent_pipe)
    for number in handled([signal.SIGTSTP]):
        signal.signal(number, lambda *_: _suspend(psutil.Process(agent)))
    while (ended := os.wait())[0] != agent:
        pass
    for number in signals:  # Python drops our handlers as it exits, and a late signal would replace the job's code
        signal.signal(number, signal.SIG_IGN)
    if (code := os.waitstatus_to_exitcode(ended[1])) == 128 + signal.SIGINT and _parent_is_a_shell():
        # It shows the same code for this, and only this makes it leave a loop.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    if code >= 0:
        return code
    kill_with_cleanup(lambda: [p for p in descendants() if p not in inherited and session_of(p) != os.getsid(0)])
    reap_all()
    job_log.job_ended(1, f"rankguard's agent was killed by {signal_name(-code)}")
    job_log.close()
    return 1


def detach(job_log: JobLog) -> None:
    """For --join=False. Returns in a process that has no terminal; the one that the user started exits."""
    gone, held_until_exit = os.pipe()
    if pid := os.fork():
        job_log.say(f"rankguard: the job goes on as process {pid}, which `kill {pid}` ends; logs in {job_log.folder}")
        job_log.close()
        os._exit(0)
    os.setsid()
    os.close(held_until_exit)
    os.read(gone, 1)  # the logs have one writer at a time
    os.close(gone)
    devnull = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(devnull, fd)
    os.close(devnull)


def _become_agent(run_agent: Callable[[int], int], parent_pipe: int) -> NoReturn:
    code = 1
    try:
        os.setsid()
        linux.on_parent_death(signal.SIGCONT)  # the job may be suspended then
        code = run_agent(parent_pipe)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _parent_is_a_shell() -> bool:
    with contextlib.suppress(psutil.Error):
        return Path(psutil.Process(os.getppid()).exe()).name in _SHELLS
    return False


def _suspend(agent: psutil.Process) -> None:
    """Ctrl-Z stops the whole job, and `fg` or `bg` lets it go on."""
    job = [agent, *agent.children(recursive=True)]
    send_signal(job, signal.SIGSTOP)
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)
    send_signal(reversed(job), signal.SIGCONT)
