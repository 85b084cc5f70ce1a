"""The script's own loops around a loop of the job, such as one over epochs: where they stand, and how to move them.

The top of an iteration is the code from its start to the job's loop.
"""

import copy
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, takewhile
from types import CodeType, FrameType
from typing import Any

from rankguard.errors import UsageError
from rankguard.worker.interpreter.bytecode import Loop, Uses, flow_of, live_before, uses_after, uses_in_loop
from rankguard.worker.interpreter.counters import read_counters, write_counters
from rankguard.worker.interpreter.flow import Flow, reachable
from rankguard.worker.interpreter.frames import jump, loop_iterator, read_variables, set_loop_iterator
from rankguard.worker.interpreter.loop_exits import can_restart, exits_of, jump_lines, tested_variables, ways_out
from rankguard.worker.interpreter.stack import CALL, STORE, Operation
from rankguard.worker.interpreter.tracer import Tracer

# What the top of an iteration usually calls. None of it draws random numbers, or changes a protected value.
_PLAIN_CALLS = frozenset(
    {"batches", "steps", "set_epoch", "train", "zero_grad", "print", "info", "time", "perf_counter", "monotonic"}
    | {"tqdm", "enumerate", "islice", "range", "len", "no_grad"}
)
_RANGE_ITERATOR = type(iter(range(0)))
_LEADING_ITERATIONS = 1000  # at most so many may come before the first that starts a loop of the job
_LABEL_WIDTH = 16

Iteration = tuple[str, int, int]


@dataclass
class Position:
    """One iteration of an outer loop. A label has digests of the numbers and strings in a for loop's variables."""

    loop: str  # a name that outlasts most edits of the script
    first_index: int  # of the job's first loop in this run of the outer loop
    turn: int = 0  # iterations since the one that started that loop
    first_label: list[int] = field(default_factory=list)  # of that iteration
    label: list[int] = field(default_factory=list)
    is_last: bool = False  # its range has no further number

    @property
    def iteration(self) -> Iteration:
        return self.loop, self.first_index, self.turn

    @property
    def run(self) -> tuple[str, int]:
        return self.loop, self.first_index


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
        return type(self.iterator) is _RANGE_ITERATOR and not operator.length_hint(self.iterator)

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
        return only_ends and type(self.iterator) is _RANGE_ITERATOR and not self.is_at_last_number

    def end(self) -> None:
        """Gives a for loop no more items. Its own iterator may be endless, or do work for each."""
        set_loop_iterator(self.frame, self.loop, iter([]))

    def has_items(self) -> bool:
        if type(self.iterator) is _RANGE_ITERATOR:
            return not self.is_at_last_number
        first = list(islice(self.iterator, 1))
        set_loop_iterator(self.frame, self.loop, chain(first, self.iterator))
        return bool(first)


_Event = Callable[[OuterLoop, int], None]  # it is given the offset of the instruction that is about to run


def loops_around(frames: Sequence[FrameType]) -> list[OuterLoop]:
    """Outermost first. A for loop that waits for its next item is none: that item comes from the job's loop."""
    return [
        OuterLoop(frame, loop)
        for frame in frames
        for loop in flow_of(frame.f_code).loops_around(frame.f_lasti)
        if not (loop.is_for and loop.head == _offset_of(frame))
    ]


def waiting_loop(frames: Sequence[FrameType]) -> OuterLoop | None:
    """The for loop of the innermost frame, if that waits for its next item."""
    if not frames:
        return None
    frame = frames[-1]
    loops = flow_of(frame.f_code).loops_around(frame.f_lasti)
    return next((OuterLoop(frame, loop) for loop in loops if loop.is_for and loop.head == _offset_of(frame)), None)


