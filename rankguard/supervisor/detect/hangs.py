"""Detects a hang: sees that the job makes no progress, and finds the rank that the others wait for."""

import enum
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from rankguard.faults.kinds import IN_ERROR_HANDLER, FaultKind
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.cluster.ranks import SILENCE_SECONDS, Rank
from rankguard.supervisor.detect.left_loop import LoopSplit
from rankguard.supervisor.detect.root_cause import Symptom

_SETUP_SECONDS = 1800.0
_FIRST_STEP_SECONDS = 1800.0
_SHORTEST_LEARNT_SECONDS = 60.0
_MARGIN = 10.0  # times the longest stall that the job has come out of by itself
_BACK_OFF = 4.0  # a learnt limit that is exceeded twice at one place may just be too short
_STEPS_TO_LEARN = 3
_DOUBT_SECONDS = 3.0
_PROBE_AHEAD_SECONDS = 1.0  # reading the stacks takes a while, so it starts before the limit is reached
_SELF_REPORT_SECONDS = 3.0  # a rank that overruns a declared limit says so itself, if it can


class _Activity(enum.Enum):
    """What the job as a whole is doing. It decides which limit applies."""

    SETUP = enum.auto()
    FIRST_STEP = enum.auto()
    EARLY_STEP = enum.auto()  # too few are done to learn a limit from
    STEP = enum.auto()
    DECLARED_PHASE = enum.auto()
    SAVE = enum.auto()
    PAUSE = enum.auto()


@dataclass(frozen=True)
class HangLimit:
    seconds: float  # 0 for none
    name: str


