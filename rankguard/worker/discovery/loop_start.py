"""Takes found state back to an earlier commit of the running loop, with no new set-up.

A value has an entry only once it has changed. So what had not changed by then first gets its value from the set-up.
"""

import contextlib
from typing import Any, NamedTuple, TypeVar

from rankguard.errors import CannotRestore, CannotStay
from rankguard.state.format.local_state import LocalState
from rankguard.worker.discovery.giving_back import give_back_items
from rankguard.worker.discovery.resuming import held_by_callers
from rankguard.worker.discovery.search import Search, by_path
from rankguard.worker.discovery.values.construction import NotRestorable
from rankguard.worker.discovery.values.encoding import (
    ARRAY,
    ASYNC_HANDLE,
    GENERATOR,
    ITERATOR,
    LONG,
    REFERENCE,
    has_tag,
)
from rankguard.worker.discovery.values.kinds import has_stable_keys, path_segment
from rankguard.worker.discovery.values.paths import is_under, prefixes_of, root_of, shown
from rankguard.worker.discovery.values.variables import FrameVariables
from rankguard.worker.discovery.watch.arrays import ArrayNode
from rankguard.worker.discovery.watch.holder import Holder, watched_members
from rankguard.worker.discovery.watch.leaves import GeneratorNode, IteratorNode
from rankguard.worker.discovery.watch.long_containers import LongContainer
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.frameworks.inspection import Kind

T = TypeVar("T")

_MOST_COPIED_BYTES = 64 << 20  # of the arrays that the loop's code can write in place
_SMALL_BYTES = 1 << 10
_MOST_COPIED_ELEMENTS = 1 << 20  # of one container


class _Members(NamedTuple):
    holder: Any
    kind: Kind
    root: str
    members: dict[Any, Any]


