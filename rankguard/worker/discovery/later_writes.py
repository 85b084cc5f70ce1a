"""What a step's code can write after its vote. A rank that dies there has not saved those changes."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

from rankguard.worker.discovery.script.reach import Reach
from rankguard.worker.discovery.script.scope import Scope
from rankguard.worker.discovery.watch.tree import Tree
from rankguard.worker.interpreter.bytecode import Uses
from rankguard.worker.interpreter.script_code import ScriptCode

# Functions of torch, numpy and Python that draw from a global generator.
_DRAWS = frozenset(
    {"random", "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "randrange"}
    | {"bernoulli", "multinomial", "normal_", "uniform_", "sample", "rsample", "generate", "manual_seed"}
)


@dataclass
class Block:
    """One `with job.update():` in the script."""

    names: frozenset[str]  # those that are watched, and that it or the code after it can write
    tail_may_write: bool  # until it has ended once, nothing tells where the code after it begins
    has_ended: bool = False


class LaterWrites:
    """For one loop. Each place that calls job.update() is looked into once."""

    def __init__(self, script: ScriptCode, reach: Reach, scope: Scope, is_ignored: Callable[[str], bool]) -> None:
        self._is_ignored = is_ignored
        self._script = script
        self._reach = reach
        self._scope = scope
        self._blocks: dict[tuple[CodeType, int] | None, Block] = {}
        self._current: Block | None = None

    def enter_block(self, tree: Tree) -> Block:
        caller = next(self._callers(), None)
        key = (caller.f_code, caller.f_lasti) if caller else None
        if key not in self._blocks:
            self._blocks[key] = Block(*self._from_here(tree))
        self._current = self._blocks[key]
        return self._current

    def leave_block(self, tree: Tree) -> None:
        if self._current and not self._current.has_ended:
            self._current.has_ended = True
            _, self._current.tail_may_write = self._from_here(tree)

    def _from_here(self, tree: Tree) -> tuple[frozenset[str], bool]:
        uses = self._reach.with_callees(self._scope.after(self._callers()))
        names = self._watched_among(uses, tree)
        return names, bool(names) or not _DRAWS.isdisjoint(uses.read)

    def _watched_among(self, uses: Uses, tree: Tree) -> frozenset[str]:
        variables = {name for root in tree.roots.values() for name in root.value.names}
        assignable = variables | (tree.attributes & self._reach.assigned_attributes)
        names = (uses.assigned & assignable) | ((uses.grown | uses.mutated) & tree.mutable)
        names |= uses.read & tree.changed_by_use
        return frozenset(name for name in names - self._reach.clocks if not self._is_ignored(name))

    def _callers(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(3)
        while frame:
            if self._script.owns_code(frame.f_code):
                yield frame
            frame = frame.f_back
