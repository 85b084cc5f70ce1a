"""Where the job stands in the script's loops. It is the same on all ranks, and changes only at a commit."""

import json
from dataclasses import dataclass, field

from rankguard.worker.leaves import Leaves


@dataclass
class Cursor:
    step: int = 0  # steps done, in all loops
    epoch: int = 0  # epochs done, in all loops
    loop: int = -1  # the last loop begun, counted from 0
    stop_at: int = 0  # the step or epoch at which that loop ends
    finishing: bool = False  # job.finish() was called in it
    ended: bool = False
    due: list[int] = field(default_factory=list)  # job.every work that has yet to be done

    # What updates were seen to do. Either means that one which a fault cuts short must be undone.
    update_communicates: bool = False
    update_is_personal: bool = False

    def save(self, leaves: Leaves) -> None:
        leaves["cursor"] = json.dumps(vars(self)).encode()

    def load(self, leaves: Leaves) -> None:
        vars(self).update(json.loads(leaves["cursor"]))