class LoopStart:
    """What the set-up has left in the watched values. Make it as a loop starts, before any state is restored."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._kinds = search.kinds
        self._holders: dict[str, _Members] = {}  # by path, parents first
        self._entries: LocalState = {}  # by path, for values that change in place
        self._bytes = 0
        written = search.loop_uses.grown | search.loop_uses.mutated
        for node in search.tree.nodes():
            with contextlib.suppress(NotRestorable, CannotRestore):  # a rank then cannot go back past its first change
                self._note(node, is_written=not written.isdisjoint(node.place.names) or self._trainer_may_write(node))

    def rewind(self, local_state: LocalState, items_have_changed: bool) -> None:
        search = self._search
        problems = len(search.context.problems)
        self._follow_new_paths()
        search.tree.at_vote = False
        search.tree.at_step_start = False
        search.tree.capture(thorough=True)
        now = search.entries
        target = by_path(local_state)
        differing = {path for path in now | target if now.get(path) != target.get(path)}
        differing |= {path for path, data in now.items() if data == ASYNC_HANDLE}  # it may be of the broken step
        if not (differing or items_have_changed):
            return
        if len(search.context.problems) > problems:
            raise _cannot_go_back(search.context.problems[problems].place.path)
        differing -= give_back_items(search, differing, target)
        roots = set(map(root_of, differing))
        from_start = {path: data for path, data in self._entries.items() if root_of(path) in roots}
        from_start = {path: data for path, data in from_start.items() if path not in target and path in differing}
        put_back = self._put_back_members(roots, differing, target)
        in_state_dicts = {node.place.path for node in self._arrays_in_state_dicts()}
        for path in differing.difference(target, from_start):
            is_in_place = has_tag(path, now[path], ARRAY, GENERATOR) or path in in_state_dicts
            is_covered = path in put_back or any(at in put_back or at in target for at in prefixes_of([path]))
            if is_in_place or not is_covered:
                raise _cannot_go_back(path)
        entries = {
            path: data
            for path, data in target.items()
            if (root_of(path) in roots or has_tag(path, data, REFERENCE))
            and (path in differing or not has_tag(path, data, ITERATOR))
        }
        restorer = search.restorer(search.variables(entries), entries | from_start)
        restorer.refillable = held_by_callers(search)
        restorer.drops_new_fields = True
        restorer.run()
        if failed := [*restorer.failures, *restorer.placed_by_set_up]:
            raise _cannot_go_back(failed[0])
        search.build(search.variables(target), target, search.tree.homes | restorer.homes)

    def _follow_new_paths(self) -> None:
        """A value with two names may be kept under the other one since the tree was built again."""
        for node in self._search.tree.nodes():
            old = node.place.path
            new = node.target
            if new and not node.is_changed and (old in self._holders or old in self._entries):
                holders = _moved(self._holders, old, new).items()
                self._holders = {
                    path: start._replace(root=root_of(new)) if is_under(path, new) else start for path, start in holders
                }
                self._entries = _moved(self._entries, old, new)

    def _trainer_may_write(self, node: Node) -> bool:
        """Its library's code is not read, so all that is small and no data counts."""
        if not self._search.runtime.is_of_trainer or node.place.in_data_source:
            return False
        return isinstance(node, ArrayNode) and node.value.nbytes <= _SMALL_BYTES

    def _note(self, node: Node, is_written: bool) -> None:
        place = node.place
        value = node.value
        codec = self._search.context.codec
        if isinstance(node, Holder) and not node.made_as and node.kind is not Kind.TUPLE:
            self._holders[place.path] = _Members(value, node.kind, place.root, node.members)
        elif isinstance(node, LongContainer) and is_written and len(value) <= _MOST_COPIED_ELEMENTS:
            kind = self._kinds.of(value)
            self._holders[place.path] = _Members(value, kind, place.root, self._kinds.members(value, kind))
        elif node.is_changed:
            return
        elif isinstance(node, ArrayNode) and is_written and self._bytes + value.nbytes <= _MOST_COPIED_BYTES:
            self._bytes += value.nbytes
            self._entries[place.path] = ARRAY + codec.encode(value)
        elif isinstance(node, GeneratorNode) and (generator := codec.generator(value)):
            self._entries[place.path] = GENERATOR + generator.get()
        elif isinstance(node, IteratorNode) and (position := self._search.context.iterators.position_of(value)):
            self._entries[place.path] = ITERATOR + position

    def _put_back_members(self, roots: set[str], differing: set[str], target: LocalState) -> set[str]:
        """Returns the paths that now have what they had at the loop's start, with all that lies under them."""
        put_back: set[str] = set()
        replaced: set[str] = set()
        for path, start in self._holders.items():
            kind = start.kind
            if not (kind is Kind.VARIABLES or start.root in roots) or target.get(path, b"").startswith(LONG):
                continue
            # Nothing has watched a holder since another value took its place.
            was_away = path in replaced or not replaced.isdisjoint(prefixes_of([path]))
            live = watched_members(self._search.context, start.holder, kind)
            paths = {key: path + path_segment(kind, key) for key in live | start.members}
            stale = {key for key, at in paths.items() if at in differing or (was_away and at not in target)}
            if kind in (Kind.SEQUENCE, Kind.STATEFUL) and path not in target:
                stale = set(paths) if was_away or path in differing or kind is Kind.STATEFUL else stale
            stale |= start.members.keys() - live.keys() if was_away or path in differing else set()
            new = [key for key in live if key not in start.members and (kind is not Kind.VARIABLES or key in stale)]
            dropped = [] if path in target else new  # else the entry has the keys
            changed = {key: old for key, old in start.members.items() if key in stale and live.get(key, ...) is not old}
            if kind is Kind.MAPPING and not has_stable_keys(start.holder) and (changed or dropped):
                continue
            self._set_members(start, live, changed, dropped)
            replaced.update(paths[key] for key in changed)
            put_back.update(paths[key] for key in (*changed, *dropped))
            # One that was changed and changed back has an entry too.
            put_back.update(paths[key] for key in stale if self._kinds.of(live.get(key)) is Kind.PLAIN)
            if path in differing and path not in target and kind is not Kind.VARIABLES:
                put_back.add(path)
        return put_back

    def _set_members(self, start: _Members, live: dict[Any, Any], changed: dict[Any, Any], dropped: list[Any]) -> None:
        holder = start.holder
        if start.kind is Kind.VARIABLES:
            for name, value in changed.items():
                holder.write(name, value)
            for name in dropped:
                if isinstance(holder, FrameVariables):
                    holder.write(name, None)  # a local cannot be unbound
                else:
                    del holder.values[name]
        elif changed or dropped:
            for name in reversed(dropped) if start.kind in (Kind.OBJECT, Kind.FUNCTION) else ():
                self._kinds.delete(holder, start.kind, name)
            members = {key: member for key, member in (start.members | live | changed).items() if key not in dropped}
            self._search.context.codec.builder.fill(holder, start.kind, members)

    def _arrays_in_state_dicts(self) -> list[Node]:
        """The state_dict from the loop's start only views them."""
        return [node for node in self._search.tree.nodes() if isinstance(node, ArrayNode) and node.place.in_state_dict]


def _moved(values: dict[str, T], old: str, new: str) -> dict[str, T]:
    return {new + path.removeprefix(old) if is_under(path, old) else path: value for path, value in values.items()}


def _cannot_go_back(path: str) -> CannotStay:
    return CannotStay(f"`{shown(path)}` has changed in a way that cannot be taken back in place")
