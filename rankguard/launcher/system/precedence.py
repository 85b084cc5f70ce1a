"""Puts a process behind the others for CPU time and for memory, in ways that need no privilege to undo."""

import asyncio
import contextlib
from pathlib import Path

# A thread's own nice value could not be lowered again. That of its session's autogroup can, down to 0.
_NICE = 3  # half the weight of a rank
FIRST_TO_BE_KILLED = 1000
_RETRY_SECONDS = 0.02


class LowPrecedence:
    """For a process that leads a session. What the kernel lacks or refuses is left out."""

    def __init__(self, pid: int) -> None:
        self._autogroup = Path(f"/proc/{pid}/autogroup")
        self._oom_score = Path(f"/proc/{pid}/oom_score_adj")
        self._earlier_score = ""
        self._nice = _NICE
        self._set_nice()
        with contextlib.suppress(OSError):
            self._earlier_score = self._oom_score.read_text()
            self._oom_score.write_text(str(FIRST_TO_BE_KILLED))

    def undo(self) -> None:
        self._nice = 0
        self._set_nice()
        with contextlib.suppress(OSError):
            self._oom_score.write_text(self._earlier_score)

    def _set_nice(self) -> None:
        try:
            self._autogroup.write_text(str(self._nice))
        except BlockingIOError:  # the whole host gets ten changes a second
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._set_nice)
        except OSError:
            pass
