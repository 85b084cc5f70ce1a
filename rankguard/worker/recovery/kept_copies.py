"""The copies of shared state that a rank keeps out of the script's reach, from a fault until its repair is done.

There is no I/O here, so the simulation runs this code too.
"""

from typing import Generic

from rankguard.faults.kinds import traits_of
from rankguard.proto import control_pb2 as pb
from rankguard.worker.step.commit_state import C, CommitState


class KeptCopies(Generic[C]):
    def __init__(self, handed_over: list[C]) -> None:
        """`handed_over` is what a stuck predecessor has left with the agent."""
        self.copies = handed_over
        self.live_index = 0  # whose state the script's objects have held, untouched, since the last stop
        self._has_stopped = False  # since the job last resumed; the objects are then no better than `copies` says

    def whole_copies(self, commits: CommitState[C] | None) -> list[C]:
        """`commits` is None unless the script's objects have been repaired, and can be read."""
        return commits.whole_copies() if commits and not self._has_stopped else self.copies

    def keep_after_stop(self, commits: CommitState[C] | None, fault: pb.Fault | None) -> None:
        """`fault` is this rank's own. After a device error, no state that this process holds can be trusted."""
        if fault is not None and traits_of(fault.kind).spoils_state:
            self.copies = []
            self.live_index = 0
        else:
            self.copies = self.whole_copies(commits)
            self.live_index = commits.live_index if commits and self.copies else 0
        self._has_stopped = True

    def at(self, commit_index: int) -> C | None:
        return next((copy for copy in self.copies if copy.commit_index == commit_index), None)

    def note_form(self, form: pb.FormGroup) -> None:
        """Drops what the job goes back from, since the commits that it redoes may come out differently."""
        self.live_index = 0
        if form.HasField("saved"):
            self.copies = []
        else:
            self.copies = [copy for copy in self.copies if copy.commit_index <= form.commit_index]

    def note_received(self, copy: C) -> None:
        """The rank now has all of its parts at this commit index, so it can donate them after another fault."""
        self.copies = [copy, *(older for older in self.copies if older.commit_index < copy.commit_index)]

    def clear(self) -> None:
        """The job has resumed."""
        self._has_stopped = False
        self.copies = []
