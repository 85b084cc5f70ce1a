"""An end that is decided, while the job's state is still on its way to disk."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from rankguard.faults.classify import signal_name
from rankguard.proto import control_pb2 as pb
from rankguard.proto.constants import RESUMABLE, SIGNALLED
from rankguard.supervisor.cluster.ranks import Rank
from rankguard.supervisor.detect.root_cause import Symptom

WRONG_USAGE = 2  # the exit code
STEP_SHARE_OF_GRACE = 0.25  # a longer step is cut short, and the one before it is saved


@dataclass
class PendingEnd:
    exit_code: int
    reason: str
    culprit: Symptom | None = None
    code_if_unsaved: int = 1
    deadline: float = math.inf
    vote_deadline: float = math.inf  # until which a stop waits for the step to end
    clean_seconds: float = 90.0  # for a rank to come out of its step; then the save goes ahead without it

    @classmethod
    def for_signal(cls, signalled: pb.Signalled, now: float) -> "PendingEnd":
        step_seconds = STEP_SHARE_OF_GRACE * signalled.save_seconds
        return cls(
            RESUMABLE,
            f"the launcher got {signal_name(signalled.signal)}",
            code_if_unsaved=SIGNALLED + signalled.signal,
            deadline=now + signalled.save_seconds,
            vote_deadline=now + step_seconds,
            clean_seconds=step_seconds,
        )

    def step_is_overdue(self, ranks: Iterable[Rank], now: float) -> bool:
        saving = all(rank.health.phase in (pb.SAVING, pb.PAUSED) and not rank.frozen for rank in ranks)
        return now > self.vote_deadline and not saving

    def outcome(self, written: pb.WrittenCheckpoint, failed: bool, in_time: bool) -> tuple[int, str]:
        """The exit code and the reason, given what became of the last save."""
        if written.destination and not failed:  # the same command would not find it, so it is no success
            code = self.code_if_unsaved if self.exit_code in (0, RESUMABLE) else self.exit_code
            return code, f"{self.reason}, but the folder of checkpoints has failed, so the last is in {written.path}"
        if not self.exit_code and (failed or not in_time):
            return 1, f"{self.reason}, but the last checkpoint was NOT saved"
        if self.exit_code != RESUMABLE or (written.commit_index and in_time and not failed):
            return self.exit_code, self.reason
        problem = "failed" if in_time else "did not finish in time (--shutdown_timeout)"
        return self.code_if_unsaved, f"{self.reason}, and the last save {problem}"

    def as_message(self) -> pb.EndDecision:
        decision = pb.EndDecision(exit_code=self.exit_code, reason=self.reason)
        if self.culprit:
            decision.rank = self.culprit.rank.number
            decision.fault.CopyFrom(self.culprit.fault)
        return decision
