"""Finds the script's frames on the stack, and reads and writes their variables."""

import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, CodeType, FrameType

from rankguard.worker.interpreter import private
from rankguard.worker.interpreter.flow import Loop, flow_of
from rankguard.worker.interpreter.script_code import ScriptCode

UNBOUND = object()

# Before 3.13 the f_locals of a function is a copy, which keeps its values alive and which a tracer writes back.
_LOCALS_ARE_COPIED = sys.version_info < (3, 13)


def script_frames(script: ScriptCode, top: CodeType) -> list[FrameType]:
    """The script's own frames on this thread's stack, outermost first, from the one that runs `top`.

    If none does, they start below the outermost frame of the worker, which has called the resilient function.
    """
    stack = list(_callers())[::-1]
    starts = [index for index, frame in enumerate(stack) if frame.f_code is top]
    starts = starts or [index for index, frame in enumerate(stack) if is_of_worker(frame)]
    return [frame for frame in stack[starts[0] :] if script.owns_code(frame.f_code)] if starts else []


def read_variables(frame: FrameType, names: Sequence[str]) -> list[object]:
    """The values of locals, cells and free variables, with UNBOUND for each that has none."""
    code = frame.f_code
    if not _has_copied_locals(code):
        variables = frame.f_locals
        return [variables.get(name, UNBOUND) for name in names]
    slots = private.slots_address(frame)
    order = private.variable_slots(code)
    values = []
    for name in names:
        value = private.read_slot(slots, order.index(name), UNBOUND) if name in order else UNBOUND
        if type(value) is CellType and (name in code.co_cellvars or name in code.co_freevars):
            value = _contents(value)
        values.append(value)
    return values


def write_variables(frame: FrameType, values: Mapping[str, object]) -> None:
    """Assigns locals, cells and free variables. One whose value is given as UNBOUND is left as it is.

    Python 3.14 keeps the old value of a local alive until the frame ends, since its stack may have borrowed it.
    """
    variables = frame.f_locals
    for name, value in values.items():
        if value is not UNBOUND:
            variables[name] = value
    if _has_copied_locals(frame.f_code):
        private.locals_to_fast(frame)
        for name in private.variable_slots(frame.f_code):
            variables.pop(name, None)


def loop_iterator(frame: FrameType, loop: Loop) -> object:
    """The iterator of a for loop that a frame on this thread's stack is in."""
    return private.read_slot(private.slots_address(frame), _iterator_slot(frame, loop), None)


def set_loop_iterator(frame: FrameType, loop: Loop, iterator: Iterator[object]) -> None:
    private.write_slot(private.slots_address(frame), _iterator_slot(frame, loop), iterator)


def jump(frame: FrameType, line: int) -> None:
    """From the trace function of a line. Since 3.12 this sets unbound locals to None, and warns of that."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        frame.f_lineno = line  # type: ignore[misc]


def _iterator_slot(frame: FrameType, loop: Loop) -> int:
    # In any other frame or loop, the slot may point to freed memory.
    if frame not in _callers():
        raise ValueError(f"{frame.f_code.co_name}() is not running on this thread")
    if loop.iterator_depth is None or loop not in flow_of(frame.f_code).loops_around(frame.f_lasti):
        raise ValueError(f"{frame.f_code.co_name}() is not in a for loop of line {loop.line}")
    return len(private.variable_slots(frame.f_code)) + loop.iterator_depth


def _callers() -> Iterator[FrameType]:
    """The frames outside this module, innermost first. A list that held its own frame would be a reference cycle."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_of_worker(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("rankguard.worker.")


def _has_copied_locals(code: CodeType) -> bool:
    return _LOCALS_ARE_COPIED and bool(code.co_flags & inspect.CO_OPTIMIZED)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND
