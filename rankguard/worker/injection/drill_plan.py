"""The faults that `rankguard drill` has planned for this rank, and when each is due."""

import os
import time
from collections import deque
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from rankguard.faults.drill_faults import DrillFault
from rankguard.proto import control_pb2 as pb
from rankguard.proto.drill_folder import DRILL_VARIABLE, DrillFolder, InjectedFault, PlannedFault
from rankguard.proto.enum_names import PHASE_NAMES, STAGE_NAMES
from rankguard.proto.status_page import StatusPage

_STALLS = (DrillFault.FREEZE, DrillFault.HANG, DrillFault.GIL)
_WARM_STEPS = 1  # a stall in a first step would be left to that step's long limit


class DrillPlan:
    def __init__(self, folder: DrillFolder, rank: int, page: StatusPage) -> None:
        self.folder = folder
        self._page = page
        self._left = deque(  # each with its index in the plan of all ranks
            (index, fault)
            for index, fault in enumerate(folder.plan())
            if fault.rank == rank and not folder.injection(index)
        )

    @classmethod
    def load(cls, rank: int, page: StatusPage) -> "DrillPlan | None":
        """None unless the job is a drill."""
        path = os.environ.get(DRILL_VARIABLE)
        return cls(DrillFolder(Path(path)), rank, page) if path else None

    def due(self, kinds: Container[str]) -> PlannedFault | None:
        """The next fault, if it is of one of these kinds and may occur in this step."""
        if not self._left:
            return None
        index, fault = self._left[0]
        page = self._page
        if fault.kind not in kinds or fault.stage or page.step < fault.step:
            return None
        if fault.kind in _STALLS and page.warm_steps < _WARM_STEPS:
            return None
        last = self.folder.injection(index - 1)
        has_recovered = last and page.generation > last.generation and page.step > last.step
        return fault if has_recovered or index == 0 else None

    def is_due_after(self, stage: pb.Stage) -> bool:
        if not self._left:
            return False
        index, fault = self._left[0]
        return fault.stage == STAGE_NAMES[stage] and self.folder.injection(index - 1) is not None

    def postpone_stall(self) -> bool:
        """A stall outside a step would be left to a long limit, so it is tried again, earlier in the next step."""
        index, fault = self._left[0]
        if fault.kind not in _STALLS or (self._page.phase == pb.STEP and not self._page.declared_timeout):
            return False
        self._left[0] = (index, replace(fault, delay=fault.delay / 4))
        return True

    def take(self) -> str:
        """Records the next fault as injected, and returns its kind."""
        index, fault = self._left.popleft()
        page = self._page
        if fault.stage:  # a recovery has the number of the generation that it forms
            generation = page.generation - 1
            moment = f"recovery ({fault.stage.replace('_', ' ')})"
        else:
            generation = page.generation
            moment = PHASE_NAMES[page.phase]
        self.folder.record_injection(index, InjectedFault(time.time(), page.step, generation, moment))
        return fault.kind
