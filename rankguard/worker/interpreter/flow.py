"""The control flow of a code object: which instruction can follow which, the stack before each, and the loops."""

import bisect
import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType

from rankguard.worker.interpreter import private
from rankguard.worker.interpreter.stack import STORE, Operation, Stack, Value, operations, stack_after

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_EXITS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"})
_PLAIN_JUMPS = frozenset({"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
# Where WITH_EXCEPT_START finds the context manager's __exit__ on the stack.
_EXIT_SLOT = -4


@dataclass(frozen=True)
class Loop:
    head: int  # the FOR_ITER, or an instruction at the start of a while loop that every iteration passes
    body: frozenset[int]  # the instructions from which it can go round again: not those that lead only to a break
    is_for: bool
    iterator_depth: int | None  # the slot of the value stack that holds a for loop's iterator
    targets: frozenset[str]  # the variables that a for loop assigns
    line: int


class Flow:
    """Each table has an entry for each instruction that can be reached, by offset. EXTENDED_ARG is left out."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions: dict[int, dis.Instruction] = {}
        self.operations: dict[int, tuple[Operation, ...]] = {}
        self.depths: dict[int, int] = {}  # of the value stack, before the instruction
        self.normal: dict[int, tuple[int, ...]] = {}  # what follows if the instruction does not raise
        self.handlers: dict[int, int] = {}  # what follows if it does; absent if the frame is left
        self.successors: dict[int, tuple[int, ...]] = {}  # both

        self._listing: list[dis.Instruction] = []
        self._starts = [0]
        self._decode()
        self._explore()

    def instruction_at(self, offset: int) -> dis.Instruction:
        """The instruction that an offset such as `frame.f_lasti` is in, with its prefixes and caches."""
        return self._listing[self._index(offset)]

    def loops_around(self, offset: int) -> list[Loop]:
        """Outermost first."""
        offset = self.instruction_at(offset).offset
        return [loop for loop in self.loops if offset in loop.body]

    def line_at(self, offset: int) -> int | None:
        positions = self.instruction_at(offset).positions
        return positions.lineno if positions else None

    @functools.cached_property
    def expected(self) -> dict[int, tuple[int, ...]]:
        """`successors`, if no `with` but that of a `suppress()` swallows an exception."""
        expected = dict(self.successors)
        for offset, (operation, *_) in self.operations.items():
            if operation.name == "WITH_EXCEPT_START" and operation.stack[_EXIT_SLOT].result_of != "suppress":
                expected[offset] = (self.handlers[offset],) if offset in self.handlers else ()
        return expected

    @functools.cached_property
    def predecessors(self) -> dict[int, list[int]]:
        predecessors: dict[int, list[int]] = {offset: [] for offset in self.successors}
        for offset, successors in self.successors.items():
            for successor in successors:
                predecessors[successor].append(offset)
        return predecessors

    @functools.cached_property
    def loops(self) -> list[Loop]:
        """A loop comes before those inside it."""
        fors = [offset for offset, instruction in self.instructions.items() if instruction.opname == "FOR_ITER"]
        loops = [self._for_loop(head) for head in fors] + self._while_loops()
        return sorted(loops, key=lambda loop: (-len(loop.body), loop.head))

    def _index(self, offset: int) -> int:
        return max(bisect.bisect_right(self._starts, offset) - 1, 0)

    def _decode(self) -> None:
        prefixed = True
        for instruction in dis.get_instructions(self.code):
            if not prefixed:
                self._starts.append(instruction.offset)
            if instruction.opname == "KW_NAMES" and instruction.arg is not None:  # 3.11 does not look them up.
                instruction = instruction._replace(argval=self.code.co_consts[instruction.arg])
            prefixed = instruction.opname == "EXTENDED_ARG"
            if not prefixed:
                self._listing.append(instruction)

    def _explore(self) -> None:
        table = {offset: handler for handler in private.exception_table(self.code) for offset in handler.covers[::2]}
        pending: list[tuple[int, Stack]] = [(self._listing[0].offset, ())]
        while pending:
            offset, stack = pending.pop()
            if offset in self.instructions:
                continue
            instruction = self.instructions[offset] = self.instruction_at(offset)
            self.operations[offset] = tuple(operations(instruction, stack))
            self.depths[offset] = len(stack)
            edges = self._normal_edges(instruction, stack)
            self.normal[offset] = tuple(edges)
            if handler := table.get(offset):
                self.handlers[offset] = self.instruction_at(handler.target).offset
                edges[self.handlers[offset]] = stack[: handler.kept] + (Value(),) * handler.pushed
            self.successors[offset] = tuple(edges)
            pending.extend(reversed(edges.items()))

    def _normal_edges(self, instruction: dis.Instruction, stack: Stack) -> dict[int, Stack]:
        edges = {}
        if instruction.opname not in _EXITS and instruction.opname not in _PLAIN_JUMPS:
            following = self._listing[self._index(instruction.offset) + 1]
            edges[following.offset] = stack_after(instruction, stack, jump=False)
        # The target of END_ASYNC_FOR is only a note for debuggers.
        if instruction.opcode in _JUMPS and instruction.opname != "END_ASYNC_FOR":
            edges[self.instruction_at(instruction.argval).offset] = stack_after(instruction, stack, jump=True)
        return edges

    def _natural_loop(self, head: int, source: int) -> set[int]:
        """The loop that a jump back closes. Empty if it closes none, as when a handler returns to the main line."""
        body = reachable([source], lambda offset: () if offset == head else self.predecessors[offset])
        return set() if self._listing[0].offset in body else body

    def _for_loop(self, head: int) -> Loop:
        body = {head}.union(*(self._natural_loop(head, source) for source in self.predecessors[head] if source > head))
        stores = [operation for parts in self.operations.values() for operation in parts if operation.name == STORE]
        targets = frozenset(str(store.argument) for store in stores if store.stack[-1].loop == head)
        return Loop(head, frozenset(body), True, self.depths[head] - 1, targets, self._first_line(head))

    def _while_loops(self) -> list[Loop]:
        # Before 3.14 the test is compiled twice. `continue` jumps to the first copy, and the second jumps to the body.
        # The line of the `while` shows that both belong to one loop.
        heads: dict[int, set[int]] = defaultdict(set)
        bodies: dict[int, set[int]] = defaultdict(set)
        for source, successors in self.normal.items():
            for head in successors:
                if head > source or self.instructions[head].opname in ("FOR_ITER", "SEND"):
                    continue
                if body := self._natural_loop(head, source):
                    line = self._first_line(*body)
                    heads[line].add(head)
                    bodies[line] |= body
        # A while loop that starts with another shares its head with that one's `continue`.
        for inner, outer in itertools.combinations(sorted(heads, reverse=True), 2):
            if heads[inner] & bodies[outer]:
                bodies[outer] |= bodies[inner]
        return [Loop(max(heads[line]), frozenset(bodies[line]), False, None, frozenset(), line) for line in heads]

    def _first_line(self, *offsets: int) -> int:
        return min(filter(None, map(self.line_at, offsets)), default=self.code.co_firstlineno)


@functools.cache
def flow_of(code: CodeType) -> Flow:
    return Flow(code)


def reachable(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    """The starts, and all that `following` leads to from them."""
    reached = set()
    pending = list(starts)
    while pending:
        offset = pending.pop()
        if offset not in reached:
            reached.add(offset)
            pending.extend(following(offset))
    return reached
