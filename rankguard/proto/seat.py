"""How a worker process finds what its agent gave it."""

from dataclasses import dataclass

from rankguard.proto import control_pb2 as pb


@dataclass(frozen=True)
class Seat:
    assignment: pb.Assignment
    socket_fd: int
    page_fd: int
    slots_fd: int
    handover_fd: int
    pid: int  # a process that the script forks inherits this object, but not the seat


# Set by the launcher's bootstrap before the script runs. None under plain python or torchrun.
current: Seat | None = None
