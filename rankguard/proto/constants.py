"""Numbers and names that both sides of the wire must agree on."""

PROTOCOL = 4  # rises when agents and controllers of two versions cannot work together
MAX_MESSAGE_BYTES = 16 << 20
MAX_RANKS = 1 << 18  # an order that names every rank must fit one message
MAX_LOCAL_RANKS = 1024
MOST_REMEMBERED = 256  # of the workers' infos and inexact names, for a new controller
MANY_HOSTS = 64  # with more hosts than this, each is told less, and reports less often
RESUMABLE = 75  # the exit code of a job that can go on from its checkpoint: sysexits' EX_TEMPFAIL
SIGNALLED = 128  # plus the signal's number, the exit code after a signal
USUAL_GRACE_SECONDS = 30.0  # between SIGTERM and SIGKILL: the default of torchrun, of Slurm and of Kubernetes
BACKLOG_SECONDS = 1.0  # how often a host says that it is still busy with a save
CONTEXT_VARIABLE = "RANKGUARD_SEAT"  # lists a worker's descriptors; the manual shows this name


def health_seconds(hosts: int, host_timeout: float) -> float:
    """The time between two heartbeats of an agent, which carry its ranks' health."""
    return min(0.3 * host_timeout, 0.75) if hosts > MANY_HOSTS else 0.25


def snapshot_id(generation: int, count: int) -> int:
    """Ranks count their snapshots from 1. Count 0 is one that agents make: a loaded checkpoint, or a final snapshot."""
    return generation << 32 | count


def generation_of(snapshot: int) -> int:
    return snapshot >> 32
