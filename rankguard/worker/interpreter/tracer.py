"""A trace function that is set for a stretch of the script, and follows chosen frames instruction by instruction."""

import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from rankguard.worker.interpreter.flow import flow_of


class Tracer:
    """It slows all Python code of the thread, so it is never on during a step. An earlier tracer is put back."""

    def __init__(
        self,
        frames: Iterable[FrameType],
        on_instruction: Callable[[FrameType, int], None],
        on_call: Callable[[FrameType], bool] = lambda _: False,
        on_line: Callable[[FrameType, int], None] | None = None,
    ) -> None:
        """Starts with `frames`, which are on the stack. `on_call` returns whether to follow a new frame too."""
        self._on_instruction = on_instruction
        self._on_call = on_call
        self._on_line = on_line
        self._earlier = sys.gettrace()
        self._earlier_by_frame: dict[FrameType, tuple[Any, bool, bool]] = {}
        self._pid = os.getpid()
        self._last = (0, 0)
        sys._getframe().f_trace_opcodes = True  # 3.12 traces instructions only if a frame has asked for it before
        sys.settrace(self._trace_call)
        sys._getframe().f_trace_opcodes = False
        for frame in frames:
            self._follow(frame)

    def stop(self) -> None:
        if sys.gettrace() == self._trace_call:  # a debugger may have taken over
            sys.settrace(self._earlier)
        for frame, earlier in self._earlier_by_frame.items():
            if frame.f_trace == self._trace_frame:
                frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = earlier
        self._earlier_by_frame = {}

    def repeat(self, frame: FrameType, offset: int) -> None:
        """Tells of the instruction at which another tracer has started this one."""
        self._on_instruction(frame, offset)

    def _follow(self, frame: FrameType) -> None:
        self._earlier_by_frame.setdefault(frame, (frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes))
        frame.f_trace = self._trace_frame
        frame.f_trace_lines = self._on_line is not None
        frame.f_trace_opcodes = True

    def _trace_call(self, frame: FrameType, event: str, argument: object) -> None:
        if os.getpid() != self._pid:  # a loader's worker has inherited it
            self.stop()
        elif self._on_call(frame):
            self._follow(frame)

    def _trace_frame(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "line" and self._on_line:
            self._on_line(frame, flow_of(frame.f_code).instruction_at(frame.f_lasti).offset)
        elif event == "opcode":
            offset = flow_of(frame.f_code).instruction_at(frame.f_lasti).offset
            if (id(frame), offset) != self._last:  # some versions report an instruction's prefix too
                self._last = (id(frame), offset)
                self._on_instruction(frame, offset)
