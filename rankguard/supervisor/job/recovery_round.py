"""Which ranks have finished which stage of one recovery, and how long each stage took."""

from collections.abc import Iterable

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.detect.root_cause import RootCause
from rankguard.supervisor.policy.remedies import GiveUp

_STAGES = (pb.STOP, pb.CLEAN, pb.REBUILD_GROUP, pb.REPAIR, pb.RESUME)


class RecoveryRound:
    """One attempt to get all ranks into a generation. A fault during it, once the group forms, opens another."""

    def __init__(self, ranks: Iterable[int], generation: int, now: float) -> None:
        self.failed_generation = generation
        self.root_cause = RootCause()
        self.out_of_budget: GiveUp | None = None
        self.unhalted: set[int] = set()  # the ranks that have yet to answer the order to stop
        self.passed = 0  # the highest commit index whose vote any of the others saw pass
        self.setup_seconds = 0.0
        self.unprotected = False  # a rank has come to its loop with nothing passed to protect()
        self.inexact: list[str] = []  # what did not come back, by the ranks' word
        everyone = set(ranks)
        self._awaited = {stage: set(everyone) for stage in _STAGES}  # a stage is removed when it is closed
        self._stage_began = now
        self._reports: dict[bytes, pb.Ready] = {}

    @property
    def all_ready(self) -> bool:
        return self._all_finished(pb.CLEAN)

    def deduplicate(self, ready: pb.Ready) -> pb.Ready:
        """Without its ports, and one object for all replicas that say the same, so that the plan reads it once."""
        report = pb.Ready()
        report.CopyFrom(ready)
        report.store_port = 0
        report.peer_port = 0
        return self._reports.setdefault(report.SerializeToString(deterministic=True), report)

    def restart_clock(self, now: float) -> None:
        self._stage_began = now

    def note_stage_done(self, rank: int, stage: pb.Stage) -> None:
        for earlier in _STAGES[: stage + 1]:
            self._awaited.get(earlier, set()).discard(rank)

    def note_all_resumed(self, setup_seconds: float) -> None:
        self.setup_seconds = setup_seconds
        for ranks in self._awaited.values():
            ranks.clear()

    def await_new_report(self, rank: int) -> None:
        """The rank's process is gone: it is out of the step, and its replacement has yet to report."""
        self.note_stage_done(rank, pb.STOP)
        self._awaited[pb.CLEAN].add(rank)

    def close_stage(self, stage: pb.Stage, now: float) -> float | None:
        """Its duration, once all ranks have finished it. None before that, and at any later call."""
        if not self._all_finished(stage):
            return None
        del self._awaited[stage]
        seconds = now - self._stage_began
        self._stage_began = now
        return seconds

    def close(self) -> None:
        """It was over before this controller's time."""
        self._awaited.clear()

    def _all_finished(self, stage: pb.Stage) -> bool:
        return stage in self._awaited and not self._awaited[stage]
