"""Takes iterators back by the items that a broken step has taken, so that they need no replay and no new workers."""

import inspect
import re
from collections.abc import Collection, Iterable
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.worker.discovery.iterators.replayed import Replayed
from rankguard.worker.discovery.script.reach import outside_uses
from rankguard.worker.discovery.search import Search
from rankguard.worker.discovery.values.encoding import ITERATOR
from rankguard.worker.discovery.values.paths import prefixes_of, shown
from rankguard.worker.discovery.watch.leaves import GeneratorNode, IteratorNode
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.interpreter.bytecode import Uses
from rankguard.worker.local_state.loader_iterator import LoaderIterator
from rankguard.worker.local_state.reach import held_by


def give_back_items(search: Search, differing: set[str], target: LocalState) -> set[str]:
    """Returns those of the differing paths that are now as the target has them."""
    iterators = search.context.iterators
    nodes = {node.place.path: node for node in search.tree.nodes()}
    moved = {path: nodes[path] for path in differing if isinstance(nodes.get(path), IteratorNode)}
    done: set[str] = set()
    for path, node in moved.items():
        taken = iterators.taken_from(node.value)
        position = target.get(path, b"").removeprefix(ITERATOR)
        if not (taken and taken.can_go_back_to(position)):
            continue
        held = _held_by(node.value)
        loaders = {at for at, other in moved.items() if id(other.value) in held and iterators.is_loader(other.value)}
        if _may_have_written(search, held, nodes, differing - loaders - {path}):
            continue  # giving the items again would not write that again
        taken.go_back_to(position)
        for at in loaders:
            iterators.show_while_waiting(nodes[at].value, target.get(at, b"").removeprefix(ITERATOR), taken)
        done |= {path, *loaders}
    return done


def _held_by(iterator: Replayed | LoaderIterator) -> dict[int, Any]:
    held = list(held_by(iterator.iterator if isinstance(iterator, Replayed) else iterator))
    loaders = [member.loader for member in held if issubclass(type(member), LoaderIterator)]  # type: ignore[attr-defined]
    return {id(member): member for member in (*held, *held_by(loaders))}


def _may_have_written(search: Search, held: dict[int, Any], nodes: dict[str, Node], paths: Iterable[str]) -> bool:
    """Random generators do not count, since their states are kept with the items."""
    written = _names_written(search, held.values())
    for path in paths:
        if isinstance(nodes.get(path), GeneratorNode):
            continue
        around = (nodes[at] for at in (path, *prefixes_of([path])) if at in nodes)
        if any(id(node.value) in held for node in around) or written.intersection(re.findall(r"\w+", shown(path))):
            return True
    return False


def _names_written(search: Search, held: Collection[Any]) -> frozenset[str]:
    owns_code = search.runtime.script.owns_code
    codes = [member.gi_code for member in held if inspect.isgenerator(member)]
    codes += [member.__code__ for member in held if inspect.isfunction(member)]
    codes += [code for code in search.reach.implicit if code.co_name != "forward"]
    uses = Uses()
    for code in filter(owns_code, codes):
        uses |= outside_uses(code)
    uses = search.reach.with_callees(uses)
    return uses.assigned | uses.grown | uses.mutated
