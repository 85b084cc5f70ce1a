"""The faults that `--inject` strikes with. Each takes the path of a real one."""

import os
import signal
import threading

from rankguard.faults.kinds import FaultKind, traits_of
from rankguard.proto import control_pb2 as pb
from rankguard.worker.comm.agent_link import AgentLink


class Injector:
    def __init__(self, injections: list[pb.Injection], link: AgentLink) -> None:
        self._injections = injections
        self._link = link

    def strike_at(self, step: int) -> None:
        for injection in self._injections:
            if injection.step == step:
                self._injections.remove(injection)
                self._link.send(injected=injection)  # so that a replacement does not strike again
                strike_with(injection.kind)


def strike_with(kind: str) -> None:
    if kind == FaultKind.EXIT:
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == FaultKind.HANG:
        threading.Event().wait()
    injected_error = traits_of(kind).injected_error
    assert injected_error, f"a {kind} fault cannot be injected"
    error, text = injected_error
    raise error(f"{text} (injected)")
