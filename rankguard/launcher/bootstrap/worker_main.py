"""The start of a worker process: it becomes the task in `sys.argv`, with a rank or as a standby."""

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
from rankguard.launcher.bootstrap.runner import bootstrap_command, run_as_main, set_argv_and_path
from rankguard.launcher.system import linux
from rankguard.proto import control_pb2 as pb
from rankguard.proto import debugger, worker_context
from rankguard.proto.constants import CONTEXT_VARIABLE
from rankguard.proto.frames import receive_frame, send_frame
from rankguard.proto.worker_context import WorkerContext

AGENT_FD = 3
LOG_FD = 4
_CANNOT_EXECUTE = 126  # as a shell has it
LOCAL_RANK_MACRO = "${local_rank}"  # torchrun fills it in too


def main() -> None:
    become_worker(AGENT_FD, sys.argv[1:], None)


def become_worker(socket_fd: int, command: Sequence[str], fork_check: ForkCheck | None) -> None:
    with socket.socket(fileno=socket_fd) as link:
        try:
            assignment, (stdout, stderr, *fds) = receive_frame(link, pb.Assignment)
        except ConnectionError:
            os._exit(0)  # an idle process that was never needed
        link.detach()
    linux.die_with_parent()
    linux.allow_inspection_by(os.getppid())
    if assignment.memory_nodes:
        linux.bind_memory(assignment.memory_nodes)
    for fd, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    debugger.watch_pdb()
    if assignment.preliminary:
        _run_ahead(assignment, socket_fd, fds[0], command, fork_check)
        return
    context, variables = _take_rank(assignment, socket_fd, fds)
    command = [word.replace(LOCAL_RANK_MACRO, str(assignment.local_rank)) for word in command]
    fresh_command = bootstrap_command("runner", command) if assignment.runs_in_our_python else command
    if fork_check is None:
        _execute(fresh_command, dict(os.environ))
    start_afresh = _FreshStart(fresh_command)
    start_afresh.note_rank(context, variables)
    if reason := fork_check.conflict_with(variables):
        start_afresh(reason)
    fork_check.note_own_variables(variables)
    fork_check.watch_imports(start_afresh.midway)
    rejoining.prepare()
    run_as_main(command)


def _take_rank(assignment: pb.Assignment, socket_fd: int, fds: list[int]) -> tuple[WorkerContext, dict[str, str]]:
    """Also returns the variables that it has set."""
    context = worker_context.offer(assignment, socket_fd, *fds)
    variables = {name: os.fsdecode(value) for name, value in assignment.environment.items()}
    if assignment.dry_run:  # with no peers, a resilient function runs as it does under plain python
        del os.environ[CONTEXT_VARIABLE]
    else:
        variables[CONTEXT_VARIABLE] = os.environ[CONTEXT_VARIABLE]
    os.environ.update(variables)
    return context, variables


def _run_ahead(
    preliminary: pb.Assignment, socket_fd: int, log_fd: int, command: Sequence[str], fork_check: ForkCheck | None
) -> None:
    # Only a standby has a use for these, and every fresh worker would wait for them.
    from rankguard.launcher.bootstrap.standby.guard import start_guard
    from rankguard.launcher.bootstrap.standby.process import StandbyProcess

    def take_rank(assignment: pb.Assignment, fds: list[int]) -> None:
        with standby.unguarded():
            context, variables = _take_rank(assignment, socket_fd, fds)
            start_afresh.note_rank(context, variables)
            if fork_check:
                fork_check.note_own_variables(variables)
            os.environ.pop(rejoining.REJOINS_VARIABLE, None)

    def on_difference(reason: str) -> None:
        if standby.has_rank:
            start_afresh.midway(reason)
        standby.give_up(reason)

    for fd in (socket_fd, log_fd):
        os.set_inheritable(fd, False)
    start_afresh = _FreshStart(bootstrap_command("runner", command))
    standby = StandbyProcess(preliminary, socket_fd, log_fd, take_rank)
    if fork_check:
        fork_check.watch_imports(on_difference)
    else:
        set_argv_and_path(command)
    rejoining.answer_init_process_group()  # a standby is only ever a replacement
    start_guard(standby)
    pid = os.getpid()
    try:
        run_as_main(command)
    except BaseException as error:
        if standby.is_guarded:
            standby.give_up(f"the script has raised {error!r}")
        if isinstance(error, FileNotFoundError) and os.getpid() == pid and CONTEXT_VARIABLE in os.environ:
            # It may have picked a file, such as the latest checkpoint, that the job has deleted since.
            print(f"rankguard: the script starts over, since it had run ahead and now has {error!r}", file=sys.stderr)
            start_afresh.execute()
        raise
    if standby.is_guarded:
        standby.give_up("the script has run to its end")


class _FreshStart:
    """Turns this process into a fresh interpreter, in the state in which it began."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._environment = dict(os.environ)
        self._folder = Path.cwd()
        self._streams = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, worker_context.FIRST_FD) for fd in range(3)]

    def note_rank(self, context: WorkerContext, variables: dict[str, str]) -> None:
        self._link_fd = context.socket_fd
        self._environment |= variables

    def midway(self, reason: str) -> NoReturn:
        self(f"{reason} (its lines up to there ran twice)")

    def __call__(self, reason: str) -> NoReturn:
        with socket.socket(fileno=os.dup(self._link_fd)) as link:
            send_frame(link, pb.Report(cold_start=pb.WorkerWarning(text=reason)))
        self.execute()

    def execute(self) -> NoReturn:
        """The agent is not told, so it goes on forking workers."""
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
