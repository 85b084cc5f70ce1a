"""Raises an exception in the main thread from the monitor thread, at a point where that does no harm."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from rankguard.faults.classify import PACKAGE_PATH
from rankguard.worker.monitor.stop_protocol import Interrupted

# A real-time signal: no script or scheduler uses it, and it wakes a sleeping thread.
_SIGNAL = signal.SIGRTMIN + 7
_IMPORTING = "<frozen importlib"
# Code that an exception would leave with a lock held or an object half made, as (file, function).
_UNSAFE_CODE = (
    ("/logging/__init__.py", ""),
    ("/multiprocessing/process.py", "start"),
    ("/threading.py", "start"),
    ("/dataloader.py", "__init__"),
    ("/dataloader.py", "_shutdown_workers"),
    ("/_fully_shard/_fsdp_state.py", ""),
    ("/frameworks/torch/handles.py", ""),
    ("/distributed_c10d.py", "batch_isend_irecv"),
    ("", "__del__"),
)
# Our code that only passes a call on, so that its caller decides. A wait for NCCL may end in there.
_PASSING_CODE = ("Interceptor.counting_waits.<locals>.count_and_wait",)


class Interrupter:
    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` is asked again in the main thread, which may have moved on since the signal was sent."""
        self._is_wanted = is_wanted
        self._main_thread = threading.get_ident()
        self._force = False
        signal.signal(_SIGNAL, self._handle)
        self._previous_hook = sys.unraisablehook
        sys.unraisablehook = self._hide_swallowed

    def interrupt(self, force: bool) -> None:
        """With `force`, also in `finally` blocks and in code that is unsafe to interrupt."""
        self._force = force
        signal.pthread_kill(self._main_thread, _SIGNAL)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        codes = [
            outer.f_code for outer, _ in traceback.walk_stack(frame) if outer.f_code.co_qualname not in _PASSING_CODE
        ]
        # Our own code looks for a stop where it is safe to. In contextlib, a `with` block would lose its exit.
        if codes[0].co_filename.startswith((PACKAGE_PATH, contextlib.__file__)):
            return
        if not self._is_wanted() or any(code.co_filename.startswith(_IMPORTING) for code in codes):
            return
        # With an exception in flight, `finally` blocks are running, and one more would cut them short.
        is_unsafe = sys.exception() is not None or any(
            code.co_filename.endswith(file) and function in ("", code.co_name)
            for code in codes
            for file, function in _UNSAFE_CODE
        )
        if self._force or not is_unsafe:
            raise Interrupted

    def _hide_swallowed(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if not isinstance(unraisable.exc_value, Interrupted):
            self._previous_hook(unraisable)
