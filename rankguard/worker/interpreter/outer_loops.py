"""The script's own loops around a loop of the job, such as one over epochs: where they stand, and how to move them.

The top of an iteration is the code from its start to the job's loop.
"""

import copy
import operator
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from rankguard.errors import UsageError
from rankguard.worker.interpreter.bytecode import Loop, Uses, flow_of, live_at, uses_in_loop
from rankguard.worker.interpreter.flow import reachable
from rankguard.worker.interpreter.frames import loop_iterator, read_variables
from rankguard.worker.interpreter.outer_loops_counters import read_counters, write_counters
from rankguard.worker.interpreter.stack import CALL, LOAD, STORE, Operation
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
        code = self.outer.frame.f_code
        head = self.outer.loop.head
        read_at_head = (operation.variable for operation in flow_of(code).operations[head] if operation.name == LOAD)
        return live_at(code, head).union(filter(None, read_at_head))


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
            iterator = top.outer.iterator
            position.is_last = type(iterator) is _RANGE_ITERATOR and not operator.length_hint(iterator)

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
            if position.is_last and finished(position) and type(top.outer.iterator) is _RANGE_ITERATOR:
                deque(top.outer.iterator, maxlen=0)
        self.place = list(place)
        self._open = loops
        self._has_seen_iteration = False

    def follow(self, on_iteration: Callable[[], None], on_call: Callable[[CodeType], None]) -> None:
        """Until `stop`: tells of each function that is called, and of each new iteration if that is needed."""
        followed = self._open if self.need_tracing else []
        depths = {(outer.frame, outer.start): depth for depth, outer in enumerate(followed)}

        def on_instruction(frame: FrameType, offset: int) -> None:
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
        wanted = place[-1]
        function = wanted.loop.partition(":")[0]
        found: dict[CodeType, Loop | None] = {}

        def on_instruction(frame: FrameType, offset: int) -> None:
            flow = flow_of(frame.f_code)
            if frame.f_code not in found:
                named = (loop for loop in flow.loops if OuterLoop(frame, loop).name == wanted.loop)
                found[frame.f_code] = next(named, None)
            if not (loop := found[frame.f_code]):
                return
            outer = OuterLoop(frame, loop)
            if flow.line_at(offset) == loop.line and outer not in self._open:
                before_loop()
            if offset not in (loop.head, outer.start) or not (loops := self._loops_leading_to(outer, place)):
                return
            if loop.is_for and offset == loop.head:
                done = self.place[len(place) - 1].turn if outer in self._open else None
                _advance(outer.iterator, wanted, done)
            else:
                self.stop()
                self.place = list(place)
                self._open = loops
                on_arrival()

        def follows(frame: FrameType) -> bool:
            return frame.f_code.co_name == function

        self.stop()
        self._tracer = Tracer(filter(follows, self._script_frames()), on_instruction, follows)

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


def _operations(code: CodeType, offsets: frozenset[int]) -> Iterator[Operation]:
    return (operation for offset in offsets for operation in flow_of(code).operations[offset])