class HangDetector:
    def __init__(self, timeouts: pb.HangTimeouts) -> None:
        self.disk_wait_seconds = 0.0  # of this stall, in which a save was waiting for an earlier checkpoint's write
        self._timeouts = timeouts
        self._longest_step = 0.0
        self._longest_first_step = 0.0
        self._progress_at = 0.0
        self._stall_seconds = 0.0
        self._limit_seconds = 0.0
        self._stalled_in: _Activity | None = None
        self._excused_seconds = 0.0  # of this stall, after which the ranks still in their loop were found at work
        self._hangs: Counter[int] = Counter()  # by commit index

    def overdue(self, ranks: Collection[Rank], is_disk_busy: bool = False) -> HangLimit | None:
        """The limit that the job has exceeded. Call it at every tick: it also learns how long steps take."""
        progress_at = max(rank.progress_at for rank in ranks)
        if progress_at != self._progress_at:
            self._learn_from_last_stall()
            self._excused_seconds = 0.0
            self.disk_wait_seconds = 0.0
        self._progress_at = progress_at
        self._stall_seconds = min(rank.health_at for rank in ranks) - progress_at
        self._stalled_in = _activity(ranks)
        if is_disk_busy and any(rank.health.phase == pb.SAVING for rank in ranks):
            self.disk_wait_seconds = self._stall_seconds
        limit = self._limit(self._stalled_in, ranks)
        if limit.seconds and (split := LoopSplit.of(ranks)):
            activity = _activity(split.stayed)  # no save can end without the ranks that have left
            in_loop = self._limit(_Activity.STEP if activity is _Activity.SAVE else activity, ranks)
            limit = min(limit, replace(in_loop, seconds=max(in_loop.seconds, 2 * self._excused_seconds)), key=_length)
        self._limit_seconds = limit.seconds
        # Under a short limit, a rank that holds the GIL has not been silent for long enough to be known by that.
        in_doubt = self._stall_seconds < _DOUBT_SECONDS and any(
            rank.seconds_without_heartbeat > 0 and not rank.frozen for rank in ranks
        )
        return limit if 0 < limit.seconds < self._stall_seconds and not in_doubt else None

    def seconds_left(self, now: float) -> float | None:
        """After `overdue`: how soon the limit will be exceeded, if the stall is about to do that."""
        left = self._progress_at + self._limit_seconds - now
        is_near = self._stall_seconds > self._limit_seconds / 2 and 0 < left < _PROBE_AHEAD_SECONDS
        return left if is_near else None

    def forget_stall(self) -> None:
        """It ended in a fault, so it says nothing about how long a step takes."""
        self._stalled_in = None

    def culprits(self, ranks: Collection[Rank], limit: HangLimit) -> list[Symptom]:
        """Needs fresh probe results. Nobody is to blame if the whole job is suspended."""
        if len(ranks) > 1 and all(rank.probe_result.stopped for rank in ranks):
            return []
        if (split := LoopSplit.of(ranks)) and not any(map(_is_frozen, ranks)):
            if all(_waits(rank) or rank.health.phase == pb.SAVING for rank in split.stayed):
                return [self._symptom(rank, ranks, limit) for rank in split.handling_errors] or [split.symptom()]
            if limit != self._limit(_activity(ranks), ranks):  # they may be saving a result before they leave too
                self._excused_seconds = self._stall_seconds
                return []
        self._hangs[_commit_index(ranks)] += 1
        frozen = [rank for rank in ranks if _is_frozen(rank)]
        if not frozen and _wait_in_the_same_collective(ranks):
            return [self._stalled_link(min(ranks, key=lambda rank: rank.number), limit)]
        ranks_at = Counter(rank.probe_result.place for rank in ranks)

        def most_suspect_first(rank: Rank) -> tuple[int, ...]:
            """It does not wait, is behind, has begun the fewest collectives, or is where few others are."""
            health = rank.health
            at_vote = health.phase == pb.VOTE
            collectives = health.collectives if at_vote else health.waiting_in
            return _waits(rank), health.commit_index, collectives, not at_vote, ranks_at[rank.probe_result.place]

        return [self._symptom(rank, ranks, limit) for rank in frozen or [min(ranks, key=most_suspect_first)]]

    def _learn_from_last_stall(self) -> None:
        if self._stalled_in is _Activity.FIRST_STEP:
            self._longest_first_step = max(self._longest_first_step, self._stall_seconds)
        elif self._stalled_in in (_Activity.EARLY_STEP, _Activity.STEP):
            self._longest_step = max(self._longest_step, self._stall_seconds)

    def _limit(self, activity: _Activity, ranks: Collection[Rank]) -> HangLimit:
        timeouts = self._timeouts
        if activity is _Activity.PAUSE or (timeouts.HasField("step") and not timeouts.step):
            return HangLimit(0, "")
        if activity is _Activity.DECLARED_PHASE:
            declared = max(rank.health.declared_timeout for rank in ranks)
            return HangLimit(declared + _SELF_REPORT_SECONDS, "a declared timeout")
        earlier_hangs = self._hangs[_commit_index(ranks)]
        step = self._step_limit(earlier_hangs)
        # A save may be slow, but a rank that is saving still has a heartbeat.
        if activity is _Activity.SAVE and _any_silent_for(ranks, max(step.seconds, SILENCE_SECONDS)):
            return step
        if activity in (_Activity.SETUP, _Activity.SAVE):
            seconds = timeouts.setup if timeouts.HasField("setup") else max(_SETUP_SECONDS, step.seconds)
            # A new process would wait for the same disk.
            return HangLimit(seconds and seconds + self.disk_wait_seconds, "--setup_timeout")
        if activity is _Activity.STEP or (activity is _Activity.EARLY_STEP and timeouts.HasField("step")):
            return step
        if timeouts.HasField("first_step"):
            return HangLimit(timeouts.first_step, "--first_step_timeout")
        if earlier_hangs:  # it is the step that hung, so the job's own first steps are the better guide
            return HangLimit(2 * step.seconds + _MARGIN * self._longest_first_step, "--first_step_timeout")
        return HangLimit(max(_FIRST_STEP_SECONDS, step.seconds), "--first_step_timeout")

    def _step_limit(self, earlier_hangs: int) -> HangLimit:
        if self._timeouts.HasField("step"):
            return HangLimit(self._timeouts.step, "--hang_timeout")
        seconds = max(_SHORTEST_LEARNT_SECONDS, _MARGIN * self._longest_step) * _BACK_OFF**earlier_hangs
        return HangLimit(seconds, "learnt; --hang_timeout sets it")

    def _describe_stall(self, limit: HangLimit) -> str:
        return f"no progress for {self._stall_seconds:.0f} s (the limit is {limit.seconds:.0f} s, {limit.name})"

    def _stalled_link(self, rank: Rank, limit: HangLimit) -> Symptom:
        """New connections may help. A rank that is itself stuck does not come out of its step, and is replaced."""
        fault = pb.Fault(
            kind=FaultKind.COMMUNICATION,
            step=rank.health.step,
            message=f"{self._describe_stall(limit)}: all ranks wait in the same collective, so a link may have stalled",
            details=rank.probe_result.stack,
            culprit_unknown=True,
        )
        return Symptom(rank, fault, seen_from_outside=True)

    def _symptom(self, rank: Rank, ranks: Collection[Rank], limit: HangLimit) -> Symptom:
        message = f"{self._describe_stall(limit)}: {_whereabouts(rank)}"
        if len(ranks) > 1 and not (_is_frozen(rank) or any(_waits(other) for other in ranks if other is not rank)):
            message += "; no other rank is waiting, so all may be stuck"
        fault = pb.Fault(
            kind=FaultKind.HANG,
            step=rank.health.step,
            message=message,
            details=rank.probe_result.stack,
            hint="if this work is meant to take long, put it in job.phase(name, timeout=...)",
            sticky=True,
        )
        return Symptom(rank, fault, seen_from_outside=True)


