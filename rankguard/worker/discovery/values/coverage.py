"""What the protected items keep already. A variable that holds one of those is stored as a reference to it."""

from collections.abc import Hashable, Iterator
from typing import Any

from rankguard.worker.discovery.values.kinds import Kinds
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.local_state.stateful import is_object
from rankguard.worker.protected.items import Protected

PROTECTED = "protect:"  # opens the paths of protected objects
DATA = "item:"  # opens those of protected data, and of the arrays in any item
_VIEW = " (view)"


class Coverage:
    def __init__(self, protected: Protected, kinds: Kinds) -> None:
        self.shapes: set[tuple[int, ...]] = set()  # of the items' arrays
        self._protected = protected
        self._kinds = kinds
        self._parts: dict[int, object] = {}
        self._paths: dict[Hashable, str] = {}  # of arrays, by address
        self._paths_by_id: dict[int, str] = {}
        self._arrays: dict[str, Any] = {}
        self._seen: set[tuple[str, int]] = set()

    def update(self) -> bool:
        """Takes in the items that are new, and returns whether there are any."""
        self._parts = {id(part): part for part in self._kinds.inspector.covered()}
        saved_fields = self._kinds.saved_fields
        kept = {*self._parts, *(id(item.value) for item in self._protected.items.values())}
        self._kinds.saved_fields = {key: () for key, part in self._parts.items() if is_object(part)}
        self._kinds.saved_fields |= {key: names for key, names in saved_fields.items() if key in kept}
        items = {(key, id(item.value) if is_object(item.value) else 0) for key, item in self._protected.items.items()}
        for key, _ in sorted(items - self._seen):
            self._add(key, self._protected.items[key].value)
        has_new = bool(items - self._seen)
        self._seen = items
        return has_new

    def is_part(self, value: object) -> bool:
        """Whether it lies inside a protected object, as an optimizer's groups do."""
        return id(value) in self._parts

    def path_of(self, value: object, kind: Kind) -> str | None:
        for key, item in self._protected.items.items():
            if item.value is value and not is_object(value):
                return DATA + key
        if kind is Kind.ARRAY and (path := self._paths.get(self._kinds.inspector.address(value))):
            return path if value is self._arrays[path] else path + _VIEW
        return None

    def path_of_id(self, address: int) -> str | None:
        return self._paths_by_id.get(address)

    def value_at(self, path: str) -> Any:
        """Raises KeyError if there is none."""
        if path in self._arrays:
            return self._arrays[path]
        if path.endswith(_VIEW):
            return self._kinds.inspector.with_role(self._arrays[path.removesuffix(_VIEW)], "")
        return self._protected.items[path.removeprefix(DATA)].value

    def _add(self, key: str, value: Any) -> None:
        if not is_object(value):
            return
        state = self._protected.objects.read(value)
        is_model = self._kinds.inspector.kind_of(value) is Kind.OBJECT
        names = {name.lstrip("_") for name in state if isinstance(name, str)} if isinstance(state, dict) else set()
        self._kinds.saved_fields[id(value)] = set() if is_model else names
        if self._kinds.inspector.kind_of(value) is Kind.STATEFUL:  # an optimizer gets new arrays when it is loaded
            return
        for path, array in self._arrays_in(DATA + key, state):
            self._paths.setdefault(self._kinds.inspector.address(array), path)
            self._paths_by_id.setdefault(id(array), path)
            self._arrays[path] = array
            self.shapes.add(tuple(array.shape))

    def _arrays_in(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = self._kinds.of(value)
        if kind is Kind.ARRAY:
            yield path, value
        elif kind is Kind.MAPPING:
            for key, member in value.items():
                yield from self._arrays_in(f"{path}/{key}", member)
