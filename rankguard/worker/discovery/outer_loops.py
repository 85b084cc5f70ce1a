"""Stores what an outer loop has assigned as it began or ended, so that a later attempt can leave that code out."""

from collections.abc import Container, Iterable, Mapping
from functools import partial
from types import FrameType

from rankguard.state.format.local_state import FOUND, LocalState
from rankguard.worker.discovery.script.scope import Scope
from rankguard.worker.discovery.search import Search
from rankguard.worker.discovery.values.encoding import ITERATOR, has_tag
from rankguard.worker.discovery.values.paths import split_path
from rankguard.worker.discovery.values.secrets import is_secret
from rankguard.worker.discovery.watch.context import Origin
from rankguard.worker.discovery.watch.holder import Holder
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.interpreter.frames import UNBOUND

_SCALARS = (int, float, bool, str, type(None))


def store_first_iteration(
    search: Search, frame: FrameType, variables: Mapping[str, bool], assigned: Container[str]
) -> None:
    """`variables` and `assigned` are what the top of a first iteration may have assigned."""
    tree = search.tree
    root = next(tree.roots[prefix] for prefix, other in search.roots.frames.items() if other.frame is frame)
    for name, is_certain in variables.items():
        if is_certain and name in root.members:
            _store_whole(search, root, name)
        elif name in root.members:
            _keep_doubtful(search, root, name)
    attributes = {name for name in search.reach.assigned_attributes if name in assigned}
    for node in tree.nodes():
        if isinstance(node, Holder) and node.kind is Kind.OBJECT and not node.place.in_state_dict:
            for name in attributes.intersection(node.members):
                _keep_doubtful(search, node, name)


def read_at_end(search: Search, live: Iterable[str], assigned: Container[str]) -> LocalState | None:
    """None if the loop has made something that only running it again can make."""
    found_objects = set(search.item_paths).difference(search.context.shared)
    if any(search.value_at(path) is not search.protected.items[FOUND + path].value for path in found_objects):
        return None
    frames = search.roots.stack()
    search.roots.enter(frames, Scope(frames), [*search.entries, *search.item_paths])
    *_, variables = search.roots.frames.values()
    variables.names += sorted(set(live).difference(variables.names, variables.code.co_freevars))
    made = [name for name in variables.names if name in assigned and variables.get(name) is not UNBOUND]
    can_store = not any(_only_code_makes(search, variables.get(name), Kind.ITERATOR) for name in made)
    is_whole = can_store and _capture(search, variables.prefix, made)
    search.roots.leave()
    entries = search.tree.entries.items()
    return {name: data for name, data in entries if not has_tag(name, data, ITERATOR)} if is_whole else None


def _capture(search: Search, prefix: str, made: list[str]) -> bool:
    """Returns whether all could be stored. What could not is noted as made before the next loop."""
    context = search.context
    tree = search.tree
    context.loop += 1
    tree.set_roots(search.variables().values())
    tree.at_vote = False
    tree.replayed = lambda path: path.startswith(search.roots.given.prefix)
    tree.capture(thorough=True)
    for name in made:
        _store_whole(search, tree.roots[prefix], name)
    tree.recheck()
    tree.replayed = None
    is_whole = context.loop not in context.made_between_loops.values()
    context.loop -= 1
    return is_whole


def _keep_doubtful(search: Search, holder: Holder, name: str) -> None:
    """It may be the set-up's, and hold a whole configuration. So an object is not stored: its top runs again."""
    value = holder.members[name]
    place = holder.place_of(name)
    child = holder.children.get(name)
    if type(value) is str and is_secret(name, value):
        return
    if type(value) in _SCALARS or (child and child.target):
        _store_whole(search, holder, name)
    elif child and search.kinds.of(value) is not Kind.OPAQUE and not _is_stored(search, holder, name):
        search.context.note_made(place)


def _only_code_makes(search: Search, value: object, *other_kinds: Kind) -> bool:
    """A second name of a protected item is stored as that."""
    is_protected = any(value is named for named in search.roots.protected.values.values())
    return search.kinds.of(value) in (Kind.OPAQUE, *other_kinds) and not is_protected


def _is_stored(search: Search, holder: Holder, name: str) -> bool:
    """Or is known to need the code that made it."""
    path = holder.place_of(name).path
    has_own_entry = FOUND + path in search.tree.entries and getattr(holder.children.get(name), "made_as", True)
    return bool(has_own_entry) or path in search.context.made_between_loops


def _store_whole(search: Search, holder: Holder, name: str) -> None:
    """So far, the member may count as one that a later attempt makes again."""
    place = holder.place_of(name)
    value = holder.members[name]
    child = holder.children.get(name)
    if place.path in search.item_paths or _is_stored(search, holder, name):
        return
    if _only_code_makes(search, value):
        search.context.note_made(place)
        return
    # Else it would pass for a value of the set-up, under a name that it was only handed on to.
    passed_on = _names_in_callees(search, child) if child and child.target is None else []
    for alias in passed_on:
        assert alias.parent
        alias.parent.set_child(alias.key)
    holder.set_child(name, partial(search.tree.node_for, holder, name, place, value, Origin.SKIPPED))
    for alias in passed_on:
        alias.start_again(Origin.REPLAYED)


def _names_in_callees(search: Search, node: Node) -> list[Node]:
    prefixes = [*search.roots.frames, search.roots.given.prefix]
    prefix, _ = split_path(node.place.path)
    later = prefixes[prefixes.index(prefix) + 1 :] if prefix in prefixes else []
    aliases = (alias for inner in node.subtree() for alias in search.tree.aliases.get(id(inner.value), ()))
    return [alias for alias in dict.fromkeys(aliases) if split_path(alias.place.path)[0] in later]
