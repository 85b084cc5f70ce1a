"""Moves a later attempt past the iterations and the outer loops that are finished."""

from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType

from rankguard.worker.interpreter.bytecode import Loop, flow_of
from rankguard.worker.interpreter.frames import jump, set_loop_iterator
from rankguard.worker.interpreter.outer_loops.exits import jump_lines
from rankguard.worker.interpreter.outer_loops.loop import OuterLoop, loops_around
from rankguard.worker.interpreter.outer_loops.position import Position, advance
from rankguard.worker.interpreter.outer_loops.tracking import OuterLoops
from rankguard.worker.interpreter.tracer import Tracer

_Event = Callable[[OuterLoop, int], None]  # it is given the offset of the instruction that is about to run


class Skipper:
    def __init__(self, loops: OuterLoops) -> None:
        self._loops = loops

    def skip_to(self, place: list[Position], before_loop: Callable[[], None], on_arrival: Callable[[], None]) -> None:
        """Lets the script run to the innermost loop of `place`, and leaves out that loop's iterations up to there."""

        def on_instruction(outer: OuterLoop, offset: int) -> None:
            if offset not in (outer.loop.head, outer.start) or not (loops := self._loops_leading_to(outer, place)):
                return
            if not (outer.loop.is_for and offset == outer.loop.head):
                self._arrive(place, loops, on_arrival)
            elif not self._is_empty_call(outer):
                done = self._loops.place[len(place) - 1].turn if outer in self._loops.open else None
                advance(outer.iterator, place[-1], done)

        self._await_loop(place[-1], before_loop, on_instruction)

    def skip_past(
        self, place: list[Position], exit_number: int, before_loop: Callable[[], None], on_arrival: Callable[[], None]
    ) -> None:
        """Like `skip_to`, but leaves out all iterations, and takes that one of the loop's `exits`."""
        has_begun = False

        def line_of_exit(outer: OuterLoop) -> int | None:
            return dict(enumerate(jump_lines(outer.frame.f_code, outer.loop), start=1)).get(exit_number)

        def leave(outer: OuterLoop, how: Callable[[], None] = lambda: None) -> None:
            if loops := self._loops_leading_to(outer, place):
                how()
                self._arrive(place[:-1], loops[:-1], on_arrival)

        def on_instruction(outer: OuterLoop, offset: int) -> None:
            nonlocal has_begun
            if offset in outer.exits and outer in self._loops.open:  # its last iteration has had to run
                leave(outer)
            elif offset == outer.loop.head and not self._is_empty_call(outer):
                has_begun = True
                if outer.loop.is_for and not line_of_exit(outer):
                    leave(outer, outer.end)

        def on_line(outer: OuterLoop, offset: int) -> None:
            loop = outer.loop
            is_at_test = flow_of(outer.frame.f_code).line_at(offset) == loop.line
            is_in_body = offset in loop.body and not is_at_test and (has_begun or offset == loop.head)
            line = line_of_exit(outer)
            if line and is_in_body:
                leave(outer, partial(jump, outer.frame, line))
            elif not line and is_at_test and not loop.is_for:
                leave(outer)

        self._await_loop(place[-1], before_loop, on_instruction, on_line)

    def skip_rest(self, depth: int, then: Callable[[], None]) -> None:
        """Leaves out the rest of the iteration at this depth, as `continue` would. `then` is called at its end.

        A frame can only jump to the start of a line, so the loop starts again, and gets its iterator back.
        """
        outer = self._loops.open[depth]
        loop = outer.loop
        flow = flow_of(outer.frame.f_code)
        iterator = outer.iterator
        has_jumped = False

        def on_line(frame: FrameType, offset: int) -> None:
            nonlocal has_jumped
            # A jump would leave a `with` or a `try` without ending it.
            is_in_block = any(table.get(offset) != table.get(loop.head) for table in (flow.depths, flow.handlers))
            if not (has_jumped or is_in_block or flow.line_at(offset) == loop.line):
                has_jumped = True
                jump(frame, loop.line)

        def on_instruction(frame: FrameType, offset: int) -> None:
            if offset == loop.head or offset in outer.exits or (has_jumped and not loop.is_for):
                if offset == loop.head and loop.is_for:
                    set_loop_iterator(frame, loop, iterator)
                self._loops.stop()
                then()
                if self._loops.tracer:
                    self._loops.tracer.repeat(frame, offset)

        self._loops.stop()
        self._loops.tracer = Tracer([outer.frame], on_instruction, on_line=on_line)

    def _await_loop(
        self, wanted: Position, before_loop: Callable[[], None], on_instruction: _Event, on_line: _Event | None = None
    ) -> None:
        """Traces each function that has the wanted loop."""
        function = wanted.loop.partition(":")[0]
        found: dict[CodeType, Loop | None] = {}

        def tell(event: _Event, frame: FrameType, offset: int) -> None:
            flow = flow_of(frame.f_code)
            if frame.f_code not in found:
                named = (loop for loop in flow.loops if OuterLoop(frame, loop).name == wanted.loop)
                found[frame.f_code] = next(named, None)
            if not (loop := found[frame.f_code]):
                return
            outer = OuterLoop(frame, loop)
            if offset <= loop.head and flow.line_at(offset) == loop.line and outer not in self._loops.open:
                before_loop()
            event(outer, offset)

        def follows(frame: FrameType) -> bool:
            return frame.f_code.co_name == function

        self._loops.stop()
        frames = filter(follows, self._loops.script_frames())
        self._loops.tracer = Tracer(frames, partial(tell, on_instruction), follows, on_line and partial(tell, on_line))

    def _arrive(self, place: list[Position], loops: list[OuterLoop], on_arrival: Callable[[], None]) -> None:
        self._loops.stop()
        self._loops.place = list(place)
        self._loops.open = loops
        on_arrival()

    def _is_empty_call(self, outer: OuterLoop) -> bool:
        """As in `fit(epochs=0)`, which has left no record."""
        is_in_helper = outer.frame is not self._loops.script_frames()[0]
        return is_in_helper and outer.loop.is_for and outer not in self._loops.open and not outer.has_items()

    def _loops_leading_to(self, outer: OuterLoop, place: list[Position]) -> list[OuterLoop]:
        """Empty unless `outer` is in the run that `place` means, and not in an earlier one."""
        loops = [*(other for other in loops_around(self._loops.script_frames()) if other != outer), outer]
        if [other.name for other in loops] != [position.loop for position in place]:
            return []
        for other, current, wanted in zip(self._loops.open, self._loops.place, place, strict=False):
            is_elsewhere = current.first_index != wanted.first_index or (other != outer and current.turn != wanted.turn)
            if other in loops and is_elsewhere:
                return []
        return loops
