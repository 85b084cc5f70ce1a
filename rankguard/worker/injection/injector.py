"""The faults that `--inject` strikes with. Each takes the path of a real one."""

import os
import signal
import threading

from rankguard.errors import ResultError
from rankguard.proto import control_pb2 as pb
from rankguard.worker.comm.agent_link import AgentLink

_ERRORS: dict[str, tuple[type[Exception], str]] = {
    "device": (RuntimeError, "UCEError: uncorrectable error in device memory"),
    "communication": (RuntimeError, "HCCEError: the link to a peer failed"),
    "memory": (MemoryError, "cannot allocate memory"),
    "result": (ResultError, "the loss is not plausible"),
    "user": (RuntimeError, "an error in the script"),
}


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
    if kind == "exit":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "hang":
        threading.Event().wait()
    error, text = _ERRORS[kind]
    raise error(f"{text} (injected)")
