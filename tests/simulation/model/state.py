"""Training state, reduced to its commit index and to what is really wrong with it."""

from dataclasses import dataclass, field

from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import PARTS

HALF_WRITTEN = "half-written"
ON_FAILED_DEVICE = "on a failed device"
NOT_FINITE = "not finite"
_LOCAL_BUFFERS = 4


def step_at(commit_index):
    """The first commit is the loop's start."""
    return max(commit_index - 1, 0)


@dataclass
class SimCopy:
    """Stands in for a StateCopy, and for a rank's file in a snapshot. No report tells of the flaw."""

    commit_index: int
    part: int
    portable: bool
    flaw: str = ""
    size: int = 1

    @property
    def parts(self):
        return {self.part}

    def detach(self):
        """It never views anything."""

    def summary(self):
        return pb.CopySummary(
            commit_index=self.commit_index,
            step=step_at(self.commit_index),
            parts=[pb.PartSummary(name=self.part, digests={"model": 1}, arrays={"model": 1})],
            effect=1 if self.portable else None,
        )


class SimLocalBuffers:
    """Stands in for LocalBuffers. A rank's own state is no more than the name of its part."""

    def __init__(self, part, points=()):
        self.points = dict(points)  # the StepPoint of each commit index, oldest first
        self._local_state = {PARTS: f"[{part}]"}

    def scan(self):
        return self.points

    def read(self, commit_index):
        return self.points[commit_index], self._local_state

    def read_entry(self, commit_index, name):
        return self._local_state.get(name)

    def write(self, commit_index, point):
        self.points.pop(commit_index, None)
        self.points[commit_index] = point
        if len(self.points) > _LOCAL_BUFFERS:
            del self.points[next(iter(self.points))]


@dataclass
class RankMemory:
    """What the agent keeps of a rank across its processes. It also stands in for the rank's StatusPage."""

    local_buffers: SimLocalBuffers
    handover: list = field(default_factory=list)
    generation: int = 0
    commit_index: int = 0
    passed: int = 0
    phase: int = pb.SETUP
    heartbeat: int = 0
    steps: list = field(default_factory=list)  # committed since the last health report
