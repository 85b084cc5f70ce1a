"""Causes the faults of `--inject` and of `rankguard drill`. Each takes the path of a real one."""

import ctypes
import os
import resource
import signal
import threading
from collections.abc import Callable, Iterable

from rankguard.faults.drill_faults import REPORTED_AS, DrillFault
from rankguard.faults.kinds import FaultKind, traits_of
from rankguard.proto import control_pb2 as pb
from rankguard.worker.injection.drill_plan import DrillPlan
from rankguard.worker.injection.drill_state import flip_bit
from rankguard.worker.protected.items import Protected

_AT_ANY_MOMENT = (DrillFault.KILL, DrillFault.SEGFAULT, DrillFault.FREEZE, DrillFault.GIL)
_AT_STEP_START = (*_AT_ANY_MOMENT, DrillFault.HANG)
_BEFORE_UPDATE = (DrillFault.DEVICE, DrillFault.LINK, DrillFault.NAN)
_SHORTEST_DELAY = 0.001


class FaultInjector:
    """The main thread calls it at each point where a fault can be injected. By default it has none to inject."""

    def __init__(
        self,
        injections: Iterable[pb.Injection] = (),
        tell_agent: Callable[[pb.Injection], None] = lambda injection: None,
        drill: DrillPlan | None = None,
    ) -> None:
        self.drill = drill
        self._injections = list(injections)
        self._tell_agent = tell_agent
        self._timer: threading.Timer | None = None

    def step_begins(self, step: int) -> None:
        for injection in self._injections:
            if injection.step == step:
                self._injections.remove(injection)
                self._tell_agent(injection)  # so that a replacement does not inject it again
                _cause(injection.kind)
        if self._timer:
            self._timer.join()  # or a job with quick steps might end first
            self._timer = None
        if self.drill and (fault := self.drill.due(_AT_STEP_START)):
            if fault.kind in _AT_ANY_MOMENT and fault.delay > _SHORTEST_DELAY:
                self._timer = threading.Timer(fault.delay, _cause_delayed, [self.drill])
                self._timer.start()
            else:
                _cause(self.drill.take())

    def before_update(self) -> bool:
        """Returns whether the step's first value is to count as NaN."""
        if self.drill and not self._timer and self.drill.due(_BEFORE_UPDATE):
            kind = self.drill.take()
            if kind == DrillFault.NAN:
                return True
            _cause(kind)
        return False

    def after_update(self, protected: Protected) -> None:
        if self.drill and not self._timer and self.drill.due([DrillFault.FLIP]):
            flip_bit(protected, before_write=self.drill.take)

    def stage_done(self, stage: pb.Stage) -> None:
        if self.drill and self.drill.is_due_after(stage):
            _cause(self.drill.take())


def _cause_delayed(drill: DrillPlan) -> None:
    if not drill.postpone_stall():
        _cause(drill.take())


def _cause(kind: str) -> None:
    """`kind` is a FaultKind or a DrillFault."""
    match kind:
        case FaultKind.EXIT | DrillFault.KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        case FaultKind.HANG:
            threading.Event().wait()
        case DrillFault.FREEZE:
            os.kill(os.getpid(), signal.SIGSTOP)
        case DrillFault.SEGFAULT:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        case DrillFault.GIL:
            while True:
                ctypes.PyDLL(None).pause()  # a PyDLL's calls keep the GIL
        case _:
            injected_error = traits_of(REPORTED_AS.get(kind, kind)).injected_error
            assert injected_error, f"a {kind} fault cannot be injected"
            error, text = injected_error
            raise error(f"{text} (injected)")
