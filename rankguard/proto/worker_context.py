"""How a worker finds what its agent gave it: inherited descriptors, which also pass through a shell script."""

import fcntl
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rankguard.common.syscalls import memfd_create
from rankguard.proto import control_pb2 as pb
from rankguard.proto import standby
from rankguard.proto.constants import CONTEXT_VARIABLE
from rankguard.proto.status_page import StatusPage

FIRST_FD = 100  # above those that shell scripts use
_MEMORY_NAME = "rankguard-assignment"


@dataclass(frozen=True)
class WorkerContext:
    assignment: pb.Assignment
    socket_fd: int
    page_fd: int
    handover_fd: int
    setup_record_fd: int  # what the collectives of the set-up gave this rank
    arena_fd: int  # a socket, on which the agent hands out the arena's files
    local_buffer_fds: Sequence[int]

    @classmethod
    def of(cls, assignment: pb.Assignment, fds: Sequence[int]) -> Self:
        socket_fd, page_fd, handover_fd, setup_record_fd, arena_fd, *local_buffer_fds = fds
        return cls(assignment, socket_fd, page_fd, handover_fd, setup_record_fd, arena_fd, local_buffer_fds)


# By process id, since a process that the script forks inherits this, and must not count as the worker.
_claimed: dict[int, WorkerContext] = {}


def offer(assignment: pb.Assignment, *fds: int) -> WorkerContext:
    """Leaves the context for this process, or a program that it starts, to claim. `fds` are in the fields' order."""
    assignment_fd = memfd_create(_MEMORY_NAME)
    os.write(assignment_fd, assignment.SerializeToString())
    moved = []
    for fd in (assignment_fd, *fds):
        moved.append(fcntl.fcntl(fd, fcntl.F_DUPFD, FIRST_FD))
        os.close(fd)
    os.environ[CONTEXT_VARIABLE] = ",".join(map(str, moved))
    return WorkerContext.of(assignment, moved[1:])


def claim() -> WorkerContext | None:
    """None under plain python or torchrun, and for any process of a rank but the first that asks."""
    if ahead := standby.current():
        ahead.await_rank("calls its resilient function")
    if offered := os.environ.pop(CONTEXT_VARIABLE, ""):
        assignment_fd, *fds = map(int, offered.split(","))
        if not _is_inherited(assignment_fd):
            _warn("the program that started it closed the descriptors that rankguard passed down")
            return None
        data = os.pread(assignment_fd, os.fstat(assignment_fd).st_size, 0)
        context = WorkerContext.of(pb.Assignment.FromString(data), fds)
        page = StatusPage.mapped(context.page_fd)
        if page.claimed:
            _warn("an earlier process of this rank has called one already")
            return None
        page.claimed = 1
        _claimed[os.getpid()] = context
        for fd in (assignment_fd, *fds):
            os.set_inheritable(fd, False)
    return _claimed.get(os.getpid())


def status_page() -> StatusPage | None:
    """That of the rank which this process belongs to, whether or not a process has claimed it."""
    for context in _claimed.values():
        return StatusPage.mapped(context.page_fd)
    if offered := os.environ.get(CONTEXT_VARIABLE):
        assignment_fd, *fds = map(int, offered.split(","))
        if _is_inherited(assignment_fd):
            return StatusPage.mapped(WorkerContext.of(pb.Assignment(), fds).page_fd)
    return None


def _is_inherited(assignment_fd: int) -> bool:
    link = Path(f"/proc/self/fd/{assignment_fd}")
    return link.is_symlink() and _MEMORY_NAME in link.readlink().name


def _warn(reason: str) -> None:
    print(f"rankguard: warning: this resilient function runs without recovery: {reason}", file=sys.stderr)
