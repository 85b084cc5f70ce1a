"""An end that is decided, while the job's state is still on its way to disk."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rankguard.faults.classify import signal_name
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.blame import Symptom
from rankguard.supervisor.ranks import Rank

RESUMABLE = 75  # sysexits' EX_TEMPFAIL
PERSIST_SECONDS = 3600.0
_STEP_SHARE_OF_GRACE = 0.25  # a longer step is cut short, and the one before it is saved


@dataclass
class Ending:
    exit_code: int
    reason: str
    culprit: Symptom | None = None
    code_if_unsaved: int = 1
    deadline: float = math.inf
    gate_deadline: float = math.inf  # until which a stop waits for the step to end
    clean_seconds: float = 90.0  # for a rank to come out of its step; then the save goes ahead without it

    @classmethod
    def for_signal(cls, signalled: pb.Signalled, now: float) -> "Ending":
        reason, grace = f"the launcher got {signal_name(signalled.signal)}", signalled.save_seconds
        share = _STEP_SHARE_OF_GRACE * grace
        return cls(RESUMABLE, reason, None, 128 + signalled.signal, now + grace, now + share, share)

    def step_is_overdue(self, ranks: Iterable[Rank], now: float) -> bool:
        saving = all(rank.health.phase in (pb.SAVING, pb.PAUSED) and not rank.frozen for rank in ranks)
        return now > self.gate_deadline and not saving

    def outcome(self, persisted: pb.Persisted | None) -> tuple[int, str]:
        """None stands for a save that ran out of time."""
        if not self.exit_code and (persisted is None or persisted.failed):
            return 0, f"{self.reason}, but the last checkpoint was NOT saved"
        if self.exit_code != RESUMABLE or (persisted and persisted.HasField("step") and not persisted.failed):
            return self.exit_code, self.reason
        problem = "failed" if persisted else "did not finish in time (--shutdown_timeout)"
        return self.code_if_unsaved, f"{self.reason}, and the last save {problem}"
