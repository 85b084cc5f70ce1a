"""Which variables of a function may still be read at a point in it."""

import functools
from types import CodeType

from rankguard.worker.interpreter import private
from rankguard.worker.interpreter.flow import Flow, flow_of
from rankguard.worker.interpreter.stack import CALL, LOAD

_READ_ALL_VARIABLES = frozenset({"locals", "eval", "exec"})
_COMPREHENSIONS = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>"})


@functools.cache
def live_at(code: CodeType, offset: int) -> frozenset[str]:
    """The locals, cells and free variables that may be read after that instruction, before they are assigned."""
    flow = flow_of(code)
    if _reads_all_variables(flow):
        return frozenset(filter(str.isidentifier, private.variable_slots(code)))
    offset = flow.instruction_at(offset).offset
    before = _live_by_offset(flow)
    live = _read_from_elsewhere(flow, offset).union(*(before[successor] for successor in flow.expected[offset]))
    return frozenset(live)


def live_before(code: CodeType, offset: int) -> frozenset[str]:
    """With those that the instruction itself reads."""
    operations = flow_of(code).operations[offset]
    read = (operation.variable for operation in operations if operation.name == LOAD and not operation.is_global)
    return live_at(code, offset).union(filter(None, read))


@functools.cache
def _live_by_offset(flow: Flow) -> dict[int, frozenset[str]]:
    before: dict[int, frozenset[str]] = dict.fromkeys(flow.instructions, frozenset())
    pending = sorted(before)
    while pending:
        offset = pending.pop()
        handler = flow.handlers.get(offset)
        live = set[str]().union(*(before[successor] for successor in flow.expected[offset] if successor != handler))
        for operation in reversed(flow.operations[offset]):
            if operation.variable is None or operation.is_global:
                continue
            if operation.name == LOAD:
                live.add(operation.variable)
            else:
                live.discard(operation.variable)
        if handler is not None:
            live |= before[handler]
        if live != before[offset]:
            before[offset] = frozenset(live)
            pending.extend(flow.predecessors[offset])
    return before


def _read_from_elsewhere(flow: Flow, offset: int) -> set[str]:
    """The variables that other code can read at any time. A closure made in the loop is taken to end with its pass."""
    code = flow.code
    names = set(code.co_freevars)
    if "__class__" in names and code.co_argcount:
        names.add(code.co_varnames[0])  # super() takes it from the frame.
    loops = flow.loops_around(offset)
    for made_at, instruction in flow.instructions.items():
        in_loop = bool(loops) and made_at in loops[-1].body
        if isinstance(instruction.argval, CodeType) and not in_loop:
            names |= _kept_cells(instruction.argval)
    return names


def _kept_cells(code: CodeType) -> set[str]:
    """The cells that nested code can read later. A comprehension has run by then, but what it made has not."""
    if code.co_name not in _COMPREHENSIONS:
        return set(code.co_freevars)
    nested = [_kept_cells(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set[str]().union(*nested).intersection(code.co_freevars)


@functools.cache
def _reads_all_variables(flow: Flow) -> bool:
    for operation, *_ in flow.operations.values():
        if operation.is_global and operation.argument in _READ_ALL_VARIABLES:
            return True
        # vars(args) reads only its argument.
        if operation.name == CALL and operation.function.name == "vars" and not operation.arguments:
            return True
    return False
