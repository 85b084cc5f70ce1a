"""The nodes of arrays that can be written in place. Those under one variable are checked in one go."""

from rankguard.worker.discovery.values.encoding import ARRAY
from rankguard.worker.discovery.watch.context import Origin
from rankguard.worker.discovery.watch.node import Node
from rankguard.worker.frameworks.inspection import ArrayWatch, Inspector

_MOST_WATCHED = 256  # of a variable's arrays, until one of them changes
_RECHECKED_BYTES = 64 << 20


class ArrayNode(Node):
    is_new = False  # it is not the array that the set-up has made
    group: "ArrayGroup | None" = None

    def open(self, origin: Origin) -> None:
        if not origin.is_given:
            self.is_new = True
            self.write()
        elif saved := self.take_saved():
            self.is_new = not saved.startswith(ARRAY)
        elif origin is Origin.REPLAYED and tuple(self.value.shape) in self.table.context.coverage.shapes:
            self.write()  # most likely a copy of weights, which a later attempt may not have

    def poll(self) -> None:
        for node in self.group.changed() if self.group else ():
            node.write()

    def write(self) -> None:
        if self.table.inspector.expect([self.value]):
            self.table.unwritten[self] = self._write_now
            self.note_change()
        else:
            self._write_now()

    def _write_now(self) -> None:
        data = self.table.codec.encode(self.value)
        self.store(data if self.is_new else ARRAY + data)

    def drop(self) -> None:
        self.table.unwritten.pop(self, None)
        if self.group:
            self.group.remove(self)
        super().drop()


class ArrayGroup:
    def __init__(self, inspector: Inspector) -> None:
        self.is_active = False  # one of them has been written in place
        self.is_stale = True
        self._inspector = inspector
        self._nodes: dict[ArrayNode, None] = {}
        self._watched: list[ArrayNode] = []
        self._is_sampled = False
        self._watch: ArrayWatch | None = None
        self._thorough_watch: ArrayWatch | None = None
        self._is_thorough = False

    def add(self, node: ArrayNode) -> None:
        node.group = self
        self._nodes[node] = None
        self.is_stale = True

    def remove(self, node: ArrayNode) -> None:
        self._nodes.pop(node, None)
        self.is_stale = True

    def changed(self) -> list[ArrayNode]:
        if not self._watch or self._nodes.keys().isdisjoint(self._watched):
            return []
        indices, may_be_more = self._watch()
        found = [self._watched[index] for index in indices if self._watched[index] in self._nodes]
        if not found:
            return []
        self.is_stale |= self._is_sampled
        self.is_active = True
        return list(self._nodes) if may_be_more or self._is_sampled else found

    def recheck(self) -> list[ArrayNode]:
        indices, may_be_hidden = self._thorough_watch() if self._thorough_watch else ([], False)
        if not may_be_hidden:
            return []
        self._is_thorough = True
        self.is_active = True
        self.is_stale = True
        return [self._watched[index] for index in indices if self._watched[index] in self._nodes]

    def renew(self, mutated: frozenset[str]) -> None:
        """`mutated` are the names whose contents the loop's code changes."""
        inspector = self._inspector
        nodes = list(self._nodes)
        named = [node.value for node in nodes if node.place.names[-1] in mutated]
        self._is_thorough |= bool(named) and inspector.is_hidden_write(named[0], mutated)
        self._is_sampled = len(nodes) > _MOST_WATCHED and not (self.is_active or self._is_thorough or named)
        self._watched = nodes[:: len(nodes) // _MOST_WATCHED + 1] if self._is_sampled else nodes
        arrays = [node.value for node in self._watched]
        self._watch = inspector.watch(arrays, self._is_thorough) if arrays else None
        self._thorough_watch = None
        if arrays and not (self._is_thorough or nodes[0].is_new):
            size = sum(array.nbytes for array in arrays if inspector.can_hide_write(array))
            if 0 < size <= _RECHECKED_BYTES:
                self._thorough_watch = inspector.watch(arrays, thorough=True)
        self.is_stale = False
