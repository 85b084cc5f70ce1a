"""The host's accelerators, in the order that torch gives them to workers."""

import functools
import json
import subprocess
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Accelerators:
    kind: str = ""  # torch's device type
    count: int = 0
    pci_addresses: tuple[str, ...] = ()


@functools.cache
def find_accelerators() -> Accelerators:
    """Asks in another process, so that the launcher loads no framework and touches no device."""
    command = [sys.executable, "-P", "-m", "rankguard.worker.frameworks.torch.devices"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:  # there is no torch
        return Accelerators()
    kind, count, addresses = json.loads(done.stdout.splitlines()[-1])
    return Accelerators(kind, count, tuple(addresses))
