"""The agent's end of the process that calls NVML."""

import asyncio
import contextlib
import ctypes
import json
import socket
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rankguard.common.syscalls import spawn
from rankguard.launcher.system.processes import ProcessTree

_LINE_BYTES = 1 << 20


def has_nvml() -> bool:
    """Loading the library does not call the driver."""
    with contextlib.suppress(OSError):
        return bool(ctypes.CDLL("libnvidia-ml.so.1"))
    return False


@dataclass(frozen=True)
class GpuFindings:
    """The first two have an entry for each GPU that the job uses, in CUDA's order."""

    names: list[str]
    problems: list[str]  # empty for a healthy one
    notes: list[str]


class NvmlClient:
    def __init__(
        self, wanted: Mapping[str, object], environment: Mapping[str, str], process_tree: ProcessTree, log: int
    ) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "rankguard.launcher.health.nvml_process", json.dumps(wanted)]
            self._child = process_tree.adopt(spawn(command, environment, {0: theirs.fileno(), 1: log, 2: log}))
        self._answers: asyncio.Queue[GpuFindings | None] = asyncio.Queue()

    async def listen(self, on_xids: Callable[[list[tuple[int, int]]], None]) -> None:
        """Passes on Xids, each after its GPU's position. It lasts as long as the process, and the reverse."""
        reader, writer = await asyncio.open_unix_connection(sock=self._link, limit=_LINE_BYTES)
        try:
            with contextlib.suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    if "xids" in (message := json.loads(line)):
                        on_xids(message["xids"])
                    else:
                        self._answers.put_nowait(GpuFindings(**message))
        finally:
            self._answers.put_nowait(None)
            self.kill()
            writer.close()

    async def check(self) -> GpuFindings | None:
        """One at a time. None if the process has ended."""
        with contextlib.suppress(OSError):
            self._link.send(b"?")
        return await self._answers.get()

    def kill(self) -> None:
        self._child.kill()
