"""Which faults a drill injects, where and when. The same seed and the same job give the same plan."""

import random
from collections.abc import Sequence

from rankguard.faults.drill_faults import DrillFault
from rankguard.proto.drill_folder import PlannedFault

STEPS_FOR_A_FAULT = 3  # one for the fault, one to get past it, and one to reach the usual step time
_LAST_STEPS_SPARED = 2  # they get no fault, and neither does the first step
_KINDS_IN_RECOVERIES = (DrillFault.KILL, DrillFault.SEGFAULT, DrillFault.DEVICE)
_STAGES = ("stop", "rebuild_group", "repair", "resume")
_SHARE_IN_RECOVERIES = 0.2


def room_for(steps: int) -> int:
    """How many faults fit into a job."""
    return max(steps - 1 - _LAST_STEPS_SPARED, 0) // STEPS_FOR_A_FAULT


def plan_faults(
    seed: int, count: int, kinds: Sequence[str], ranks: int, steps: int, step_seconds: float
) -> list[PlannedFault]:
    """Every kind comes once before any comes again. A kind that is listed twice comes twice as often."""
    rng = random.Random(seed)
    recovery_kinds = [kind for kind in kinds if kind in _KINDS_IN_RECOVERIES]
    in_recoveries = 0
    if recovery_kinds:
        in_recoveries = min(round(count * _SHARE_IN_RECOVERIES), max(count - len(set(kinds)), 0))
    in_steps = count - in_recoveries
    with_second_fault = set(rng.sample(range(in_steps), in_recoveries))
    spacing = (steps - 1 - _LAST_STEPS_SPARED) / in_steps
    plan = []
    unused_kinds: list[str] = []
    for index in range(in_steps):
        unused_kinds = unused_kinds or rng.sample(kinds, len(kinds))
        step = 1 + int(index * spacing + rng.random() * max(spacing - STEPS_FOR_A_FAULT, 0))
        fault = PlannedFault(unused_kinds.pop(), rng.randrange(ranks), step, rng.random() * step_seconds)
        plan.append(fault)
        if index in with_second_fault:
            plan.append(_fault_in_recovery(rng, fault, recovery_kinds, ranks))
    return plan


def _fault_in_recovery(rng: random.Random, first: PlannedFault, kinds: Sequence[str], ranks: int) -> PlannedFault:
    others = [rank for rank in range(ranks) if rank != first.rank]
    kind = rng.choice(kinds)
    stage = rng.choice(_STAGES if others and kind != DrillFault.DEVICE else _STAGES[1:])
    return PlannedFault(kind, rng.choice(others or [first.rank]), first.step, stage=stage)
