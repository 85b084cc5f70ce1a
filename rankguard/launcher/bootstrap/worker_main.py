"""The start of a worker process: wait for a rank, then become the task, whose command is in `sys.argv`."""

import fcntl
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rankguard.common import rejoining
from rankguard.launcher.bootstrap.fork_check import ForkCheck
from rankguard.launcher.bootstrap.runner import bootstrap_command, run_as_main
from rankguard.launcher.system import linux
from rankguard.proto import control_pb2 as pb
from rankguard.proto import worker_context
from rankguard.proto.frames import receive_frame, send_frame

AGENT_FD = 3
LOG_FD = 4
_CANNOT_EXECUTE = 126  # as a shell has it
_LOCAL_RANK_MACRO = "${local_rank}"  # torchrun fills it in too


def main() -> None:
    become_worker(AGENT_FD, sys.argv[1:], None)


def become_worker(socket_fd: int, command: Sequence[str], fork_check: ForkCheck | None) -> None:
    with socket.socket(fileno=socket_fd) as link:
        try:
            assignment, (stdout, stderr, *memory) = receive_frame(link, pb.Assignment)
        except ConnectionError:
            os._exit(0)  # an idle process that was never needed
        context = worker_context.offer(assignment, link.detach(), *memory)
    if assignment.dry_run:  # with no peers, a resilient function runs as it does under plain python
        del os.environ[worker_context.CONTEXT_VARIABLE]
    linux.die_with_parent()
    linux.allow_inspection_by(os.getppid())
    if assignment.memory_nodes:
        linux.bind_memory(assignment.memory_nodes)
    for fd, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    variables = {name: os.fsdecode(value) for name, value in assignment.environment.items()}
    os.environ.update(variables)
    command = [word.replace(_LOCAL_RANK_MACRO, str(assignment.local_rank)) for word in command]
    fresh_command = bootstrap_command("runner", command) if assignment.runs_in_our_python else command
    if fork_check is None:
        _execute(fresh_command, dict(os.environ))
    start_afresh = _FreshStart(fresh_command, context.socket_fd)
    if reason := fork_check.conflict_with(variables):
        start_afresh(reason)
    fork_check.watch_imports(variables, lambda why: start_afresh(f"{why} (its lines up to there ran twice)"))
    rejoining.prepare()
    run_as_main(command)


class _FreshStart:
    """Turns this process into a fresh interpreter, in the state in which it began."""

    def __init__(self, command: Sequence[str], link_fd: int) -> None:
        self._command = command
        self._link_fd = link_fd
        self._environment = dict(os.environ)
        self._folder = Path.cwd()
        self._streams = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, worker_context.FIRST_FD) for fd in range(3)]

    def __call__(self, reason: str) -> NoReturn:
        with socket.socket(fileno=os.dup(self._link_fd)) as link:
            send_frame(link, pb.Report(cold_start=pb.WorkerWarning(text=reason)))
        for standard, fd in enumerate(self._streams):
            os.dup2(fd, standard)
        os.chdir(self._folder)
        _execute(self._command, self._environment)


def _execute(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], list(command), environment)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        os._exit(_CANNOT_EXECUTE)
