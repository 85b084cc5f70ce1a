"""Where the job stands in the script's loops. It is the same on all ranks, and changes only at a commit."""

from array import array
from dataclasses import dataclass, field

from rankguard.state.format.local_state import CURSOR, LocalState


@dataclass
class Cursor:
    step: int = 0  # steps done, in all loops
    epoch: int = 0  # epochs done, in all loops
    loop: int = -1  # the last loop begun, counted from 0
    count: int = 0  # its steps or epochs
    length: int = 0  # batches in an epoch, where that is known
    stop_at: int = 0  # the step or epoch at which it ends
    changed_at: int = 0  # the last commit index that an update led to
    finishing: bool = False  # job.finish() was called in it
    ended: bool = False

    # What updates were seen to do. Either means that one which a fault cuts short must be undone.
    update_communicates: bool = False
    update_is_rank_specific: bool = False  # it changes rank-local state in another way on each rank

    due: list[int] = field(default_factory=list)  # job.every work that has yet to be done

    def save(self, local_state: LocalState) -> None:
        """The order is the stored format. The list at its end leaves no room, so a new field needs its own entry."""
        numbers = [
            self.step,
            self.epoch,
            self.loop,
            self.count,
            self.length,
            self.stop_at,
            self.changed_at,
            self.finishing,
            self.ended,
            self.update_communicates,
            self.update_is_rank_specific,
            *self.due,
        ]
        local_state[CURSOR] = array("q", numbers).tobytes()

    def load(self, local_state: LocalState) -> None:
        numbers = array("q", local_state[CURSOR])
        self.step, self.epoch, self.loop, self.count, self.length, self.stop_at, self.changed_at = numbers[:7]
        self.finishing, self.ended, self.update_communicates, self.update_is_rank_specific = map(bool, numbers[7:11])
        self.due = list(numbers[11:])