class Top:
    """The code of an outer loop, and of the functions that it has called, that can have led to where `frames` stand."""

    def __init__(self, outer: OuterLoop, frames: Sequence[FrameType]) -> None:
        self.outer = outer
        self.inner_frames = frames[frames.index(outer.frame) + 1 :]
        self._function = "" if outer.frame is frames[0] else outer.frame.f_code.co_name
        self._parts = [(outer.frame.f_code, _offsets_up_to(outer.frame, outer.loop.head))]
        self._parts += [(frame.f_code, _offsets_up_to(frame, 0)) for frame in self.inner_frames]

    @property
    def uses(self) -> Uses:
        uses = Uses()
        for code, offsets in self._parts:
            uses |= uses_in_loop(code, replace(self.outer.loop, body=offsets))
        return uses

    @property
    def uses_of_rest(self) -> Uses:
        """Of the other code in the loop, and in those functions."""
        loop = self.outer.loop
        uses = uses_in_loop(self.outer.frame.f_code, replace(loop, body=loop.body - self._parts[0][1]))
        for code, offsets in self._parts[1:]:
            uses |= uses_in_loop(code, replace(loop, body=frozenset(flow_of(code).instructions) - offsets))
        return uses

    @property
    def carried(self) -> dict[str, bool]:
        """The variables that it assigns for later iterations, each with whether they had no value before the loop."""
        code = self.outer.frame.f_code
        flow = flow_of(code)
        before = reachable([self.outer.loop.head], flow.predecessors.__getitem__) - self.outer.loop.body
        stores = (operation for operation in _operations(code, frozenset(before)) if operation.name == STORE)
        given = {store.variable for store in stores if not _stores_none(flow, store)}
        given.update(code.co_freevars, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        assigned = {operation.variable for operation in _operations(*self._parts[0]) if operation.name == STORE}
        return {name: name not in given for name in sorted(self._live - self.outer.loop.targets) if name in assigned}

    @property
    def is_plain(self) -> bool:
        """Whether it only makes the usual calls, and assigns no variable that outlasts the iteration."""
        kept = self._live - self.outer.loop.targets
        return not any(
            operation.name.startswith("STORE_")
            or (operation.name == STORE and (operation.is_global or operation.variable in kept))
            or (operation.name == CALL and operation.function.name not in _PLAIN_CALLS)
            for code, offsets in self._parts
            for operation in _operations(code, offsets)
        )

    @property
    def can_be_bypassed(self) -> bool:
        """Whether an iteration can go by without coming to where the frames stand."""
        loop = self.outer.loop
        flow = flow_of(self.outer.frame.f_code)
        site = _offset_of(self.outer.frame)
        if loop.head in reachable(flow.normal[loop.head], lambda at: () if at == site else flow.normal[at]):
            return True
        return any(_can_return_early(frame) for frame in self.inner_frames)

    @property
    def label(self) -> list[int]:
        """Of the loop's variables that this code does not assign again."""
        loop = self.outer.loop
        stores = (operation for operation in _operations(*self._parts[0]) if operation.name == STORE)
        targets = loop.targets - {store.variable for store in stores if store.stack[-1].loop != loop.head}
        return _label_of(read_variables(self.outer.frame, sorted(targets)))

    def assigns_anew(self, path: str) -> bool:
        """Whether each iteration makes a variable before it reads it: `name`, or `function:name` of a helper."""
        function, _, name = path.rpartition(":")
        code = self.outer.frame.f_code
        if any(frame.f_code.co_name == function for frame in self.inner_frames):
            return True
        return function == self._function and name in code.co_varnames + code.co_cellvars and name not in self._live

    @property
    def _live(self) -> frozenset[str]:
        return live_before(self.outer.frame.f_code, self.outer.loop.head)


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
    """Follows the outer loops of one attempt. `place` says where they stand, outermost first."""

    def __init__(self, script_frames: Callable[[], list[FrameType]]) -> None:
        self.place: list[Position] = []
        self.tops: list[Top] = []  # of the same loops, as of the job's last loop
        self._script_frames = script_frames
        self._open: list[OuterLoop] = []
        self._site: list[int] = []  # where each frame stood at the job's last loop
        self._has_seen_iteration = False
        self.need_tracing = False  # if not, the job's next loop tells as much as the start of its iteration would
        self._tracer: Tracer | None = None

    def locate(self, index: int, on_iteration: Callable[[], None]) -> None:
        """The job's loop of this index starts. `on_iteration` is called if an iteration has begun unseen."""
        site = self._site
        self._look()
        loops = [top.outer for top in self.tops]
        shared = 0
        while shared < min(len(loops), len(self._open)) and loops[shared] == self._open[shared]:
            shared += 1
        del self.place[shared:]
        if shared and not self._has_seen_iteration and self._site <= site:
            self._next_iteration(shared - 1)
            on_iteration()
        self._open = loops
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
            if position.turn and top.outer not in self._open:
                raise another_path(position)
            if position.is_last and finished(position) and top.outer.loop.is_for:
                top.outer.end()
        self.place = list(place)
        self._open = loops
        self._has_seen_iteration = False

    def uses_after_end(self) -> Uses:
        """Of the code that can follow the outermost loop, if that may end in this iteration."""
        uses = Uses()
        if not self._open or self._open[0].must_go_on:
            return uses
        outer = self._open[0]
        for offset in outer.exits:
            uses |= uses_in_loop(outer.frame.f_code, replace(outer.loop, body=frozenset([offset])))
            uses |= uses_after(outer.frame.f_code, offset)
        for frame in takewhile(lambda frame: frame is not outer.frame, self._script_frames()):
            uses |= uses_after(frame.f_code, frame.f_lasti)
        return uses

    def follow(
        self, on_iteration: Callable[[], None], on_call: Callable[[CodeType], None], on_exit: Callable[[Exit], bool]
    ) -> None:
        """Until `stop`: tells of each call, and of each iteration and exit if tracing is needed.

        `on_exit` returns whether it has made a record. If not, the loop's last iteration goes on until the next loop.
        """
        followed = list(self._open) if self.need_tracing else []
        depths = {(outer.frame, outer.start): depth for depth, outer in enumerate(followed)}
        exits = [outer.exits for outer in followed]

        def on_instruction(frame: FrameType, offset: int) -> None:
            for at in reversed(range(len(self.place) if followed else 0)):
                is_exit = frame is followed[at].frame and offset in exits[at]
                if is_exit and on_exit(Exit(self.tops[at], self.place[: at + 1], offset)):
                    del self.place[at:]
                    del self._open[at:]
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
        self._tracer = Tracer([outer.frame for outer in followed], on_instruction, follows)

    def skip_to(self, place: list[Position], before_loop: Callable[[], None], on_arrival: Callable[[], None]) -> None:
        """Lets the script run to the innermost loop of `place`, and leaves out that loop's iterations up to there."""

        def on_instruction(outer: OuterLoop, offset: int) -> None:
            if offset not in (outer.loop.head, outer.start) or not (loops := self._loops_leading_to(outer, place)):
                return
            if not (outer.loop.is_for and offset == outer.loop.head):
                self._arrive(place, loops, on_arrival)
            elif not self._is_empty_call(outer):
                done = self.place[len(place) - 1].turn if outer in self._open else None
                _advance(outer.iterator, place[-1], done)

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
            if offset in outer.exits and outer in self._open:  # its last iteration has had to run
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

    def can_restart(self, depth: int) -> bool:
        return self._open[depth].can_restart

    def skip_rest(self, depth: int, then: Callable[[], None]) -> None:
        """Leaves out the rest of the iteration at this depth, as `continue` would. `then` is called at its end.

        A frame can only jump to the start of a line, so the loop starts again, and gets its iterator back.
        """
        outer = self._open[depth]
        loop = outer.loop
        flow = flow_of(outer.frame.f_code)
        iterator = outer.iterator
        has_jumped = False

        def on_line(frame: FrameType, offset: int) -> None:
            nonlocal has_jumped
            is_in_block = flow.handlers.get(offset) != flow.handlers.get(loop.head)  # a jump would not end a `with`
            if not (has_jumped or is_in_block or flow.line_at(offset) == loop.line):
                has_jumped = True
                jump(frame, loop.line)

        def on_instruction(frame: FrameType, offset: int) -> None:
            if offset == loop.head or offset in outer.exits or (has_jumped and not loop.is_for):
                if offset == loop.head and loop.is_for:
                    set_loop_iterator(frame, loop, iterator)
                self.stop()
                then()
                if self._tracer:
                    self._tracer.repeat(frame, offset)

        self.stop()
        self._tracer = Tracer([outer.frame], on_instruction, on_line=on_line)

    def counters(self) -> dict[str, object]:
        """As an iteration begins. If that was not seen, its top is plain, and builds on none."""
        if not self._has_seen_iteration:
            return {}
        top = self.tops[len(self.place) - 1]
        return read_counters(top.outer.frame, top.uses.assigned)

    def set_counters(self, counters: dict[str, object]) -> None:
        """On arrival."""
        write_counters(self._open[-1].frame, counters)

    def stop(self) -> None:
        if self._tracer:
            self._tracer.stop()
            self._tracer = None

    def close(self) -> None:
        """Lets go of the script's frames."""
        self.stop()
        self._open = []
        self.tops = []

    def _look(self) -> None:
        self.stop()
        frames = self._script_frames()
        self.tops = [Top(outer, frames) for outer in loops_around(frames)]
        self.need_tracing = len(self.tops) > 1 or any(not top.is_plain or top.can_be_bypassed for top in self.tops)
        self._site = list(map(_offset_of, frames))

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
            if offset <= loop.head and flow.line_at(offset) == loop.line and outer not in self._open:
                before_loop()
            event(outer, offset)

        def follows(frame: FrameType) -> bool:
            return frame.f_code.co_name == function

        self.stop()
        frames = filter(follows, self._script_frames())
        self._tracer = Tracer(frames, partial(tell, on_instruction), follows, on_line and partial(tell, on_line))

    def _arrive(self, place: list[Position], loops: list[OuterLoop], on_arrival: Callable[[], None]) -> None:
        self.stop()
        self.place = list(place)
        self._open = loops
        on_arrival()

    def _is_empty_call(self, outer: OuterLoop) -> bool:
        """As in `fit(epochs=0)`, which has left no record."""
        is_in_helper = outer.frame is not self._script_frames()[0]
        return is_in_helper and outer.loop.is_for and outer not in self._open and not outer.has_items()

    def _next_iteration(self, depth: int) -> None:
        last = self.place[depth]
        self.place[depth:] = [Position(last.loop, last.first_index, last.turn + 1, last.first_label)]
        del self._open[depth + 1 :]

    def _loops_leading_to(self, outer: OuterLoop, place: list[Position]) -> list[OuterLoop]:
        """Empty unless `outer` is in the run that `place` means, and not in an earlier one."""
        loops = [*(other for other in loops_around(self._script_frames()) if other != outer), outer]
        if [other.name for other in loops] != [position.loop for position in place]:
            return []
        for other, current, wanted in zip(self._open, self.place, place, strict=False):
            is_elsewhere = current.first_index != wanted.first_index or (other != outer and current.turn != wanted.turn)
            if other in loops and is_elsewhere:
                return []
        return loops


def another_path(position: Position) -> UsageError:
    function, targets, _ = position.loop.split(":")
    loop = f"`for {targets.replace(',', ', ')}`" if targets else "outer"
    return UsageError(
        f"the job resumes in iteration {position.turn + 1} of the {loop} loop in {function}(), but entered again the "
        "script does not come there. Keep the names of that function and of the loop's variables, and let it run "
        "over the same values; more may follow them"
    )


def _advance(iterator: Iterator[object], wanted: Position, done: int | None) -> None:
    """Its next item is then the wanted one. `done` is the turn that it has given last, if any."""
    limit = wanted.turn + _LEADING_ITERATIONS
    if type(iterator) is _RANGE_ITERATOR and wanted.label:  # it may start elsewhere now, as in range(job.epoch, n)
        count = _find(copy.copy(iterator), wanted.label, limit)
    elif done is not None:
        count = wanted.turn - done - 1
    else:
        count = None if _find(iterator, wanted.first_label, _LEADING_ITERATIONS) is None else wanted.turn - 1
    if count is None or sum(1 for _ in islice(iterator, count)) < count:
        raise another_path(wanted)


def _find(iterator: Iterator[object], label: list[int], limit: int) -> int | None:
    """Takes items up to the one with this label, and returns how many came before it."""
    labels = (_label_of([item]) for item in islice(iterator, limit))
    return next((count for count, found in enumerate(labels) if set(label) <= set(found)), None)


def _label_of(values: Sequence[object]) -> list[int]:
    label = []
    for value in values[:_LABEL_WIDTH]:
        if type(value) in (int, str):
            label.append(zlib.crc32(repr(value).encode(errors="replace")))
        elif isinstance(value, tuple):
            label += _label_of(value)
    return label


def _offset_of(frame: FrameType) -> int:
    flow = flow_of(frame.f_code)
    instruction = flow.instruction_at(frame.f_lasti)
    # Once 3.11 has specialised a call, the PRECALL before it may make it.
    return flow.normal[instruction.offset][0] if instruction.opname == "PRECALL" else instruction.offset


def _offsets_up_to(frame: FrameType, start: int) -> frozenset[int]:
    """The instructions on a way from `start` to the one that the frame is in, less that one."""
    flow = flow_of(frame.f_code)
    start = flow.instruction_at(start).offset
    site = _offset_of(frame)
    after = reachable([start], lambda offset: () if offset == site else flow.expected[offset])
    before = reachable([site], lambda offset: () if offset == start else flow.predecessors[offset])
    return frozenset((after & before) - {site})


def _can_return_early(frame: FrameType) -> bool:
    flow = flow_of(frame.f_code)
    site = _offset_of(frame)
    reached = reachable([flow.instruction_at(0).offset], lambda offset: () if offset == site else flow.normal[offset])
    return any(flow.instructions[offset].opname in ("RETURN_VALUE", "RETURN_CONST") for offset in reached)


def _stores_none(flow: Flow, store: Operation) -> bool:
    before = (flow.instructions[offset] for offset in flow.predecessors[store.instruction.offset])
    return all(instruction.opname == "LOAD_CONST" and instruction.argval is None for instruction in before)


def _operations(code: CodeType, offsets: frozenset[int]) -> Iterator[Operation]:
    return (operation for offset in offsets for operation in flow_of(code).operations[offset])
