"""The faults that `--inject` strikes with. Each takes the path of a real one."""

import os
import signal

from rankguard.errors import ResultError

_ERRORS: dict[str, tuple[type[Exception], str]] = {
    "device": (RuntimeError, "UCEError: uncorrectable error in device memory"),
    "communication": (RuntimeError, "HCCEError: the link to a peer failed"),
    "memory": (MemoryError, "cannot allocate memory"),
    "result": (ResultError, "the loss is not plausible"),
    "user": (RuntimeError, "an error in the script"),
}


def strike(kind: str) -> None:
    if kind == "exit":
        os.kill(os.getpid(), signal.SIGKILL)
    error, text = _ERRORS[kind]
    raise error(f"{text} (injected)")
