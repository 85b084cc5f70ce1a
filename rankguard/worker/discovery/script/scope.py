"""The script's frames around a loop: which of their variables live across its steps, and what its code can write."""

import inspect
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType

from rankguard.worker.discovery.values.variables import FrameVariables
from rankguard.worker.interpreter.bytecode import Loop, Uses, flow_of, live_at, uses_after, uses_in_loop, uses_of


def frame_prefixes(frames: Sequence[FrameType]) -> list[str]:
    """The prefix of each frame's paths. A function that is on the stack twice gets a number."""
    prefixes: list[str] = []
    for frame in frames:
        name = frame.f_code.co_name
        prefix = f"{name}:" if prefixes else ""
        prefixes.append(f"{name} {len(prefixes)}:" if prefix in prefixes else prefix)
    return prefixes


def has_variables(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


class Scope:
    """It is made as a loop starts, while the frames are on the stack."""

    def __init__(self, frames: Sequence[FrameType]) -> None:
        self.in_loop = Uses()  # of the loop's own code, without what that calls
        self._heads: dict[CodeType, int | None] = {}
        for frame in reversed(frames):
            loop = _innermost_loop(frame)
            self._heads[frame.f_code] = loop.head if loop else None
            self.in_loop |= uses_in_loop(frame.f_code, loop) if loop else uses_of(frame.f_code)
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # else it only hands the steps on
                break

    def after(self, frames: Iterable[FrameType]) -> Uses:
        """What these frames, innermost first, can do from where they stand until the loop's next step."""
        uses = Uses()
        for frame in frames:
            code = frame.f_code
            head = self._heads.get(code)
            if flow_of(code).instruction_at(frame.f_lasti).offset != head:  # there, it waits for job.every work
                uses |= uses_after(code, frame.f_lasti, head)
            if code in self._heads:
                break
        return uses


def live_variables(frame: FrameType, outer: Sequence[FrameVariables]) -> list[str]:
    """Less the free variables that are watched in the frame that they belong to."""
    code = frame.f_code
    live = live_at(code, frame.f_lasti)
    return sorted(name for name in live if not (name in code.co_freevars and is_watched_cell(code, name, outer)))


def is_watched_cell(code: CodeType, name: str, frames: Iterable[FrameVariables]) -> bool:
    """Whether a free variable of this code is a variable of one of the frames."""
    return any(
        name in frame.names
        and name in frame.code.co_cellvars + frame.code.co_freevars
        and code.co_qualname.startswith(f"{frame.code.co_qualname}.<locals>.")
        for frame in frames
    )


def _innermost_loop(frame: FrameType) -> Loop | None:
    loops = flow_of(frame.f_code).loops_around(frame.f_lasti)
    return loops[-1] if loops else None
