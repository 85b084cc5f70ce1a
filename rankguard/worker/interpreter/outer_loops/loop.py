"""One of the script's own loops, in a frame that is running it."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from types import FrameType
from typing import Any

from rankguard.worker.interpreter.bytecode import Loop, flow_of
from rankguard.worker.interpreter.frames import loop_iterator, set_loop_iterator
from rankguard.worker.interpreter.outer_loops.exits import can_restart, exits_of, jump_lines, ways_out
from rankguard.worker.interpreter.outer_loops.position import RANGE_ITERATOR


@dataclass(frozen=True)
class OuterLoop:
    frame: FrameType
    loop: Loop

    @property
    def name(self) -> str:
        code = self.frame.f_code
        alike = [other for other in flow_of(code).loops if other.targets == self.loop.targets]
        ordinal = sum(other.head < self.loop.head for other in alike)
        return f"{code.co_name}:{','.join(sorted(self.loop.targets))}:{ordinal}"

    @property
    def start(self) -> int:
        """The instruction that shows that another iteration has begun."""
        head = self.loop.head
        return flow_of(self.frame.f_code).normal[head][0] if self.loop.is_for else head

    @property
    def iterator(self) -> Any:
        return loop_iterator(self.frame, self.loop) if self.loop.is_for else None

    @property
    def is_at_last_number(self) -> bool:
        return type(self.iterator) is RANGE_ITERATOR and not operator.length_hint(self.iterator)

    @property
    def exits(self) -> dict[int, int]:
        """By offset, a number that outlasts most edits: 0 for the loop's own end, and from 1 up for other lines."""
        lines = [None, *jump_lines(self.frame.f_code, self.loop)]
        return {offset: lines.index(line) for offset, line in exits_of(self.frame.f_code, self.loop).items()}

    @property
    def can_restart(self) -> bool:
        return can_restart(self.frame.f_code, self.loop)

    @property
    def must_go_on(self) -> bool:
        """Whether another iteration is sure to follow this one."""
        only_ends = all(offset == self.loop.head for offset, _ in ways_out(self.frame.f_code, self.loop))
        return only_ends and type(self.iterator) is RANGE_ITERATOR and not self.is_at_last_number

    def end(self) -> None:
        """Gives a for loop no more items. Its own iterator may be endless, or do work for each."""
        set_loop_iterator(self.frame, self.loop, iter([]))

    def has_items(self) -> bool:
        if type(self.iterator) is RANGE_ITERATOR:
            return not self.is_at_last_number
        first = list(islice(self.iterator, 1))
        set_loop_iterator(self.frame, self.loop, chain(first, self.iterator))
        return bool(first)


def loops_around(frames: Sequence[FrameType]) -> list[OuterLoop]:
    """Outermost first. A for loop that waits for its next item is none: that item comes from the job's loop."""
    return [
        OuterLoop(frame, loop)
        for frame in frames
        for loop in flow_of(frame.f_code).loops_around(frame.f_lasti)
        if not (loop.is_for and loop.head == offset_of(frame))
    ]


def waiting_loop(frames: Sequence[FrameType]) -> OuterLoop | None:
    """The for loop of the innermost frame, if that waits for its next item."""
    if not frames:
        return None
    frame = frames[-1]
    loops = flow_of(frame.f_code).loops_around(frame.f_lasti)
    return next((OuterLoop(frame, loop) for loop in loops if loop.is_for and loop.head == offset_of(frame)), None)


def offset_of(frame: FrameType) -> int:
    flow = flow_of(frame.f_code)
    instruction = flow.instruction_at(frame.f_lasti)
    # Once 3.11 has specialised a call, the PRECALL before it may make it.
    return flow.normal[instruction.offset][0] if instruction.opname == "PRECALL" else instruction.offset
