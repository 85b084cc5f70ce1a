"""Which faults strike, where and when. The same seed and the same job give the same plan."""

import random
from collections.abc import Sequence

from rankguard.faults.drill_faults import DrillFault
from rankguard.proto.drill_folder import PlannedFault

STEPS_FOR_A_FAULT = 3  # one to strike in, one to get past it, and one to be warm again
_LAST_STEPS_SPARED = 2
_IN_RECOVERIES = (DrillFault.KILL, DrillFault.SEGFAULT, DrillFault.DEVICE)
_STAGES = ("stop", "rebuild_group", "repair", "resume")
_SHARE_IN_RECOVERIES = 0.2


def room_for(steps: int) -> int:
    """How many faults fit into a job."""
    return max(steps - 1 - _LAST_STEPS_SPARED, 0) // STEPS_FOR_A_FAULT


def plan_faults(
    seed: int, count: int, kinds: Sequence[str], ranks: int, steps: int, step_seconds: float
) -> list[PlannedFault]:
    """Every kind comes once before any comes again. A kind that is listed twice comes twice as often."""
    chance = random.Random(seed)
    second_kinds = [kind for kind in kinds if kind in _IN_RECOVERIES]
    seconds = min(round(count * _SHARE_IN_RECOVERIES), max(count - len(set(kinds)), 0)) if second_kinds else 0
    firsts, plan, deck = count - seconds, list[PlannedFault](), list[str]()
    followed = set(chance.sample(range(firsts), seconds))
    stretch = (steps - 1 - _LAST_STEPS_SPARED) / firsts
    for index in range(firsts):
        deck = deck or chance.sample(kinds, len(kinds))
        step = 1 + int(index * stretch + chance.random() * max(stretch - STEPS_FOR_A_FAULT, 0))
        plan.append(first := PlannedFault(deck.pop(), chance.randrange(ranks), step, chance.random() * step_seconds))
        if index in followed:
            others, kind = [rank for rank in range(ranks) if rank != first.rank], chance.choice(second_kinds)
            stage = chance.choice(_STAGES if others and kind != DrillFault.DEVICE else _STAGES[1:])
            plan.append(PlannedFault(kind, chance.choice(others or [first.rank]), step, stage=stage))
    return plan
