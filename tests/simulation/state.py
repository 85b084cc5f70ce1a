"""Training state, reduced to its mark and to what is really wrong with it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rankguard.proto import control_pb2 as pb

HALF_WRITTEN, DOUBTED, NOT_FINITE = "half-written", "on a failed device", "not finite"
_SLOTS = 4


def step_at(mark):
    """The first commit is the loop's start."""
    return max(mark - 1, 0)


class Copy(NamedTuple):
    """A rank's shared state, live or in a snapshot. No report tells the core of the flaw."""

    mark: int
    flaw: str = ""
    size: int = 1


@dataclass
class Memory:
    """What the agent keeps of a rank, across its processes: the status page, the slots and the hand-over."""

    generation: int = 0
    mark: int = 0
    passed: int = 0
    phase: int = pb.SETUP
    beat: int = 0
    steps: list = field(default_factory=list)  # committed since the last health report
    slots: dict = field(default_factory=dict)  # by mark: whether the rank's own state is from after the update
    handover: list = field(default_factory=list)

    def write_slot(self, mark, updated):
        self.slots.pop(mark, None)
        self.slots[mark] = updated
        if len(self.slots) > _SLOTS:
            del self.slots[next(iter(self.slots))]


def holdings(setup, rank, copies, slots):
    """As state/memory/copies.py has it."""
    part, effect = setup.part_of(rank), None if setup.personal_updates else 1
    parts = [pb.Part(name=part, digests={"model": 1}, arrays={"model": 1})]
    return pb.Ready(
        copies=[pb.Copy(mark=copy.mark, step=step_at(copy.mark), parts=parts, effect=effect) for copy in copies],
        own_marks=[mark for mark, updated in slots.items() if updated],
        voted_marks=[mark for mark, updated in slots.items() if not updated],
        needs={mark: pb.Needs(parts=[part]) for mark in slots} if part else None,
    )
