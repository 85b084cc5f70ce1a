"""Sees that a job makes no progress, and which rank the others wait for."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from rankguard.faults.kinds import FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import SILENCE_SECONDS, Rank
from rankguard.supervisor.detect.root_cause import Symptom

SETUP_SECONDS = FIRST_STEP_SECONDS = 1800.0
_FLOOR_SECONDS = 60.0
_MARGIN = 10.0  # times the longest pause that the job has come out of by itself
_BACK_OFF = 4.0  # a learnt limit that strikes twice at one place may just be too short
_STEPS_TO_LEARN = 3
_DOUBT_SECONDS = 3.0
_OWN_LIMIT_SECONDS = 3.0  # a rank that overruns a declared limit says so itself, if it can


@dataclass(frozen=True)
class Limit:
    seconds: float  # 0 for none
    name: str


@dataclass
class HangDetector:
    hang_timeouts: pb.HangTimeouts
    _longest: float = 0.0
    _longest_first: float = 0.0
    _moved: float = 0.0
    _stalled: float = 0.0
    _stalled_in: str = ""
    _hangs: Counter[int] = field(default_factory=Counter)  # by commit index

    def overdue(self, ranks: Collection[Rank]) -> Limit | None:
        """Call it at every tick: it also learns how long the job's steps take."""
        moved, stretch = max(rank.progress_at for rank in ranks), _stretch(ranks)
        if moved != self._moved and self._stalled_in == "first step":
            self._longest_first = max(self._longest_first, self._stalled)
        elif moved != self._moved and self._stalled_in in ("step", "early step"):
            self._longest = max(self._longest, self._stalled)
        self._moved, self._stalled, self._stalled_in = moved, min(rank.health_at for rank in ranks) - moved, stretch
        limit = self._limit(stretch, ranks)
        # Under a short limit, a rank that holds the GIL has not been silent for long enough to be known by that.
        in_doubt = self._stalled < _DOUBT_SECONDS and any(r.health_at > r.heartbeat_at and not r.frozen for r in ranks)
        return limit if 0 < limit.seconds < self._stalled and not in_doubt else None

    def forget_stall(self) -> None:
        """It ended in a fault, and teaches nothing."""
        self._stalled_in = ""

    def culprits(self, ranks: Collection[Rank], limit: Limit) -> list[Symptom]:
        """Needs fresh sightings. Nobody is to blame if the whole job is suspended."""
        if len(ranks) > 1 and all(rank.probe_result.stopped for rank in ranks):
            return []
        self._hangs[_commit_index(ranks)] += 1
        frozen = [rank for rank in ranks if _is_frozen(rank)]
        places = Counter(rank.probe_result.place for rank in ranks)

        def innocence(rank: Rank) -> tuple[int, ...]:
            health = rank.health
            begun = health.collectives if health.phase == pb.VOTE else health.waiting_in
            return _waits(rank), health.commit_index, begun, health.phase != pb.VOTE, places[rank.probe_result.place]

        return [self._symptom(rank, ranks, limit) for rank in frozen or [min(ranks, key=innocence)]]

    def _limit(self, stretch: str, ranks: Collection[Rank]) -> Limit:
        hang_timeouts = self.hang_timeouts
        if stretch == "pause" or (hang_timeouts.HasField("step") and not hang_timeouts.step):
            return Limit(0, "")
        if stretch == "declared":
            return Limit(max(rank.health.declared_timeout for rank in ranks) + _OWN_LIMIT_SECONDS, "a declared timeout")
        step = self._step_limit(ranks)
        # A save may be slow, but a rank that is saving still shows life.
        has_silent = any(rank.health_at - rank.heartbeat_at > max(step.seconds, SILENCE_SECONDS) for rank in ranks)
        if stretch == "save" and has_silent:
            return step
        if stretch in ("setup", "save"):
            seconds = hang_timeouts.setup if hang_timeouts.HasField("setup") else max(SETUP_SECONDS, step.seconds)
            return Limit(seconds, "--setup_timeout")
        if stretch == "step" or (stretch == "early step" and hang_timeouts.HasField("step")):
            return step
        if hang_timeouts.HasField("first_step"):
            return Limit(hang_timeouts.first_step, "--first_step_timeout")
        if self._hangs[
            _commit_index(ranks)
        ]:  # it is the step that hung, so the job's own first steps are the better guide
            return Limit(2 * step.seconds + _MARGIN * self._longest_first, "--first_step_timeout")
        return Limit(max(FIRST_STEP_SECONDS, step.seconds), "--first_step_timeout")

    def _step_limit(self, ranks: Collection[Rank]) -> Limit:
        if self.hang_timeouts.HasField("step"):
            return Limit(self.hang_timeouts.step, "--hang_timeout")
        seconds = max(_FLOOR_SECONDS, _MARGIN * self._longest) * _BACK_OFF ** self._hangs[_commit_index(ranks)]
        return Limit(seconds, "learnt; --hang_timeout sets it")

    def _symptom(self, rank: Rank, ranks: Collection[Rank], limit: Limit) -> Symptom:
        probe_result, others = rank.probe_result, [other for other in ranks if other is not rank]
        place = probe_result.place or "at an unknown place"
        if _is_frozen(rank) and not probe_result.stopped:
            doing = f"it is {place}, and holds the GIL"
        elif _waits(rank) and not probe_result.stopped:
            doing = f"it is {place}, and has not joined the collective that the others wait in"
        else:
            doing = f"it is {place}" + ", loading a batch" * (rank.health.phase == pb.LOAD)
        if others and not (_is_frozen(rank) or any(map(_waits, others))):
            doing += "; no other rank is waiting, so all may be stuck"
        message = f"no progress for {self._stalled:.0f} s (the limit is {limit.seconds:.0f} s, {limit.name}): {doing}"
        hint = "if this work is meant to take long, put it in job.phase(name, timeout=...)"
        fault = pb.Fault(kind=FaultKind.HANG, step=rank.health.step, message=message, hint=hint, sticky=True)
        fault.details = probe_result.stack
        return Symptom(rank, fault, seen_from_outside=True)


def _stretch(ranks: Collection[Rank]) -> str:
    phases = {rank.health.phase for rank in ranks}
    if phases == {pb.PAUSED}:
        return "step" if any(rank.health_at - rank.heartbeat_at > SILENCE_SECONDS for rank in ranks) else "pause"
    if any(rank.health.declared_timeout for rank in ranks):
        return "declared"
    if phases & {pb.SETUP, pb.RECOVERY} or any(rank.health.warm_steps < 0 for rank in ranks):
        return "setup"
    if pb.SAVING in phases:
        return "save"
    warm = min(rank.health.warm_steps for rank in ranks)
    return "step" if warm >= _STEPS_TO_LEARN else "early step" if warm else "first step"


def _commit_index(ranks: Collection[Rank]) -> int:
    return min(rank.health.commit_index for rank in ranks)


def _is_frozen(rank: Rank) -> bool:
    return rank.probe_result.stopped or rank.frozen


def _waits(rank: Rank) -> bool:
    # A stack cannot show that a jitted call waits, but the rank itself can tell.
    return rank.probe_result.in_collective or rank.probe_result.joining or reports_waiting(rank.health)


def reports_waiting(health: pb.Health) -> bool:
    return health.phase in (pb.VOTE, pb.PAUSED) or (health.waiting_in > 0 and health.phase in (pb.STEP, pb.WORK))
