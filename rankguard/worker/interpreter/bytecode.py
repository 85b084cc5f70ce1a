"""What can be learnt of a function from its bytecode. Offsets are as in `frame.f_lasti`, and results are cached."""

from rankguard.worker.interpreter.flow import Flow, Loop, flow_of
from rankguard.worker.interpreter.liveness import live_at, live_before
from rankguard.worker.interpreter.uses import Uses, line_of, uses_after, uses_in_loop, uses_of

__all__ = [
    "Flow",
    "Loop",
    "Uses",
    "flow_of",
    "line_of",
    "live_at",
    "live_before",
    "uses_after",
    "uses_in_loop",
    "uses_of",
]
