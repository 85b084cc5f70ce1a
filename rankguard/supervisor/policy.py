"""Whether and how a fault is mended: the modes, and the retry budget."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field

from rankguard.faults.wording import gist
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.blame import Symptom

DEFAULT_MAX_RESTARTS = 3
_MODE_FOR = {"communication": "HCCE", "device": "UCE", "exit": "ARF", "hang": "ARF", "result": "TRE"}
_ONE_RETRY = ("memory", "user", "result")
_STEPS_IN_A_ROW = 3
_STRIKES_IN_ALL = 5


class Remedy(enum.Enum):
    IN_PLACE = enum.auto()
    REPLACE = enum.auto()
    RESTART_ALL = enum.auto()


@dataclass(frozen=True)
class GiveUp:
    reason: str


def remedy_for(symptom: Symptom, modes: Collection[str]) -> Remedy | GiveUp:
    fault = symptom.fault
    if fault.final:
        return GiveUp(symptom.why_final or "trying again cannot mend this error")
    mode = "ARF" if symptom.dead else _MODE_FOR.get(fault.kind)
    if mode is None or mode in modes:
        return Remedy.REPLACE if symptom.needs_new_process else Remedy.IN_PLACE
    if fault.kind == "device" and "ARF" in modes:
        return Remedy.REPLACE
    if "RSC" in modes and fault.kind != "result":
        return Remedy.RESTART_ALL
    return GiveUp(f"recovery from this fault needs mode {mode}, which is off")


@dataclass
class Budget:
    """Counts recoveries since the job last passed its highest mark."""

    highest_mark: int = 0
    _spent: int = 0
    _failures: set[tuple[str, int, int]] = field(default_factory=set)
    _unretried: dict[str, list[int]] = field(default_factory=dict)  # the steps that each failure struck

    def note_mark(self, mark: int) -> None:
        if mark > self.highest_mark:
            self.highest_mark, self._spent = mark, 0
            self._failures.clear()

    def spend(self, limit: int) -> GiveUp | None:
        self._spent += 1
        return GiveUp(f"no retry is left (--max_restarts is {limit})") if self._spent > limit else None

    def check_repeat(self, symptom: Symptom) -> GiveUp | None:
        fault, health = symptom.fault, symptom.rank.health
        if fault.kind not in _ONE_RETRY:
            return None
        failure = gist(fault)
        if (failure, fault.step, health.mark) in self._failures:
            return GiveUp("the same error struck twice at the same step")
        self._failures.add((failure, fault.step, health.mark))
        if health.phase in (pb.UPDATE, pb.TAIL):
            # Such code is not run again, so a bug in it would let the job limp on, a recovery a step.
            steps = self._unretried.setdefault(failure, [])
            steps.append(fault.step)
            if steps[-_STEPS_IN_A_ROW:] == list(range(fault.step - _STEPS_IN_A_ROW + 1, fault.step + 1)):
                return GiveUp(f"the same error struck {_STEPS_IN_A_ROW} steps in a row")
            if fault.kind == "user" and len(steps) >= _STRIKES_IN_ALL:
                return GiveUp(f"the same error struck {len(steps)} times in code that is not retried")
        return None
