"""Raises an exception in the main thread from the monitor thread, at a point where that does no harm."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from rankguard.faults.classify import PACKAGE_PATH
from rankguard.worker.monitor.base import Interrupted
from rankguard.worker.system.stacks import main_frame

# A real-time signal: no script or scheduler uses it, and it wakes a sleeping thread.
_SIGNAL = signal.SIGRTMIN + 7
_IMPORTING = "<frozen importlib"
# Code that an exception would leave with a lock held or a process half started, as (file, function).
_DELICATE = (
    ("/logging/__init__.py", ""),
    ("/multiprocessing/process.py", "start"),
    ("/threading.py", "start"),
    ("/dataloader.py", "__init__"),
    ("/dataloader.py", "_shutdown_workers"),
    ("", "__del__"),
)


class Interrupter:
    def __init__(self, wanted: Callable[[], bool]) -> None:
        """`wanted` is asked again in the main thread, which may have moved on since the signal was sent."""
        self._wanted = wanted
        self._main = threading.get_ident()
        self._insist = False
        signal.signal(_SIGNAL, self._handle)
        self._previous_hook = sys.unraisablehook
        sys.unraisablehook = self._hide_swallowed

    def poke(self, insist: bool) -> None:
        self._insist = insist
        signal.pthread_kill(self._main, _SIGNAL)

    def main_stack(self) -> str:
        """The script's part of it."""
        frames = traceback.extract_stack(main_frame())
        return "".join(traceback.format_list([f for f in frames if not f.filename.startswith((PACKAGE_PATH, "<"))]))

    def _handle(self, _: int, frame: FrameType | None) -> None:
        codes = [outer.f_code for outer, _ in traceback.walk_stack(frame)]
        # Our own code looks for a stop where it is safe to. In contextlib, a `with` block would lose its exit.
        if codes[0].co_filename.startswith((PACKAGE_PATH, contextlib.__file__)):
            return
        if not self._wanted() or any(code.co_filename.startswith(_IMPORTING) for code in codes):
            return
        # With an exception in flight, `finally` blocks are running, and one more would cut them short.
        delicate = sys.exception() is not None or any(
            code.co_filename.endswith(file) and function in ("", code.co_name)
            for code in codes
            for file, function in _DELICATE
        )
        if self._insist or not delicate:
            raise Interrupted

    def _hide_swallowed(self, unraisable: "sys.UnraisableHookArgs") -> None:
        if not isinstance(unraisable.exc_value, Interrupted):
            self._previous_hook(unraisable)
