"""Whether and how the job recovers from a fault, given the modes and the retry budget."""

import enum
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from rankguard.faults.kinds import FaultKind, OnRepeat, traits_of
from rankguard.faults.phrases import error_signature
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.detect.root_cause import Symptom

DEFAULT_MAX_RESTARTS = 3
_STEPS_IN_A_ROW = 3
_ERRORS_IN_ALL = 5
_SAVED_ENTRIES = 64  # in the controller state, of each table that grows with the job's age


class Remedy(enum.Enum):
    IN_PLACE = enum.auto()  # every process lives on
    REPLACE = enum.auto()  # the culprit gets a new process
    RESTART_ALL = enum.auto()
    ROLL_BACK = enum.auto()  # to a snapshot or a checkpoint
    SKIP = enum.auto()  # the step's batch


@dataclass(frozen=True)
class GiveUp:
    reason: str
    resumable: bool = False  # nothing is wrong with the job itself


def remedy_for(symptom: Symptom, modes: Collection[str]) -> Remedy | GiveUp:
    fault = symptom.fault
    if fault.final:
        reason = symptom.why_final or "trying again cannot fix this error"
        return GiveUp(reason, resumable=fault.kind == FaultKind.DEVICE)  # without that device, the job can go on
    mode = "ARF" if symptom.dead else traits_of(fault.kind).mode
    if mode is None or mode in modes:
        return Remedy.REPLACE if symptom.needs_new_process else Remedy.IN_PLACE
    if fault.kind == FaultKind.DEVICE and "ARF" in modes:
        return Remedy.REPLACE
    if "RSC" in modes and fault.kind != FaultKind.RESULT:
        return Remedy.RESTART_ALL
    return GiveUp(f"recovery from this fault needs mode {mode}, which is off", resumable=fault.kind != FaultKind.RESULT)


