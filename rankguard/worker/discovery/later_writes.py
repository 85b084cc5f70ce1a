"""What a step's code can write after its vote. A rank that dies there has not saved those changes."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

from rankguard.worker.discovery.script.scope import Scope
from rankguard.worker.discovery.search import Search
from rankguard.worker.discovery.values.kinds import SCALARS
from rankguard.worker.discovery.values.paths import shown
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.interpreter.bytecode import Uses
from rankguard.worker.local_state.stateful import is_object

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
    code: CodeType | None  # kept alive, since its id is a key; a code object is slow to hash
    has_ended: bool = False


class LaterWrites:
    """For one loop. Each place that calls job.update() is looked into once."""

    def __init__(self, search: Search, scope: Scope) -> None:
        self._search = search
        self._scope = scope
        self._owns_code = search.runtime.script.owns_code
        self._blocks: dict[tuple[int, int] | None, Block] = {}
        self._current: Block | None = None

    def enter_block(self) -> Block:
        caller: FrameType | None = sys._getframe(2)
        while caller and not self._owns_code(caller.f_code):
            caller = caller.f_back
        key = (id(caller.f_code), caller.f_lasti) if caller else None
        if key not in self._blocks:
            self._blocks[key] = Block(*self._from_here(), code=caller.f_code if caller else None)
        self._current = self._blocks[key]
        return self._current

    def leave_block(self) -> None:
        if self._current and not self._current.has_ended:
            self._current.has_ended = True
            _, self._current.tail_may_write = self._from_here()

    def _from_here(self) -> tuple[frozenset[str], bool]:
        """The watched names that the script can write before its next step, and whether it can write any state."""
        uses = self._search.reach.with_callees(self._scope.after(self._callers()))
        names = self._watched_among(uses)
        return names, bool(names) or not _DRAWS.isdisjoint(uses.read) or self._may_write_items(uses)

    def _watched_among(self, uses: Uses) -> frozenset[str]:
        tree = self._search.tree
        reach = self._search.reach
        variables = {name for root in tree.roots.values() for name in root.value.names}
        of_modules = {name for root in tree.roots.values() if root.value.is_of_module for name in root.value.names}
        names = (uses.assigned_variables & variables) | (uses.assigned_attributes & (tree.attributes | of_modules))
        if written := (uses.grown | uses.mutated) & tree.mutable:
            nodes = self._changeable_nodes(written)
            names |= uses.grown.intersection(node.place.names[-1] for node in nodes)
            names |= uses.mutated.intersection(node.place.names[-1] for node in nodes if _takes_writes(node))
        names |= uses.used & tree.changed_by_use
        return frozenset(name for name in names - reach.clocks if not self._search.runtime.ignored.has_name(name))

    def _changeable_nodes(self, names: frozenset[str]) -> list[Node]:
        """Not that of a protected `scaler`, say: what `scaler.update()` changes is the item's, and no found state."""
        search = self._search
        items = {id(item.value) for item in search.protected.items.values() if is_object(item.value)}
        is_constant = search.kinds.inspector.is_constant
        named = (node for node in search.tree.nodes() if node.place.names and node.place.names[-1] in names)
        return [node for node in named if id(node.value) not in items and not is_constant(node.value)]

    def _may_write_items(self, uses: Uses) -> bool:
        """A tail reads a model or an optimizer for its log, but mentions a schedule or the like to step it."""
        search = self._search
        items = search.protected.items.values()
        data = {item.key for item in items if not is_object(item.value)}
        if not data.isdisjoint(uses.assigned_attributes | uses.grown | uses.mutated):
            return True
        inspector = search.kinds.inspector
        objects = {id(item.value) for item in items if is_object(item.value) and not inspector.kind_of(item.value)}
        names = {shown(path) for path, value in search.values().items() if id(value) in objects}
        return not uses.read.isdisjoint(names)

    def _callers(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe(3)
        while frame:
            if self._owns_code(frame.f_code):
                yield frame
            frame = frame.f_back


def _takes_writes(node: Node) -> bool:
    """Whether a write to the items under its name is a write to it. That to a list of parameters is the model's."""
    if node.key != node.place.names[-1]:
        return False
    return type(node.value) is not list or not SCALARS.isdisjoint(map(type, node.value[:1]))
