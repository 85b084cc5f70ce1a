"""Waits for gloo's threads to let go of their last tensors.

A thread needs the GIL for that, after its collective has returned. If the interpreter is ending by then, the process
aborts. If a group's destructor holds the GIL while it waits for the thread, the process freezes.
"""

import contextlib
import threading
import time
from pathlib import Path

_THREAD = b"pt_gloo_runloop"
_NAME = b"Name:\t" + _THREAD
_SLEEPING = b"State:\tS"
_LONGEST_SECONDS = 5.0
_PAUSE_SECONDS = 0.001


def wait_until_idle() -> None:
    """The GIL is free while a state is read, so a thread that wants it does not show as sleeping."""
    deadline = time.monotonic() + _LONGEST_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        # The threads are read in turn, and one may wake another in between. Two equal readings rule that out.
        switches = _switches_if_all_sleep()
        if switches is not None and switches == _switches_if_all_sleep():
            return


def wait_until_ended(destructor: threading.Thread) -> None:
    """Until that thread has ended all of gloo's threads that run collectives, or has ended itself."""
    while destructor.is_alive() and _any_runs():
        destructor.join(_PAUSE_SECONDS)


def _any_runs() -> bool:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            if (thread / "comm").read_bytes().startswith(_THREAD):
                return True
    return False


def _switches_if_all_sleep() -> list[bytes] | None:
    """Each gloo thread's counts of context switches."""
    switches = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            status = (thread / "status").read_bytes()
            if not status.startswith(_NAME):
                continue
            if _SLEEPING not in status:
                return None
            switches += [line for line in status.splitlines() if b"ctxt_switches" in line]
    return switches
