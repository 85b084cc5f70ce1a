"""Numbers that both sides of the wire must agree on."""

PROTOCOL = 1  # rises when agents and controllers of two versions cannot work together
MAX_MESSAGE_BYTES = 16 << 20
MAX_RANKS, MAX_LOCAL_RANKS = 1 << 18, 1024  # an order that names every rank must fit one message
HEALTH_SECONDS = 0.25  # between two of an agent's reports
RESUMABLE = 75  # the exit code of a job that can go on from its checkpoint: sysexits' EX_TEMPFAIL
SIGNALLED = 128  # plus the signal's number


def snapshot_id(generation: int, count: int) -> int:
    """Ranks count from 1. Count 0 is what the agents make between generations: a loaded or a salvaged state."""
    return generation << 32 | count


def generation_of(snapshot: int) -> int:
    return snapshot >> 32
