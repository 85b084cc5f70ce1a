"""Waits for gloo's threads to let go of their last tensors.

A thread needs the GIL for that, after its collective has returned. If the interpreter is ending by then, the process
aborts. If a group's destructor holds the GIL while it waits for the thread, the process freezes.
"""

import contextlib
import time
from pathlib import Path

_NAME = b"(pt_gloo_runloop"
_LONGEST_SECONDS = 5.0
_PAUSE_SECONDS = 0.001


def wait_until_idle() -> None:
    """The GIL is free while a state is read, so a thread that wants it does not show as sleeping."""
    deadline = time.monotonic() + _LONGEST_SECONDS
    while True:
        time.sleep(_PAUSE_SECONDS)
        if not _any_runs() or time.monotonic() > deadline:
            return


def _any_runs() -> bool:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            name, _, after_name = (thread / "stat").read_bytes().rpartition(b") ")
            if name.endswith(_NAME) and not after_name.startswith(b"S"):
                return True
    return False
