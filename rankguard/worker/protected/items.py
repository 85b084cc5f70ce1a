"""The set of items that a script has passed to `job.protect()`, and what is known about them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from rankguard.errors import UsageError
from rankguard.state.format.local_state import FOUND, LocalState
from rankguard.state.format.rank_file import ItemMetadata
from rankguard.state.format.shards import Ranks
from rankguard.state.format.tree import Digest, Packed, Unpackable
from rankguard.worker.frameworks.interface import Framework, Objects
from rankguard.worker.local_state.stateful import is_object, is_stateful
from rankguard.worker.protected.api import PerGroup, PerRank, State
from rankguard.worker.protected.item import Item
from rankguard.worker.protected.shared_state_notes import SharedStateNotes
from rankguard.worker.protected.versions import version_of

_LARGE_BYTES = 64 << 10


class Protected:
    """All items of one attempt. As a LocalStateOwner, those that are rank-local."""

    def __init__(self, objects: Objects, framework: Framework, advise: Callable[[str], None]) -> None:
        self._advise = advise
        self.objects = objects
        self._recognize = framework.generator
        self.framework_name = framework.name
        self.items: dict[str, Item] = {}
        self._committed = 0  # items protected after the last commit belong to no commit index yet
        self.shared_notes = SharedStateNotes()

    def add(self, values: Mapping[str, object]) -> tuple[State, list[str]]:
        """Returns the new items, and their keys."""
        items = {}
        for name, given in values.items():
            key = name
            uses = 1
            while key in self.items:
                uses += 1
                key = f"{name} (protect number {uses})"
            value = given.value if isinstance(given, PerRank | PerGroup) else given
            generator = self._recognize(value)
            item = Item(
                key, value, is_rank_local=isinstance(given, PerRank) or generator is not None, generator=generator
            )
            self._adopt(item, given.group if isinstance(given, PerGroup) else None)
            items[name] = item
        for item in items.values():  # an optimizer may come before the model that says who holds its parameters
            self._examine(item)
            self.items[item.key] = item
        return State(items, self._assign), [item.key for item in items.values()]

    def add_found(self, key: str, value: object) -> Item:
        """A shared item that the script did not name. All ranks add it alike, outside the loops or between steps."""
        assert key.startswith(FOUND) and key not in self.items
        item = Item(key, value, is_rank_local=False, generator=None)
        self._adopt(item, None)
        self._examine(item)
        self.items[key] = item
        return item

    def drop_found(self, key: str) -> None:
        """All ranks do so alike, as a loop starts."""
        if self.is_committed(key):
            self._committed -= 1
        self.objects.release(self.items.pop(key).value)

    @property
    def is_empty(self) -> bool:
        return not self.items

    @property
    def same_structure(self) -> int:
        return self.shared_notes.same_structure

    def commit(self) -> None:
        self._committed = len(self.items)

    def is_committed(self, key: str) -> bool:
        """Whether copies and snapshots of the current commit index have this item."""
        return key in islice(self.items, self._committed)

    def committed_keys(self) -> list[str]:
        """Those of the shared items that belong to the current commit index."""
        return [item.key for item in islice(self.items.values(), self._committed) if not item.is_rank_local]

    def is_small(self, key: str) -> bool:
        """As a schedule is. An optimizer is empty at first, and does not stay so."""
        item = self.items[key]
        return not (item.is_large or hasattr(item.value, "param_groups") or hasattr(item.value, "parameters"))

    def has_new_items(self) -> bool:
        return self._committed < len(self.items)

    def shared(self, committed_only: bool = True) -> dict[str, Packed]:
        """Views of the items that are the same on all ranks."""
        items = list(self.items.values())[: self._committed if committed_only else None]
        return {item.key: item.read(self.objects) for item in items if not item.is_rank_local}

    def digests(
        self, items: Mapping[str, Packed], replicated_only: bool = False, recall: bool = False
    ) -> dict[str, dict[Ranks, Digest]]:
        """With `recall`, frozen weights are read only if they seem to have changed. An audit reads all."""
        for key, packed in items.items():
            item = self.items.get(key)
            versions = self.objects.frozen(item.value) if item and packed.large() else {}
            packed.forget_recalled()
            if item and recall:
                item.frozen.recall(packed, versions)
            packed.note_hashes(replicated_only)
            if item:
                item.frozen.note(packed, versions)
        return {key: packed.digests(replicated_only) for key, packed in items.items()}

    def pin(self) -> Callable[[], dict[str, Packed]] | None:
        """What `shared` gives now, for later. None unless all of it is immutable."""
        pinned = []
        for item in islice(self.items.values(), self._committed):
            if not item.is_rank_local:
                if (get_value := self.objects.pin(item.value)) is None:
                    return None
                pinned.append((item, get_value))
        return lambda: {item.key: replace(item, value=get_value()).read(self.objects) for item, get_value in pinned}

    def note_parts(self, items: Mapping[str, Packed]) -> None:
        """Call it between a step's start and its vote: in an update, it would count as a rank's own doing."""
        for packed in items.values():
            self.shared_notes.add(packed)

    def objects_among(self, keys: Iterable[str]) -> list[str]:
        """Those that are not data. Data counts as equal on all ranks; an object has to show it."""
        return [key for key in keys if self.items[key].is_state]

    def audited_among(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self.items[key].audited]

    def undeclared_among(self, keys: Iterable[str]) -> list[str]:
        """The models that neither a wrapper nor the script has declared to be equal among ranks."""
        items = (self.items[key] for key in keys)
        return [item.key for item in items if item.holders is None and self.objects.is_undeclared_model(item.value)]

    def note_never_finite(self, items: Mapping[str, Packed]) -> None:
        """Looks at the objects that are new."""
        new = set(list(self.items)[self._committed :])
        self.shared_notes.note_never_finite({key: items[key] for key in self.objects_among(items) if key in new})

    def metadata(self, items: Mapping[str, Packed]) -> ItemMetadata:
        return ItemMetadata(
            compared=self.objects_among(items),
            undeclared=[key for key in self.undeclared_among(items) if not key.startswith(FOUND)],
            never_finite=self.shared_notes.never_finite,
            layouts={key: self.items[key].layout for key in items},
            partitioned=[key for key in items if self.objects.is_partitioned(self.items[key].value)],
            exports=self._exports(),
            framework=self.framework_name,
        )

    def _exports(self) -> dict[str, Any]:
        """Where `rankguard.load` finds the parts of items that are rank-local."""
        exports: dict[str, Any] = {}
        for item in self.items.values():
            if item.is_rank_local and not item.generator:
                exports[item.key] = {"own": item.entry_name}
            if export := self.objects.export(item.value):
                exports.setdefault(item.key, {}).update(export)
        return exports

    def generator_objects(self) -> dict[str, object]:
        return {item.entry_name: item.value for item in self.items.values() if item.generator}

    def own_loaders(self) -> list[str]:
        """The rank-local items that give data and keep their place in it. Containers, as of modules, do not."""
        return [
            item.key
            for item in self.items.values()
            if item.is_rank_local
            and is_stateful(item.value)
            and isinstance(item.value, Iterable)
            and not hasattr(type(item.value), "__setitem__")
        ]

    def versions(self) -> dict[str, object]:
        """For each shared item, something cheap that shows nearly all of its changes."""
        return {item.key: version_of(item, self.objects) for item in self.items.values() if not item.is_rank_local}

    def overwrite(self, key: str, packed: Packed) -> None:
        self.items[key].write(self.objects, packed)

    def expect_rank_local(self) -> None:
        """They are about to be saved."""
        if data := [item.value for item in self.items.values() if item.is_rank_local and not item.is_state]:
            self.objects.expect(data)

    def save(self, local_state: LocalState) -> None:
        self.shared_notes.save(local_state)
        for item in self.items.values():
            if item.is_rank_local:
                data = item.generator.get() if item.generator else item.read(self.objects).to_bytes()
                local_state[item.entry_name] = data

    def load(self, local_state: LocalState) -> None:
        self.shared_notes.load(local_state)
        for item in self.items.values():
            if item.is_rank_local and item.entry_name in local_state:
                if item.generator:
                    item.generator.set(local_state[item.entry_name])
                else:
                    item.write(self.objects, Packed.from_bytes(local_state[item.entry_name]))

    def _assign(self, item: Item, value: object) -> None:
        if value is not item.value:
            if is_object(item.value) or is_object(value) or item.generator:
                raise UsageError(
                    f"cannot replace the object in state.{item.key}: after a fault the function builds the old "
                    "one again. Pass the new one to another job.protect(), between two loops."
                )
            if item.is_state and not item.was_read:
                self._note_unread(item)
            item.value = value.value if isinstance(value, PerRank | PerGroup) else value

    def _note_unread(self, item: Item) -> None:
        """Immutable state is restored as a new value, which a script that trains on its own variables never sees."""
        problem = (
            f"state.{item.key} is assigned, but was not read after job.protect(). After a fault, the script's own "
            f"variables have the set-up's values, so compute the new value from state.{item.key}"
        )
        if not any(other.was_read for other in self.items.values() if other.is_state):
            raise UsageError(problem)
        self._advise(problem)

    def _adopt(self, item: Item, group: object) -> None:
        try:
            item.holders = None if group is None else self.objects.ranks_in(group)
            self.objects.adopt(item.key, item.value, item.holders)
        except Unpackable as error:
            raise UsageError(f"cannot protect {item.key!r}: it is {error.what}") from None

    def _examine(self, item: Item) -> None:
        """Fills in what its value tells. Raises UsageError if it cannot be protected."""
        if item.generator:
            return
        if item.holders is None:
            item.holders = self.objects.holders(item.value)
        packed = item.read(self.objects)
        item.is_state = self.objects.is_state(item.value)
        item.audited = bool(packed.buffers) or item.is_state
        item.is_large = sum(map(len, packed.buffers)) > _LARGE_BYTES
        item.layout = self.objects.layout(item.value)
        if not item.is_rank_local:
            self.shared_notes.add(packed)
