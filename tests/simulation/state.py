"""Training state, reduced to its commit index and to what is really wrong with it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rankguard.proto import control_pb2 as pb

HALF_WRITTEN, DOUBTED, NOT_FINITE = "half-written", "on a failed device", "not finite"
_SLOTS = 4


def step_at(commit_index):
    """The first commit is the loop's start."""
    return max(commit_index - 1, 0)


class Copy(NamedTuple):
    """A rank's shared state, live or in a snapshot. No report tells the core of the flaw."""

    commit_index: int
    flaw: str = ""
    size: int = 1


@dataclass
class Memory:
    """What the agent keeps of a rank, across its processes: the status page, the slots and the hand-over."""

    generation: int = 0
    commit_index: int = 0
    passed: int = 0
    phase: int = pb.SETUP
    heartbeat: int = 0
    steps: list = field(default_factory=list)  # committed since the last health report
    local_buffers: dict = field(
        default_factory=dict
    )  # by commit index: whether the rank's own state is from after the update
    handover: list = field(default_factory=list)

    def write_slot(self, commit_index, updated):
        self.local_buffers.pop(commit_index, None)
        self.local_buffers[commit_index] = updated
        if len(self.local_buffers) > _SLOTS:
            del self.local_buffers[next(iter(self.local_buffers))]


def holdings(setup, rank, copies, local_buffers):
    """As state/memory/copies.py has it."""
    part, effect = setup.part_of(rank), None if setup.personal_updates else 1
    parts = [pb.PartSummary(name=part, digests={"model": 1}, arrays={"model": 1})]
    return pb.Ready(
        copies=[
            pb.CopySummary(commit_index=copy.commit_index, step=step_at(copy.commit_index), parts=parts, effect=effect)
            for copy in copies
        ],
        own_commits=[commit_index for commit_index, updated in local_buffers.items() if updated],
        voted_commits=[commit_index for commit_index, updated in local_buffers.items() if not updated],
        needs={commit_index: pb.NeededParts(parts=[part]) for commit_index in local_buffers} if part else None,
    )
