"""The numbers that the top of an outer loop's iteration builds on, as in `epoch += 1`.

The search for found state cannot know them: when it first looks, the first iteration has changed them already.
"""

from collections.abc import Container, Iterator, Mapping
from types import FrameType
from typing import Any

from rankguard.worker.interpreter.frames import read_variables, write_variables

_NUMBERS = (int, float, bool)
_GLOBALS = "<globals>"


def read_counters(frame: FrameType, assigned: Container[str]) -> dict[str, object]:
    """Of the frame's variables, its globals and their attributes, those whose names are `assigned`."""
    counters = {name: value for name, value in _variables(frame).items() if name in assigned}
    for holder, members in _namespaces(frame):
        counters |= {f"{holder}.{name}": value for name, value in members.items() if name in assigned}
    return {path: value for path, value in counters.items() if type(value) in _NUMBERS}


def write_counters(frame: FrameType, counters: Mapping[str, object]) -> None:
    namespaces = dict(_namespaces(frame))
    for path, value in counters.items():
        holder, _, name = path.rpartition(".")
        if holder in namespaces:
            namespaces[holder][name] = value
    write_variables(frame, {name: counters[name] for name in _variables(frame) if name in counters})


def _variables(frame: FrameType) -> dict[str, object]:
    code = frame.f_code
    names = code.co_varnames + code.co_cellvars + code.co_freevars
    return dict(zip(names, read_variables(frame, names), strict=True))


def _namespaces(frame: FrameType) -> Iterator[tuple[str, dict[str, Any]]]:
    mentioned = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    yield _GLOBALS, frame.f_globals
    for name, value in (mentioned | _variables(frame)).items():
        if type(value).__dictoffset__ and not isinstance(value, type):
            yield name, vars(value)
