"""Follows the outer loops of one attempt: where they stand, and when an iteration begins or a loop is left."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from types import CodeType, FrameType

from rankguard.worker.interpreter.bytecode import Uses, live_before, uses_after, uses_in_loop
from rankguard.worker.interpreter.outer_loops.counters import read_counters, write_counters
from rankguard.worker.interpreter.outer_loops.exits import tested_variables
from rankguard.worker.interpreter.outer_loops.loop import OuterLoop, loops_around, offset_of
from rankguard.worker.interpreter.outer_loops.position import Position, another_path
from rankguard.worker.interpreter.outer_loops.top import Top
from rankguard.worker.interpreter.tracer import Tracer


@dataclass(frozen=True)
class Exit:
    """The script leaves the innermost loop of `place`, and is about to run the instruction at `offset`."""

    top: Top
    place: list[Position]
    offset: int

    @property
    def number(self) -> int:
        return self.top.outer.exits[self.offset]

    @property
    def live(self) -> frozenset[str]:
        outer = self.top.outer
        return live_before(outer.frame.f_code, self.offset) | tested_variables(outer.frame.f_code, outer.loop)

    @property
    def assigned(self) -> frozenset[str]:
        outer = self.top.outer
        return uses_in_loop(outer.frame.f_code, outer.loop).assigned


class OuterLoops:
    """`place` says where they stand, outermost first."""

    def __init__(self, script_frames: Callable[[], list[FrameType]]) -> None:
        self.place: list[Position] = []
        self.tops: list[Top] = []  # of the same loops, as of the job's last loop
        self.script_frames = script_frames
        self.open: list[OuterLoop] = []  # the loops of `place`
        self._site: list[int] = []  # where each frame stood at the job's last loop
        self._has_seen_iteration = False
        self.need_tracing = False  # if not, the job's next loop tells as much as the start of its iteration would
        self.tracer: Tracer | None = None  # only one is on at a time

    def locate(self, index: int, on_iteration: Callable[[], None]) -> None:
        """The job's loop of this index starts. `on_iteration` is called if an iteration has begun unseen."""
        site = self._site
        self._look()
        loops = [top.outer for top in self.tops]
        shared = 0
        while shared < min(len(loops), len(self.open)) and loops[shared] == self.open[shared]:
            shared += 1
        del self.place[shared:]
        if shared and not self._has_seen_iteration and self._site <= site:
            self._next_iteration(shared - 1)
            on_iteration()
        self.open = loops
        self._has_seen_iteration = False
        self.place += [Position(top.outer.name, index, first_label=top.label) for top in self.tops[shared:]]
        for position, top in zip(self.place, self.tops, strict=True):
            position.label = position.label or top.label
            position.is_last = top.outer.is_at_last_number

    def return_to(self, place: list[Position], index: int, finished: Callable[[Position], bool]) -> None:
        """The job's loop that stood at `place` starts again. An outer loop that is `finished` gets no new rounds."""
        self._look()
        loops = [top.outer for top in self.tops]
        if [outer.name for outer in loops] != [position.loop for position in place]:
            if any(position.turn for position in place):
                raise another_path(place[-1])
            place = [Position(top.outer.name, index, 0, top.label, top.label) for top in self.tops]  # it was edited
        for position, top in zip(place, self.tops, strict=True):
            if position.turn and top.outer not in self.open:
                raise another_path(position)
            if position.is_last and finished(position) and top.outer.loop.is_for:
                top.outer.end()
        self.place = list(place)
        self.open = loops
        self._has_seen_iteration = False

    def uses_after_end(self) -> Uses:
        """Of the code that can follow the outermost loop, if that may end in this iteration."""
        uses = Uses()
        if not self.open or self.open[0].must_go_on:
            return uses
        outer = self.open[0]
        for offset in outer.exits:
            uses |= uses_in_loop(outer.frame.f_code, replace(outer.loop, body=frozenset([offset])))
            uses |= uses_after(outer.frame.f_code, offset)
        for frame in takewhile(lambda frame: frame is not outer.frame, self.script_frames()):
            uses |= uses_after(frame.f_code, frame.f_lasti)
        return uses

    def follow(
        self, on_iteration: Callable[[], None], on_call: Callable[[CodeType], None], on_exit: Callable[[Exit], bool]
    ) -> None:
        """Until `stop`: tells of each call, and of each iteration and exit if tracing is needed.

        `on_exit` returns whether it has made a record. If not, the loop's last iteration goes on until the next loop.
        """
        followed = list(self.open) if self.need_tracing else []
        depths = {(outer.frame, outer.start): depth for depth, outer in enumerate(followed)}
        exits = [outer.exits for outer in followed]

        def on_instruction(frame: FrameType, offset: int) -> None:
            for at in reversed(range(len(self.place) if followed else 0)):
                is_exit = frame is followed[at].frame and offset in exits[at]
                if is_exit and on_exit(Exit(self.tops[at], self.place[: at + 1], offset)):
                    del self.place[at:]
                    del self.open[at:]
                    self._has_seen_iteration = True
            depth = depths.get((frame, offset))
            if depth is not None and depth < len(self.place):
                self._next_iteration(depth)
                self._has_seen_iteration = True
                on_iteration()

        def follows(frame: FrameType) -> bool:
            on_call(frame.f_code)
            return False

        self.stop()
        self.tracer = Tracer([outer.frame for outer in followed], on_instruction, follows)

    def counters(self) -> dict[str, object]:
        """As an iteration begins. If that was not seen, its top is plain, and builds on none."""
        if not self._has_seen_iteration:
            return {}
        top = self.tops[len(self.place) - 1]
        return read_counters(top.outer.frame, top.uses.assigned)

    def set_counters(self, counters: dict[str, object]) -> None:
        """On arrival."""
        write_counters(self.open[-1].frame, counters)

    def stop(self) -> None:
        if self.tracer:
            self.tracer.stop()
            self.tracer = None

    def close(self) -> None:
        """Lets go of the script's frames."""
        self.stop()
        self.open = []
        self.tops = []

    def _look(self) -> None:
        self.stop()
        frames = self.script_frames()
        self.tops = [Top(outer, frames) for outer in loops_around(frames)]
        self.need_tracing = len(self.tops) > 1 or any(not top.is_plain or top.can_be_bypassed for top in self.tops)
        self._site = list(map(offset_of, frames))

    def _next_iteration(self, depth: int) -> None:
        last = self.place[depth]
        self.place[depth:] = [Position(last.loop, last.first_index, last.turn + 1, last.first_label)]
        del self.open[depth + 1 :]