class RetryBudget:
    """Counts recoveries since the job last passed its highest commit index, and notices faults that come back."""

    def __init__(self) -> None:
        self.highest_commit = 0
        self.skipped_steps: list[int] = []
        self._spent = 0
        self._tries: dict[str, set[int]] = {}  # by kind of fault: which of those recoveries it had a part in
        self._failures: set[tuple[str, int, int]] = set()  # error signature, step and commit index
        self._unretried: dict[str, list[int]] = {}  # by error signature: the steps, if that code is not run again
        self._bad_results: Counter[int] = Counter()  # by step
        self._good_commit = 0  # of the newest good snapshot
        self._bad_state_after: int | None = None  # that commit index, at the last roll-back for bad state

    def note_commit(self, commit_index: int) -> None:
        if commit_index > self.highest_commit:
            self.highest_commit = commit_index
            self._spent = 0
            self._failures.clear()
            self._tries.clear()

    def spend(self, limit: int) -> GiveUp | None:
        self._spent += 1
        return GiveUp(f"no retry is left (--max_restarts is {limit})") if self._spent > limit else None

    def write(self, counters: pb.Counters) -> None:
        counters.highest_commit = self.highest_commit
        counters.spent = self._spent
        counters.skipped_steps[:] = self.skipped_steps
        unretried = sorted(self._unretried.items(), key=lambda item: item[1][-1])[-_SAVED_ENTRIES:]
        repeats = pb.RepeatedFaults(
            tries={kind: pb.RepeatedFaults.Numbers(numbers=sorted(tries)) for kind, tries in self._tries.items()},
            failures=[
                pb.RepeatedFaults.Failure(signature=text, step=step, commit_index=commit_index)
                for text, step, commit_index in sorted(self._failures)
            ],
            unretried={text: pb.RepeatedFaults.Numbers(numbers=steps[-_ERRORS_IN_ALL:]) for text, steps in unretried},
            bad_results=dict(sorted(self._bad_results.items())[-_SAVED_ENTRIES:]),
            good_commit=self._good_commit,
            bad_state_after=self._bad_state_after,
        )
        counters.repeats.CopyFrom(repeats)

    def read(self, counters: pb.Counters) -> None:
        self.highest_commit = counters.highest_commit
        self._spent = counters.spent
        self.skipped_steps = list(counters.skipped_steps)
        repeats = counters.repeats
        self._tries = {kind: set(tries.numbers) for kind, tries in repeats.tries.items()}
        self._failures = {(failure.signature, failure.step, failure.commit_index) for failure in repeats.failures}
        self._unretried = {text: list(steps.numbers) for text, steps in repeats.unretried.items()}
        self._bad_results = Counter(dict(repeats.bad_results))
        self._good_commit = repeats.good_commit
        self._bad_state_after = repeats.bad_state_after if repeats.HasField("bad_state_after") else None

    @property
    def lacks_good_snapshot(self) -> bool:
        """Since the last roll-back for bad state."""
        return self._bad_state_after == self._good_commit

    def note_good_snapshot(self, commit_index: int) -> None:
        self._good_commit = max(self._good_commit, commit_index)

    def escalate(self, symptom: Symptom, remedy: Remedy, spec: pb.JobSpec, limit: int) -> Remedy | GiveUp:
        """What a fault calls for, given those before it."""
        if reason := self._check_repeat(symptom):
            return reason
        on_repeat = traits_of(symptom.fault.kind).on_repeat
        if on_repeat is OnRepeat.ROLL_BACK and remedy is Remedy.IN_PLACE:
            return self._after_bad_result(symptom, spec.max_skipped_batches)
        tries = self._tries.setdefault(symptom.fault.kind, set())
        tries.add(self._spent)
        last_try = self._spent == limit and on_repeat is OnRepeat.RESTART_ALL and len(tries) >= max(limit, 2)
        return Remedy.RESTART_ALL if last_try and "RSC" in spec.modes else remedy

    def _after_bad_result(self, symptom: Symptom, max_skipped: int) -> Remedy | GiveUp:
        """Redo the step, then roll back, then skip the batch or stop."""
        if symptom.fault.bad_state:
            if self.lacks_good_snapshot:
                return GiveUp("the state went bad again after a roll-back")
            self._bad_state_after = self._good_commit
            return Remedy.ROLL_BACK
        step = symptom.fault.step
        self._bad_results[step] += 1
        remedies = [Remedy.IN_PLACE, Remedy.ROLL_BACK]
        if len(self.skipped_steps) < max_skipped and symptom.rank.health.before_update:
            remedies.append(Remedy.SKIP)
        if self._bad_results[step] > len(remedies):
            return GiveUp("the bad result came back after a redo and a roll-back")
        return remedies[self._bad_results[step] - 1]

    def _check_repeat(self, symptom: Symptom) -> GiveUp | None:
        fault = symptom.fault
        health = symptom.rank.health
        on_repeat = traits_of(fault.kind).on_repeat
        if on_repeat not in (OnRepeat.GIVE_UP, OnRepeat.ROLL_BACK) or fault.bad_state:
            return None
        signature = error_signature(fault)
        if (signature, fault.step, health.commit_index) in self._failures and on_repeat is OnRepeat.GIVE_UP:
            where = "at the same step" if health.commit_index else "before any loop"
            return GiveUp(f"the same error occurred twice {where}")
        self._failures.add((signature, fault.step, health.commit_index))
        if health.phase in (pb.UPDATE, pb.TAIL):
            # Such code is not run again, so a bug in it would cost a recovery at every step.
            steps = self._unretried.setdefault(signature, [])
            steps.append(fault.step)
            if steps[-_STEPS_IN_A_ROW:] == list(range(fault.step - _STEPS_IN_A_ROW + 1, fault.step + 1)):
                return GiveUp(f"the same error occurred in {_STEPS_IN_A_ROW} steps in a row")
            if fault.kind == FaultKind.USER and len(steps) >= _ERRORS_IN_ALL:
                return GiveUp(f"the same error occurred {len(steps)} times in code that is not retried")
        return None
