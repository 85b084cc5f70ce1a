"""The top of an iteration: the code from its start to the job's loop."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import CodeType, FrameType

from rankguard.worker.interpreter.bytecode import Uses, flow_of, live_before, uses_in_loop
from rankguard.worker.interpreter.flow import Flow, reachable
from rankguard.worker.interpreter.frames import read_variables
from rankguard.worker.interpreter.outer_loops.loop import OuterLoop, offset_of
from rankguard.worker.interpreter.outer_loops.position import label_of
from rankguard.worker.interpreter.stack import CALL, STORE, Operation

# What the top of an iteration usually calls. None of it draws random numbers, or changes a protected value.
_PLAIN_CALLS = frozenset(
    {"batches", "steps", "set_epoch", "train", "zero_grad", "print", "info", "time", "perf_counter", "monotonic"}
    | {"tqdm", "enumerate", "islice", "range", "len", "no_grad"}
)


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
        # Else the whole of these functions would count as called, with their steps.
        return replace(uses, read=uses.read - {frame.f_code.co_name for frame in self.inner_frames})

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
        site = offset_of(self.outer.frame)
        if loop.head in reachable(flow.normal[loop.head], lambda at: () if at == site else flow.normal[at]):
            return True
        return any(_can_return_early(frame) for frame in self.inner_frames)

    @property
    def label(self) -> list[int]:
        """Of the loop's variables that this code does not assign again."""
        loop = self.outer.loop
        stores = (operation for operation in _operations(*self._parts[0]) if operation.name == STORE)
        targets = loop.targets - {store.variable for store in stores if store.stack[-1].loop != loop.head}
        return label_of(read_variables(self.outer.frame, sorted(targets)))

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


def _offsets_up_to(frame: FrameType, start: int) -> frozenset[int]:
    """The instructions on a way from `start` to the one that the frame is in, less that one."""
    flow = flow_of(frame.f_code)
    start = flow.instruction_at(start).offset
    site = offset_of(frame)
    after = reachable([start], lambda offset: () if offset == site else flow.expected[offset])
    before = reachable([site], lambda offset: () if offset == start else flow.predecessors[offset])
    return frozenset((after & before) - {site})


def _can_return_early(frame: FrameType) -> bool:
    flow = flow_of(frame.f_code)
    site = offset_of(frame)
    reached = reachable([flow.instruction_at(0).offset], lambda offset: () if offset == site else flow.normal[offset])
    return any(flow.instructions[offset].opname in ("RETURN_VALUE", "RETURN_CONST") for offset in reached)


def _stores_none(flow: Flow, store: Operation) -> bool:
    before = (flow.instructions[offset] for offset in flow.predecessors[store.instruction.offset])
    return all(instruction.opname == "LOAD_CONST" and instruction.argval is None for instruction in before)


def _operations(code: CodeType, offsets: frozenset[int]) -> Iterator[Operation]:
    return (operation for offset in offsets for operation in flow_of(code).operations[offset])
