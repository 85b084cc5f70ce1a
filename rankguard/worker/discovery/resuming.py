"""Restores found state as the resumed loop starts, and tells the user what has no place in the script any more."""

import contextlib
from collections.abc import Iterable, Iterator

from rankguard.state.format.local_state import FOUND, RESIZED, SAVED_RANKS, LocalState
from rankguard.worker.discovery import edits, sharing
from rankguard.worker.discovery.search import Search, by_path
from rankguard.worker.discovery.values import encoding
from rankguard.worker.discovery.values.paths import is_under, prefixes_of, root_of, shown, split_path
from rankguard.worker.discovery.values.variables import FrameVariables, Variables
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.interpreter.frames import UNBOUND
from rankguard.worker.monitor.base import Monitor


def claim_items(search: Search, keys: Iterable[str]) -> set[str]:
    """Returns the keys of those that the script no longer has."""
    gone = set()
    for key in keys:
        path = key.removeprefix(FOUND)
        prefix, name = split_path(path)
        variables = search.variables([path]).get(prefix)
        value = search.value_at(path)
        is_yet_to_be_made = variables is not None and name in variables.names
        if search.runtime.ignored.has_path(path) or (value is UNBOUND and not is_yet_to_be_made):
            gone.add(key)
        elif key not in search.protected.items:
            sharing.share(search, path, None if value is UNBOUND else value)
    search.coverage.update()
    return gone


def restore(search: Search, monitor: Monitor, local_state: LocalState, gone_items: set[str]) -> None:
    from_checkpoint = SAVED_RANKS in local_state
    new, retyped = search.types.compare(local_state.get(edits.ENTRY_NAME), search.values())
    saved = by_path(local_state)
    with_entries = prefixes_of(saved).union(saved)
    retyped = [path for path in retyped if from_checkpoint and (path == root_of(path) or path in with_entries)]
    entries = {
        path: data
        for path, data in saved.items()
        if not (any(is_under(path, other) for other in retyped) or search.runtime.ignored.has_path(path))
    }
    if RESIZED in local_state:  # these are rank 0's, and no other rank is to draw or read the same
        own = (encoding.GENERATOR, encoding.ITERATOR)
        entries = {path: data for path, data in entries.items() if not encoding.has_tag(path, data, *own)}
    roots = search.variables([*entries, *search.item_paths])
    restorer = search.restorer(roots, entries)
    restorer.refillable = held_by_callers(search)
    restorer.run()
    for path in () if search.has_read_position else restorer.placed_by_set_up:
        monitor.note_inexact(shown(path), "this iterator gives other items each time that the set-up makes it")
    for path in restorer.missing_handles:
        monitor.inform(f"{shown(path)!r} was opened by a step, so calls to it do nothing until a step opens another")
    unused = restorer.unused
    gone = [*unused, *(key.removeprefix(FOUND) for key in gone_items)]
    if not from_checkpoint:
        for path, why in (dict.fromkeys(gone, "the set-up no longer has it") | restorer.failures).items():
            monitor.note_inexact(shown(path), why)
    elif text := edits.describe_edits(new, gone, [*retyped, *restorer.failures]):
        monitor.inform(text)
    lost = [*unused, *restorer.failures]
    restored = {path: data for path, data in entries.items() if not any(is_under(path, other) for other in lost)}
    if restored or search.item_paths:
        _watch_variables_of([*restored, *search.item_paths], roots)
        search.build(roots, restored, restorer.homes)


@contextlib.contextmanager
def keeping_values(search: Search) -> Iterator[None]:
    tree = search.tree
    tree.capture(thorough=True)
    before = search.entries
    yield
    tree.capture(thorough=True)
    now = search.entries
    moved = {root_of(path) for path, data in before.items() if now.get(path) != data}
    entries = {path: data for path, data in before.items() if root_of(path) in moved}
    entries = {path: data for path, data in entries.items() if not encoding.has_tag(path, data, encoding.ITERATOR)}
    if entries:
        restorer = search.restorer(search.variables(), entries)
        restorer.run()
        search.build(search.variables(), before, tree.homes | restorer.homes)


def put_back(search: Search, entries: LocalState) -> None:
    """For code between loops that runs again. What does not fit is left for `restore`."""
    if not (entries := by_path(entries)):
        return
    for frame in search.roots.stack():
        search.reach.add_code(frame.f_code, frame.f_globals)
    search.take_given(None)
    search.coverage.update()
    search.restorer(search.variables(entries) | search.roots.on_stack(), entries).run()


def held_by_callers(search: Search) -> set[int]:
    """A caller may have passed these on already, or be about to use them, as in `losses.append(train_epoch())`."""
    tree = search.tree
    nodes = (node for prefix in list(search.roots.frames)[:-1] for node in tree.roots[prefix].subtree()[1:])
    mutable = (node for node in nodes if search.kinds.of(node.value) in (Kind.SEQUENCE, Kind.MAPPING, Kind.OBJECT))
    return {id(node.value) for node in mutable if all(map(_is_parameter, tree.aliases.get(id(node.value), ())))}


def _is_parameter(node: Node) -> bool:
    variables = node.parent and node.parent.value
    return isinstance(variables, FrameVariables) and variables.is_parameter(node.key)


def _watch_variables_of(paths: Iterable[str], roots: dict[str, Variables]) -> None:
    """A variable that is not live here has entries if an earlier loop has changed what it holds."""
    for prefix, name in map(split_path, paths):
        if (variables := roots.get(prefix)) and variables.has(name) and name not in variables.names:
            variables.names.append(name)
