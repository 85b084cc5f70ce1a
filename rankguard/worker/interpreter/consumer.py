"""The script's for loop that takes the steps of a job's loop, and the wrappers between the two."""

import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, GeneratorType
from typing import Any

from rankguard.worker.interpreter.bytecode import flow_of, live_at, uses_in_loop
from rankguard.worker.interpreter.flow import reachable
from rankguard.worker.interpreter.frames import UNBOUND, is_of_worker, read_variables, write_variables
from rankguard.worker.interpreter.outer_loops.loop import OuterLoop, waiting_loop
from rankguard.worker.interpreter.private import variable_slots
from rankguard.worker.interpreter.script_code import ScriptCode

_KEEP_A_PLACE = (zip, itertools.islice, itertools.zip_longest)
_MOST_LAYERS = 8
# Beginnings of the instructions that do nothing of the script's. With no name loaded, a call is of a `with`'s exit.
_IDLE = (
    *("POP_", "JUMP_", "NOP", "NOT_TAKEN", "TO_BOOL", "COPY", "SWAP", "RESUME", "RERAISE", "RETURN_", "LOAD_CONST"),
    *("STORE_FAST", "PUSH_EXC_INFO", "WITH_EXCEPT_START", "PRECALL", "CALL"),
)
_CATCH_ALL = frozenset({"BaseException", "Exception", "RuntimeError", "object"})


@dataclass
class Consumer:
    loop: OuterLoop | None = None  # None if the script calls next() itself
    counters: list[Any] = field(default_factory=list)  # each enumerate()
    wrappers_with_position: list[str] = field(default_factory=list)  # names of wrappers whose position cannot come back
    acts_after_steps: bool = False  # a wrapper of the script's has code after its `yield`

    def code_follows(self, frame: FrameType, offset: int) -> bool:
        """Whether the script does anything between this instruction of a frame in a step, and the next step."""
        assert self.loop
        while frame is not self.loop.frame:
            if _acts(frame.f_code, offset, None) or not frame.f_back:
                return True
            frame = frame.f_back
            offset = frame.f_lasti
        return _acts(frame.f_code, offset, self.loop.loop.head)

    def drop_temporaries(self) -> None:
        """A broken step's loss holds its whole graph, which would take memory until the step is done again."""
        assert self.loop
        frame = self.loop.frame
        code = frame.f_code
        dead = uses_in_loop(code, self.loop.loop).assigned_variables - live_at(code, self.loop.loop.head)
        names = [name for name in variable_slots(code) if name in dead and name in code.co_varnames]
        values = zip(names, read_variables(frame, names), strict=True)
        write_variables(frame, {name: None for name, value in values if value is not UNBOUND})


def find_consumer(script: ScriptCode) -> Consumer:
    """Call it from the job's generator."""
    consumer = Consumer()
    frame: FrameType | None = sys._getframe()
    while frame and is_of_worker(frame):
        frame = frame.f_back
    while frame:
        loop = waiting_loop([frame])
        layers = _layers(loop.iterator) if loop else []
        consumer.counters += [layer for layer in layers if type(layer) is enumerate]
        consumer.wrappers_with_position += [
            type(layer).__name__ for layer in layers if isinstance(layer, _KEEP_A_PLACE)
        ]
        if not (frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"):
            consumer.loop = loop
            break
        if script.owns_code(frame.f_code):
            consumer.acts_after_steps |= _acts_after_yield(frame.f_code, loop)
        frame = frame.f_back
    return consumer


def is_caught_by_name(error: BaseException, frames: list[FrameType]) -> bool:
    """Whether an `except` around one of the frames' places may be meant for it, as for one that ends a loop."""
    names = {kind.__name__ for kind in type(error).__mro__} - _CATCH_ALL
    return any(not names.isdisjoint(_caught_names(frame.f_code, frame.f_lasti)) for frame in frames)


def _caught_names(code: CodeType, offset: int) -> Iterator[str]:
    flow = flow_of(code)

    def while_unmatched(at: int) -> tuple[int, ...]:
        name = flow.instructions[at].opname
        if name == "RERAISE":
            return (flow.handlers[at],) if at in flow.handlers else ()
        return () if name == "POP_EXCEPT" and not _reraises(code, at) else flow.normal[at]

    handler = flow.handlers.get(flow.instruction_at(offset).offset)
    offsets = sorted(reachable([] if handler is None else [handler], while_unmatched))
    loaded: list[str] = []
    for instruction in map(flow.instructions.__getitem__, offsets):
        if instruction.opname == "CHECK_EXC_MATCH":
            yield from loaded
        if instruction.opname.startswith("LOAD_"):
            loaded.append(str(instruction.argval))
        elif instruction.opname != "BUILD_TUPLE":
            loaded = []


def _reraises(code: CodeType, offset: int) -> bool:
    flow = flow_of(code)
    return flow.instructions[flow.normal[offset][0]].opname == "RERAISE"


def _acts(code: CodeType, offset: int, head: int | None) -> bool:
    """On the way from that instruction to the loop's head, or with no head to the function's end."""
    flow = flow_of(code)
    starts = flow.normal[flow.instruction_at(offset).offset]
    offsets = reachable(starts, lambda at: () if at == head else flow.normal[at]) - {head}
    names = [flow.instructions[at].opname for at in offsets]
    returns = any(name.startswith("RETURN_") for name in names)
    return not all(name.startswith(_IDLE) and "LOAD_FAST" not in name for name in names) or (returns and bool(head))


def _acts_after_yield(code: CodeType, loop: OuterLoop | None) -> bool:
    instructions = flow_of(code).instructions
    if loop is None:
        return not any(instruction.opname == "SEND" for instruction in instructions.values())  # `yield from`
    yields = (at for at in loop.loop.body if instructions[at].opname == "YIELD_VALUE")
    return any(_acts(code, at, loop.loop.head) for at in yields)


def _layers(iterator: object, depth: int = 0) -> list[object]:
    """The iterators from this one down to a generator that is running. Empty if it leads to none."""
    if isinstance(iterator, GeneratorType):
        return [iterator] if iterator.gi_running else []
    if depth < _MOST_LAYERS and isinstance(iterator, Iterator):
        held = gc.get_referents(iterator)
        for inner in (*held, *itertools.chain.from_iterable(member for member in held if type(member) is tuple)):
            if below := _layers(inner, depth + 1):
                return [iterator, *below]
    return []
