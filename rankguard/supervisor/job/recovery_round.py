"""The clock and the roll calls of one recovery, and the job's account of useful time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.detect.root_cause import RootCause
from rankguard.supervisor.policy.remedies import GiveUp

STAGES = (pb.STOP, pb.CLEAN, pb.REBUILD_GROUP, pb.REPAIR, pb.RESUME)


class RecoveryRound:
    """One attempt to get all ranks into a generation. A fault during it, once the group forms, opens another."""

    def __init__(self, ranks: Iterable[int], generation: int, now: float) -> None:
        self.struck_generation = generation
        self.root_cause = RootCause()
        self.out_of_budget: GiveUp | None = None
        self.unhalted: set[int] = set()
        self.settled = False
        self.passed = 0
        self.setup_seconds = 0.0
        self.unprotected = False  # a rank has come to its loop with nothing passed to protect()
        everyone = set(ranks)
        self._behind = {stage: set(everyone) for stage in STAGES}
        self._stage_began = now
        self._holdings: dict[bytes, pb.Ready] = {}

    def shared(self, ready: pb.Ready) -> pb.Ready:
        """Without its ports, and one object for all replicas that say the same, so that the plan reads it once."""
        (holdings := pb.Ready()).CopyFrom(ready)
        holdings.store_port = holdings.peer_port = 0
        return self._holdings.setdefault(holdings.SerializeToString(deterministic=True), holdings)

    def restart_clock(self, now: float) -> None:
        self._stage_began = now

    def reach(self, rank: int, stage: pb.Stage) -> None:
        for earlier in STAGES[: stage + 1]:
            self._behind.get(earlier, set()).discard(rank)

    def resumed(self, setup_seconds: float) -> None:
        self.setup_seconds = setup_seconds
        for ranks in self._behind.values():
            ranks.clear()

    def close(self) -> None:
        """It was over before this controller's time."""
        self._behind.clear()

    def fall_back(self, rank: int) -> None:
        """The rank's process is gone: it is out of the step, and its successor has yet to report."""
        self.reach(rank, pb.STOP)
        self._behind[pb.CLEAN].add(rank)

    def finished_stages(self, now: float, formed: bool) -> Iterator[tuple[pb.Stage, float]]:
        """The stages that the last rank has just left, each with its duration."""
        for stage in list(self._behind):
            if self._behind[stage] or (stage == pb.CLEAN and not formed):
                return
            del self._behind[stage]
            seconds, self._stage_began = now - self._stage_began, now
            yield stage, seconds

    def all_ready(self) -> bool:
        return self.settled and not self._behind.get(pb.CLEAN, True)


@dataclass
class Goodput:
    """The share of the time since training began that went into steps which still count."""

    steps: int = 0  # of this launch, that still count
    known: bool = True  # not if the job has lost work that it cannot count
    _began: float | None = None
    _ended: float | None = None
    _running_since: float | None = None
    _useful: float = 0.0

    @property
    def begun(self) -> bool:
        return self._began is not None

    @property
    def step_seconds(self) -> float:
        return self._useful / self.steps if self.steps else 0.0

    def resume(self, now: float, steps_lost: int = 0) -> None:
        self._began = now if self._began is None else self._began
        self._running_since = now
        steps_lost = min(steps_lost, self.steps)
        self._useful, self.steps = self._useful - steps_lost * self.step_seconds, self.steps - steps_lost

    def discard(self, seconds: float) -> None:
        """That much of the useful time is spent again."""
        self._useful = max(0.0, self._useful - seconds)

    def halt(self, now: float) -> None:
        if self._running_since is not None:
            self._useful += now - self._running_since
            self._running_since = None

    def finish(self, now: float) -> None:
        self.halt(now)
        self._ended = now if self._ended is None else self._ended

    def write(self, counters: pb.Counters, now: float) -> None:
        if self._began is not None:
            counters.elapsed_seconds, counters.running = now - self._began, self._running_since is not None
            counters.useful_seconds = self._useful + (0.0 if self._running_since is None else now - self._running_since)
        counters.counted_steps, counters.losses_unknown = self.steps, not self.known

    def read(self, counters: pb.Counters, written_at: float) -> None:
        self._began = written_at - counters.elapsed_seconds if counters.HasField("elapsed_seconds") else None
        self._running_since = written_at if counters.running else None
        self._useful, self.steps = counters.useful_seconds, counters.counted_steps
        self.known = not counters.losses_unknown

    def share(self, now: float) -> float | None:
        if self._began is None or not self.known:
            return None
        self.halt(now)
        elapsed = (now if self._ended is None else self._ended) - self._began
        return self._useful / elapsed if elapsed else 1.0
