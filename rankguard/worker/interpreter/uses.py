"""Which names a piece of code reads, assigns and changes. It goes by names alone, so it can report too many."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from types import CodeType

from rankguard.worker.interpreter.flow import Loop, flow_of, reachable
from rankguard.worker.interpreter.stack import CALL, LOAD, STORE, Operation, Value

_GROWING_METHODS = frozenset({"append", "appendleft", "extend", "extendleft", "add"})
_MUTATING_METHODS = frozenset(
    {"pop", "popleft", "popitem", "insert", "remove", "discard", "clear", "sort", "reverse", "rotate", "update"}
    | {"setdefault", "fill", "put", "subtract", "move_to_end", "__setitem__", "__delitem__", "__next__"}
)
_MUTATE_FIRST_ARGUMENT = frozenset(
    {"shuffle", "next", "copyto", "at", "insort", "insort_left", "insort_right"}
    | {"heappush", "heappop", "heappushpop", "heapreplace", "heapify"}
)
_CLOCKS = frozenset(
    {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns"}
    | {"process_time", "process_time_ns", "default_timer", "now", "utcnow"}
)
# Where each of these finds its container on the stack.
_ITEM_CHANGES = {"STORE_SUBSCR": -2, "DELETE_SUBSCR": -2, "STORE_SLICE": -3}


@dataclass(frozen=True)
class Uses:
    """Names of variables and attributes. An item goes by its container's name: `self.buffer[i]` by `buffer`."""

    globals: frozenset[str] = frozenset()  # read or written
    read: frozenset[str] = frozenset()
    used: frozenset[str] = frozenset()  # those of `read` that are read for more than their len()
    assigned: frozenset[str] = frozenset()  # or deleted
    assigned_variables: frozenset[str] = frozenset()  # those of `assigned` that are no attributes
    assigned_attributes: frozenset[str] = frozenset()
    grown: frozenset[str] = frozenset()  # by append() and its like, or by +=
    mutated: frozenset[str] = frozenset()  # changed in place in any other way
    clocks: frozenset[str] = frozenset()  # assigned a reading of a clock, as it is

    def __or__(self, other: "Uses") -> "Uses":
        return Uses(*(getattr(self, field.name) | getattr(other, field.name) for field in fields(self)))


@functools.cache
def uses_of(code: CodeType) -> Uses:
    """Of the whole code object, with the code nested in it."""
    return _uses(code, flow_of(code).instructions)


@functools.cache
def uses_after(code: CodeType, offset: int, until: int | None = None) -> Uses:
    """Of what can run after the instruction at `offset`, and before the one at `until`."""
    flow = flow_of(code)
    end = None if until is None else flow.instruction_at(until).offset
    starts = flow.expected[flow.instruction_at(offset).offset]
    offsets = reachable(starts, lambda reached: () if reached == end else flow.expected[reached])
    return _uses(code, (reached for reached in offsets if reached != end))


@functools.cache
def uses_in_loop(code: CodeType, loop: Loop) -> Uses:
    return _uses(code, loop.body)


@functools.cache
def line_of(code: CodeType, name: str) -> int | None:
    """The first line that assigns the variable or attribute, or else the first that mentions it."""
    lines: dict[str, list[int]] = {"assigned": [], "read": []}
    for operation in _all_operations(code):
        positions = operation.instruction.positions
        for use, names in _uses_in(operation):
            if use in lines and name in names and positions and positions.lineno:
                lines[use].append(positions.lineno)
    return min(lines["assigned"] or lines["read"], default=None)


def _uses(code: CodeType, offsets: Iterable[int]) -> Uses:
    found: dict[str, set[str]] = {field.name: set() for field in fields(Uses)}
    clocks = _clock_names(code)
    reads = Counter[str]()
    for operation in _operations(code, offsets):
        for use, names in _uses_in(operation):
            found[use].update(names)
            if use == "read":
                reads.update(names)
        reads.subtract(_measured_names(operation))
        if _stores_clock(operation, clocks):
            found["clocks"].add(str(operation.argument))
    found["used"] = {name for name, count in reads.items() if count > 0}
    return Uses(**{use: frozenset(names) for use, names in found.items()})


def _operations(code: CodeType, offsets: Iterable[int]) -> Iterator[Operation]:
    """Those at the offsets, and all those of the code that is made there."""
    flow = flow_of(code)
    for offset in offsets:
        for operation in flow.operations[offset]:
            yield operation
            if isinstance(operation.argument, CodeType):
                yield from _all_operations(operation.argument)


def _all_operations(code: CodeType) -> Iterator[Operation]:
    return _operations(code, flow_of(code).instructions)


def _uses_in(operation: Operation) -> Iterator[tuple[str, Iterable[str]]]:
    """Pairs of a field of `Uses` and the names that the operation adds to it."""
    name, argument, _, stack, instruction = operation
    if variable := operation.variable:
        yield "read" if name == LOAD else "assigned", [variable]
        if name != LOAD:
            yield "assigned_variables", [variable]
        if operation.is_global:
            yield "globals", [variable]
    elif name == "LOAD_ATTR":
        yield "read", [str(argument)]
        # Not at the call, which may be elsewhere: `hook(losses.append)`.
        if argument in _GROWING_METHODS:
            yield "grown", stack[-1].part_of
    elif name in ("STORE_ATTR", "DELETE_ATTR"):
        yield "assigned", [str(argument)]
        yield "assigned_attributes", [str(argument)]
        if argument == "data":
            yield "mutated", stack[-1].part_of
    elif name in _ITEM_CHANGES:
        yield "mutated", stack[_ITEM_CHANGES[name]].part_of
    elif name == "BINARY_OP" and instruction.argrepr.endswith("="):
        yield "grown" if instruction.argrepr == "+=" and stack[-2].name else "mutated", stack[-2].part_of
    elif name == CALL:
        yield from _uses_in_call(operation.function, operation.arguments)


def _measured_names(operation: Operation) -> Iterable[str]:
    """Both names in `len(loader.dataset)`, but none in `len(dataset[0])`."""
    if operation.name == CALL and operation.function.name == "len":
        for argument in operation.arguments:
            if argument.name:
                return argument.owner | {argument.name}
    return ()


def _uses_in_call(function: Value, arguments: tuple[Value, ...]) -> Iterator[tuple[str, Iterable[str]]]:
    name = function.name or ""
    in_place = name.endswith("_") and not name.endswith("__")
    if name in _MUTATING_METHODS or in_place:
        yield "mutated", function.owner
    for argument in arguments:
        if argument.keyword == "out":
            yield "mutated", argument.part_of
    if arguments and (name in _MUTATE_FIRST_ARGUMENT or (in_place and name.startswith("_foreach_"))):
        yield "mutated", arguments[0].part_of
    if name in ("getattr", "setattr", "delattr") and len(arguments) > 1 and isinstance(arguments[1].constant, str):
        for use in ("read",) if name == "getattr" else ("assigned", "assigned_attributes"):
            yield use, [arguments[1].constant]


@functools.cache
def _clock_names(code: CodeType) -> frozenset[str]:
    operations = [operation for operation in _all_operations(code) if operation.name in (STORE, "STORE_ATTR")]
    clocks: frozenset[str] = frozenset()
    while True:
        found = frozenset(str(operation.argument) for operation in operations if _stores_clock(operation, clocks))
        if found == clocks:
            return clocks
        clocks = found


def _stores_clock(operation: Operation, clocks: frozenset[str]) -> bool:
    if operation.name not in (STORE, "STORE_ATTR"):
        return False
    value = operation.stack[operation.effect]
    return value.result_of in _CLOCKS or value.name in clocks
