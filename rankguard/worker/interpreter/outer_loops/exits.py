"""The places where a function goes on after one of its loops, and how to get there without running the loop."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType

from rankguard.worker.interpreter.flow import Flow, Loop, flow_of, reachable
from rankguard.worker.interpreter.stack import CALL, LOAD

_DO_NOTHING = frozenset({"NOP", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_POPS = frozenset({"END_FOR", "POP_ITER", "POP_TOP"})
_LONGEST_COPY = 16  # the compiler copies only short blocks that end a function


@functools.cache
def exits_of(code: CodeType, loop: Loop) -> dict[int, int | None]:
    """By offset: the line to jump to, or None where the loop gets there by ending. One with neither is left out."""
    flow = flow_of(code)
    return dict(_of_for_loop(flow, loop) if loop.is_for else _of_while_loop(flow, loop))


def jump_lines(code: CodeType, loop: Loop) -> list[int]:
    return sorted({line for line in exits_of(code, loop).values() if line})


@functools.cache
def can_restart(code: CodeType, loop: Loop) -> bool:
    """Whether a jump to the loop's first line is sure to start its statement again."""
    flow = flow_of(code)
    starts = _line_starts(flow, loop.line)
    depth = flow.depths[loop.head]
    if not starts or starts[0] > loop.head or flow.depths[starts[0]] != depth - loop.is_for:
        return False
    # CPython prefers one that keeps the iterator on the stack, as there can be in a statement of several lines.
    others = (flow.instructions[start].opname for start in starts if loop.is_for and flow.depths[start] == depth)
    return all(name in ("GET_ITER", "FOR_ITER") for name in others)


def ways_out(code: CodeType, loop: Loop) -> list[tuple[int, int]]:
    """Pairs of an instruction in the loop, and one outside that can follow it."""
    normal = flow_of(code).normal
    return [(offset, following) for offset in loop.body for following in normal[offset] if following not in loop.body]


def tested_variables(code: CodeType, loop: Loop) -> frozenset[str]:
    """The locals that a while loop's test reads."""
    flow = flow_of(code)
    operations = (operation for offset in _test_of(flow, loop) for operation in flow.operations[offset])
    return frozenset(str(load.variable) for load in operations if load.name == LOAD and not load.is_global)


def _test_of(flow: Flow, loop: Loop) -> list[int]:
    return [] if loop.is_for else [offset for offset in flow.instructions if flow.line_at(offset) == loop.line]


def _of_for_loop(flow: Flow, loop: Loop) -> Iterator[tuple[int, int | None]]:
    """A `break` leads where the iterator's end does, unless there is an `else`."""
    depth = flow.depths[loop.head]
    *_, end = _idle_path(flow, flow.normal[loop.head][-1], depth)
    yield end, None
    starts = [following for offset, following in ways_out(flow.code, loop) if offset != loop.head]
    for offset in reachable(starts, lambda at: flow.normal[at] if flow.depths[at] >= depth else ()):
        if flow.depths[offset] != depth:
            continue
        *_, after = _idle_path(flow, offset, depth)
        if flow.depths[after] < depth and _is_same_code(flow, after, end):
            yield after, None
        elif _can_jump_to(flow, offset, depth) and _line_leaves(flow, offset, depth):
            yield offset, flow.line_at(offset)


def _of_while_loop(flow: Flow, loop: Loop) -> Iterator[tuple[int, int | None]]:
    """Its test fails by itself on the values that it failed on, if it calls nothing."""
    depth = flow.depths[loop.head]
    test = _test_of(flow, loop)
    calls = any(operation.name == CALL for offset in test for operation in flow.operations[offset])
    for offset, following in ways_out(flow.code, loop):
        path = list(_idle_path(flow, following, depth + 1))
        if targets := [at for at in path if _can_jump_to(flow, at, depth)]:
            yield targets[-1], flow.line_at(targets[-1])
        elif offset in test and not calls:
            yield path[-1], None


def _idle_path(flow: Flow, offset: int, iterator_depth: int) -> Iterator[int]:
    """From `offset` to the first instruction that does more than jump, or drop the loop's iterator."""
    seen = set()
    while offset not in seen:
        yield offset
        seen.add(offset)
        name = flow.instructions[offset].opname
        if name in _DO_NOTHING or (name in _POPS and flow.depths[offset] >= iterator_depth):
            (offset,) = flow.normal[offset]


def _line_leaves(flow: Flow, start: int, depth: int) -> bool:
    """Whether it is the line of a `break` or a `return`, which drops the iterator."""
    line = flow.line_at(start)

    def in_statement(offset: int) -> tuple[int, ...]:
        return flow.normal[offset] if flow.line_at(offset) == line or flow.depths[offset] > depth else ()

    statement = reachable([start], in_statement)
    return any(flow.depths[at] < depth or flow.instructions[at].opname == "RETURN_VALUE" for at in statement)


def _can_jump_to(flow: Flow, offset: int, depth: int) -> bool:
    """A frame is moved by line. Of the instructions that start one, CPython picks any that fits the stack."""
    fitting = [start for start in _line_starts(flow, flow.line_at(offset)) if flow.depths[start] == depth]
    return offset in fitting and all(_is_same_code(flow, start, offset) for start in fitting)


def _line_starts(flow: Flow, line: int | None) -> list[int]:
    starts = (flow.instruction_at(start).offset for start, at in dis.findlinestarts(flow.code) if line and at == line)
    return [start for start in starts if start in flow.depths]


def _is_same_code(flow: Flow, first: int, second: int) -> bool:
    for _ in range(_LONGEST_COPY):
        if first == second:
            return True
        if _meaning(flow, first) != _meaning(flow, second) or len(flow.normal[first]) > 1:
            return False
        if not flow.normal[first]:
            return True
        (first,) = flow.normal[first]
        (second,) = flow.normal[second]
    return False


def _meaning(flow: Flow, offset: int) -> list[tuple[str, object]]:
    """Copies may differ in how they load a variable."""
    return [(operation.name, operation.argument) for operation in flow.operations[offset]]