def reports_waiting(health: pb.Health) -> bool:
    if health.phase in (pb.LOAD, pb.STEP, pb.UPDATE, pb.TAIL, pb.WORK):
        return health.waiting_in not in (0, IN_ERROR_HANDLER)
    return health.phase in (pb.VOTE, pb.PAUSED)


def _length(limit: HangLimit) -> float:
    return limit.seconds or math.inf


def _activity(ranks: Collection[Rank]) -> _Activity:
    phases = {rank.health.phase for rank in ranks}
    if phases == {pb.PAUSED}:
        return _Activity.STEP if _any_silent_for(ranks, SILENCE_SECONDS) else _Activity.PAUSE
    if any(rank.health.declared_timeout for rank in ranks):
        return _Activity.DECLARED_PHASE
    steps = min(rank.health.warm_steps for rank in ranks)
    if phases & {pb.SETUP, pb.RECOVERY} or steps < 0:
        return _Activity.SETUP
    if pb.SAVING in phases:
        return _Activity.SAVE
    if steps >= _STEPS_TO_LEARN:
        return _Activity.STEP
    return _Activity.EARLY_STEP if steps else _Activity.FIRST_STEP


def _whereabouts(rank: Rank) -> str:
    where = f"it is {rank.probe_result.place or 'at an unknown place'}"
    if rank.health.waiting_in == IN_ERROR_HANDLER:
        return f"{where}, handling an exception that has ended its loop"
    if not rank.probe_result.stopped:
        if rank.frozen:
            return f"{where}, and holds the GIL"
        if _waits(rank):
            return f"{where}, and has not joined the collective that the others wait in"
    return f"{where}, loading a batch" if rank.health.phase == pb.LOAD else where


def _any_silent_for(ranks: Collection[Rank], seconds: float) -> bool:
    return any(rank.seconds_without_heartbeat > seconds for rank in ranks)


def _commit_index(ranks: Collection[Rank]) -> int:
    return min(rank.health.commit_index for rank in ranks)


def _wait_in_the_same_collective(ranks: Collection[Rank]) -> bool:
    places = {(rank.health.commit_index, rank.health.phase, rank.health.waiting_in) for rank in ranks}
    (_, phase, waiting_in), *others = places
    return len(ranks) > 1 and not others and phase in (pb.STEP, pb.WORK) and waiting_in > 0


def _is_frozen(rank: Rank) -> bool:
    return rank.probe_result.stopped or rank.frozen


def _waits(rank: Rank) -> bool:
    # A stack cannot show that a jitted call waits, but the rank itself can tell.
    return rank.probe_result.in_collective or rank.probe_result.joining or reports_waiting(rank.health)
