"""The only process that calls NVML, since a call to a failed GPU may never return.

It answers each byte on its standard input, a socket, with a health check, and reports Xids as they come.
`nvml_client.py` is the agent's end.
"""

import json
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pynvml

from rankguard.faults.phrases import count
from rankguard.launcher.health import visible_gpus

_POLL_SECONDS = 0.1
_XIDS_AT_ONCE = 256
_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings do not name
_RESET = 1
_REBOOT = 2
_DRAIN_AND_RESET = 4
_ASKED_FOR = {_RESET: "a reset", _REBOOT: "a reboot of the host"}
# This GPU, this driver or this user cannot answer the question, which says nothing about health.
_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
)


class CannotWatch(Exception):
    """With no text if there is nothing to watch."""


@dataclass
class Gpu:
    index: int  # nvidia-smi's
    handle: Any = None
    uuid: str = ""
    model: str = ""
    error: str = ""  # why it could not be opened

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.uuid})" if self.uuid else f"GPU {self.index}"


def _all_gpus() -> Iterator[Gpu]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        gpu = Gpu(index)
        try:
            gpu.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu.uuid = pynvml.nvmlDeviceGetUUID(gpu.handle)
            gpu.model = pynvml.nvmlDeviceGetName(gpu.handle)
        except pynvml.NVMLError_NoPermission:  # a cgroup keeps it from us, so CUDA does not count it either
            continue
        except pynvml.NVMLError as error:
            gpu.error = f"cannot be opened: {error}"
        yield gpu


def _used_gpus(named: list[str] | None, limit: int | None, in_bus_order: bool, notes: list[str]) -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        gpus = list(_all_gpus())
    except pynvml.NVMLError as error:
        no_gpus = error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and named is None
        raise CannotWatch("" if no_gpus else f"NVML does not start: {error}") from None
    if any(entry.startswith("MIG-") for entry in named or ()):
        raise CannotWatch(f"{visible_gpus.VARIABLE} names MIG instances")
    by_index = named is None or any(map(str.isdecimal, named))
    if by_index and not in_bus_order and len({gpu.model for gpu in gpus if gpu.model}) > 1:
        raise CannotWatch("CUDA numbers GPUs of different models in its own way; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    if named is None:
        return gpus[:limit]
    named = named[:limit]
    used = [gpus[place] for place in visible_gpus.choose(named, [gpu.uuid for gpu in gpus])]
    if missing := named[len(used) :]:
        if not missing[0].isdecimal() and (nameless := [gpu for gpu in gpus if not gpu.uuid]):
            return used + nameless
        notes.append(
            f"{visible_gpus.VARIABLE} names {missing[0]}, which is none of this host's {count(len(gpus), 'GPU')}"
        )
    return used


def _ask(question: Callable[..., Any], *arguments: object) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in _NO_ANSWER:
            raise
        return None


def _problem_with(gpu: Gpu, notes: list[str]) -> str:
    try:
        _ask(pynvml.nvmlDeviceGetMemoryInfo, gpu.handle)
        rows = _ask(pynvml.nvmlDeviceGetRemappedRows, gpu.handle)
        fields = _ask(pynvml.nvmlDeviceGetFieldValues, gpu.handle, [_RECOVERY_ACTION])
    except pynvml.NVMLError as error:
        return f"fails its check: {error}"
    *_, pending, failed = rows or (0, 0)
    action = fields[0].value.uiVal if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS else 0
    if failed:
        return "has memory that could not be remapped"
    if action not in (0, _DRAIN_AND_RESET):
        return f"needs {_ASKED_FOR.get(action, f'recovery action {action}')}, says the driver"
    if action or pending:  # the driver has fenced the bad part off
        notes.append(f"{gpu} can be used, but should be reset after the job")
    return ""


class XidEvents:
    def __init__(self, gpus: list[Gpu], notes: list[str]) -> None:
        self._positions: dict[bytes, int] = {}  # by handle, since a lost GPU no longer tells its UUID
        self._set = None
        self._failing = False
        for position, gpu in enumerate(gpus):
            try:
                self._set = self._set or pynvml.nvmlEventSetCreate()
                if not gpu.error:
                    pynvml.nvmlDeviceRegisterEvents(gpu.handle, pynvml.nvmlEventTypeXidCriticalError, self._set)
                    self._positions[bytes(gpu.handle)] = position
            except pynvml.NVMLError as error:
                notes.append(f"{gpu} will report no Xids: {error}")

    def take(self) -> list[tuple[int, int]] | None:
        """Each Xid after its GPU's position. Empty at NVML's first error, and None with nothing to report."""
        xids = []
        failed = False
        try:
            for xid in islice(self._waiting(), _XIDS_AT_ONCE):
                xids.append(xid)
        except pynvml.NVMLError as error:
            failed = error.value != pynvml.NVML_ERROR_TIMEOUT
        is_news = xids or (failed and not self._failing)
        self._failing = failed
        return xids if is_news else None

    def _waiting(self) -> Iterator[tuple[int, int]]:
        while self._positions:
            event = pynvml.nvmlEventSetWait(self._set, 0)
            if (position := self._positions.get(bytes(event.device))) is not None:
                yield position, event.eventData


def _serve(agent: socket.socket, wanted: dict[str, Any]) -> None:
    def send(**message: object) -> None:
        agent.sendall(json.dumps(message).encode() + b"\n")

    notes: list[str] = []
    try:
        gpus = _used_gpus(**wanted, notes=notes)
    except CannotWatch as why:
        gpus = []
        notes = [f"the GPUs are not watched: {why}"] if str(why) else []
    events = XidEvents(gpus, notes)
    while True:
        if (asked := select.select([agent], [], [], _POLL_SECONDS)[0]) and not agent.recv(1):
            return
        if (xids := events.take()) is not None:  # first, so that an Xid is never later than the check after it
            send(xids=xids)
        if asked:
            problems = [gpu.error or _problem_with(gpu, notes) for gpu in gpus]
            send(names=list(map(str, gpus)), problems=problems, notes=notes)
            notes.clear()


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # a scheduler signals every process
    _serve(socket.socket(fileno=0), json.loads(sys.argv[1]))
