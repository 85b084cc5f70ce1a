"""The items that a script passes to `job.protect()`: reading them, and writing state back into them."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rankguard.errors import CheckpointError, UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.state.format.rank_file import Notes
from rankguard.state.format.reader import SavedState
from rankguard.state.format.shards import Ranks, common
from rankguard.state.format.tree import Gone, Packed, Unpackable, pack, unpack
from rankguard.state.memory.copies import Copy
from rankguard.worker.frameworks.interface import FIXED_LAYOUT, FRAMEWORKS, Framework, Objects
from rankguard.worker.local_state.loader_position import is_stateful
from rankguard.worker.local_state.rng import Generator
from rankguard.worker.protected.shared_state_notes import SharedStateNotes

_SCALARS = (type(None), bool, int, float, str)
_WHAT_CAN = (
    "An item is an object with state_dict() and load_state_dict(), a random generator, or data: "
    "tensors, arrays, numbers and strings, alone or in lists, dicts and JAX's pytrees."
)


@dataclass(frozen=True)
class _PerRank:
    value: object


def per_rank(value: object) -> Any:
    """Commit indices an item of `job.protect()` as one that differs between ranks. Change it before `job.update()`."""
    return _PerRank(value)


@dataclass(frozen=True)
class _PerGroup:
    value: object
    group: object


def per_group(value: object, group: object) -> Any:
    """Commit indices an item of `job.protect()` as one that only the ranks of `group` share: a pipeline stage, or experts.

    `group` is a process group, a device mesh or a list of ranks, and has this rank in it. Other ranks name theirs.
    """
    return _PerGroup(value, group)


@dataclass
class _Item:
    key: str  # its name, numbered if an earlier protect() used that too
    value: Any
    own: bool
    generator: Generator | None
    is_state: bool = False  # an object, or a pytree that held JAX's arrays from the start
    was_read: bool = False  # through the State
    audited: bool = False  # an object, or data that held arrays from the start; a history of losses is neither
    holders: Ranks | None = None  # None if only its shards can tell
    layout: str = ""

    @property
    def leaf(self) -> str:
        return f"item/{self.key}"


class State:
    """The protected items, as attributes that can be read and assigned."""

    _items: dict[str, _Item]
    _assign: Callable[[_Item, object], None]

    def __init__(self, items: dict[str, _Item], assign: Callable[[_Item, object], None]) -> None:
        vars(self).update(_items=items, _assign=assign)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_items", ()):
            raise AttributeError(f"{name!r} was not passed to job.protect()")
        self._items[name].was_read = True
        return self._items[name].value

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._items:
            raise UsageError(f"cannot assign state.{name}: pass {name}=... to job.protect() first")
        self._assign(self._items[name], value)

    def __repr__(self) -> str:
        return f"State({', '.join(self._items)})"


class Protected:
    """All items of one entry of the function. As a LocalStateOwner, those that are rank-local."""

    def __init__(self, objects: Objects, framework: Framework, advise: Callable[[str], None]) -> None:
        self._advise = advise
        self._objects = objects
        self._recognize, self._framework = framework.generator, framework.name
        self._items: dict[str, _Item] = {}
        self._committed = 0  # items protected after the last commit belong to no commit index yet
        self._holding = SharedStateNotes()

    def add(self, values: Mapping[str, object]) -> tuple[State, list[str]]:
        """Returns the new items, and their keys."""
        items = {}
        for name, given in values.items():
            key, uses = name, 1
            while key in self._items:
                uses += 1
                key = f"{name} (protect number {uses})"
            value = given.value if isinstance(given, _PerRank | _PerGroup) else given
            generator = self._recognize(value)
            item = _Item(key, value, own=isinstance(given, _PerRank) or generator is not None, generator=generator)
            self._adopt(item, given.group if isinstance(given, _PerGroup) else None)
            items[name] = item
        for item in items.values():  # an optimizer may come before the model that says who holds its parameters
            self._vet(item)
            self._items[item.key] = item
        return State(items, self._assign), [item.key for item in items.values()]

    @property
    def is_empty(self) -> bool:
        return not self._items

    @property
    def same_structure(self) -> int:
        return self._holding.same_structure

    def commit(self) -> None:
        self._committed = len(self._items)

    def has_new_items(self) -> bool:
        return self._committed < len(self._items)

    def shared(self, committed_only: bool = True, fetch: bool = True) -> dict[str, Packed]:
        """Views of the items that are the same on all ranks. `fetch` is as for `pack`."""
        items = list(self._items.values())[: self._committed if committed_only else None]
        return {item.key: self._pack(item, fetch) for item in items if not item.own}

    def hold(self) -> Callable[[], dict[str, Packed]] | None:
        """What `shared` gives now, for later. None unless all of it is immutable."""
        held = []
        for item in list(self._items.values())[: self._committed]:
            if not item.own:
                if (list_saved := self._objects.hold(item.value)) is None:
                    return None
                held.append((item, list_saved))
        return lambda: {item.key: self._pack(replace(item, value=list_saved())) for item, list_saved in held}

    def note_parts(self, items: Mapping[str, Packed]) -> None:
        """Call it between a top and the next vote: in an update, it would count as a rank's own doing."""
        for packed in items.values():
            self._holding.add(packed)

    def objects_among(self, keys: Iterable[str]) -> list[str]:
        """Those that are not data. Data counts as equal on all ranks; an object has to show it."""
        return [key for key in keys if self._items[key].is_state]

    def audited_among(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self._items[key].audited]

    def unvouched_among(self, keys: Iterable[str]) -> list[str]:
        return [
            key for key in keys if self._items[key].holders is None and self._objects.is_bare(self._items[key].value)
        ]

    def note_never_finite(self, items: Mapping[str, Packed]) -> None:
        """Looks at the objects that are new."""
        new = set(list(self._items)[self._committed :])
        self._holding.note_never_finite({key: items[key] for key in self.objects_among(items) if key in new})

    def notes(self, items: Mapping[str, Packed]) -> Notes:
        return Notes(
            compared=self.objects_among(items),
            unvouched=self.unvouched_among(items),
            never_finite=self._holding.never_finite,
            layouts={key: self._items[key].layout for key in items},
            partitioned=[key for key in items if self._objects.is_partitioned(self._items[key].value)],
            exports=self._exports(),
            framework=self._framework,
        )

    def _exports(self) -> dict[str, Any]:
        """Where `rankguard.load` finds the parts of items that are rank-local."""
        exports: dict[str, Any] = {}
        for item in self._items.values():
            if item.own and not item.generator:
                exports[item.key] = {"own": item.leaf}
            if keys := self._objects.export(item.value):
                exports.setdefault(item.key, {})["keys"] = keys
        return exports

    def generator_objects(self) -> dict[str, object]:
        return {item.leaf: item.value for item in self._items.values() if item.generator}

    def own_loaders(self) -> list[str]:
        """The rank-local items that give data and keep their place in it. Containers, as of modules, do not."""
        return [
            item.key
            for item in self._items.values()
            if item.own
            and is_stateful(item.value)
            and isinstance(item.value, Iterable)
            and not hasattr(type(item.value), "__setitem__")
        ]

    def versions(self) -> dict[str, object]:
        """For each shared item, something cheap that shows many of its changes."""
        return {item.key: self._version(item) for item in self._items.values() if not item.own}

    def fetch(self, saved: SavedState, key: str, rank: int, world_size: int) -> Packed | None:
        """An item of a saved state, in the layout that it has now. None if either side lacks it."""
        item, resized = self._items.get(key), saved.size != world_size
        contents = saved.rank_file(source := 0 if resized else rank).contents
        if item is None or item.own or key not in contents.skeletons:
            return None
        if contents.notes.framework != self._framework:
            raise UsageError(f"cannot load {key!r}: a {FRAMEWORKS.get(contents.notes.framework)} job has saved it")
        if not resized and contents.notes.layouts[key] == item.layout:
            return saved.packed(key, rank)
        if contents.notes.layouts[key].startswith(FIXED_LAYOUT):
            raise UsageError(f"cannot load {key!r}: it was split within sub-groups, so it fits only the same layout")
        if (
            resized
            and key in contents.holders
            and key not in contents.notes.partitioned
            and saved.differs_by_group(key)
        ):
            raise UsageError(
                f"cannot load {key!r} on {world_size} ranks: each group of the {saved.size} that saved it had its own"
            )
        try:
            state = self._objects.reshard(item.value, saved.whole(key, source), contents.notes.exports.get(key, {}))
        except CheckpointError as error:
            raise UsageError(f"cannot load {key!r}: {error}") from None
        self._write(item, pack(state, self._objects))
        (packed := self._pack(item)).detach()
        self._holding.note_never_finite({key: packed})
        return packed

    def restore(self, copy: Copy, keys: list[str]) -> None:
        for key in keys:
            if key in copy.items:
                self._write(self._items[key], copy.items[key])

    def overwrite(self, key: str, packed: Packed) -> None:
        self._write(self._items[key], packed)

    def verify(self, copy: Copy, complete: bool) -> None:
        """Code after protect() runs again too, and may have changed what was restored. The copy wins."""
        if missing := [key for key in copy.notes.layouts if key not in self._items]:
            raise UsageError(f"{missing[0]!r} is in the state that the job resumes from, but is not protected now")
        if complete and (
            new := [item.key for item in self._items.values() if not item.own and item.key not in copy.items]
        ):
            raise UsageError(f"{new[0]!r} is protected, but is not in the checkpoint that the job resumes from")
        if changed := self._differing(copy, list(copy.items)):
            self.restore(copy, changed)
            if wrong := self._differing(copy, list(copy.items)):
                raise UsageError(
                    f"cannot restore {wrong[0]!r}: after loading its state, it holds other values. Check that its "
                    "load_state_dict() takes all that state_dict() gives, and that no two items share memory."
                )
        self.note_parts(copy.items)
        self.commit()

    def save(self, leaves: LocalState) -> None:
        self._holding.save(leaves)
        for item in self._items.values():
            if item.own:
                leaves[item.leaf] = item.generator.get() if item.generator else self._pack(item).to_bytes()

    def load(self, leaves: LocalState) -> None:
        self._holding.load(leaves)
        for item in self._items.values():
            if item.own and item.leaf in leaves:
                if item.generator:
                    item.generator.set(leaves[item.leaf])
                else:
                    self._write(item, Packed.from_bytes(leaves[item.leaf]))

    def _differing(self, copy: Copy, keys: list[str]) -> list[str]:
        return [key for key in keys if self._pack(self._items[key]).digests() != copy.digests[key]]

    def _assign(self, item: _Item, value: object) -> None:
        if value is not item.value:
            if is_stateful(item.value) or is_stateful(value) or item.generator:
                raise UsageError(
                    f"cannot replace the object in state.{item.key}: after a fault the function builds the old "
                    "one again. Pass the new one to another job.protect(), between two loops."
                )
            if item.is_state and not item.was_read:
                self._note_unread(item)
            item.value = value.value if isinstance(value, _PerRank | _PerGroup) else value

    def _note_unread(self, item: _Item) -> None:
        """Immutable state is restored as a new value, which a script that trains on its own variables never sees."""
        problem = (
            f"state.{item.key} is assigned, but was not read after job.protect(). After a fault, the script's own "
            f"variables have the set-up's values, so compute the new value from state.{item.key}"
        )
        if not any(other.was_read for other in self._items.values() if other.is_state):
            raise UsageError(problem)
        self._advise(problem)

    def _adopt(self, item: _Item, group: object) -> None:
        try:
            item.holders = None if group is None else self._objects.ranks_in(group)
            self._objects.adopt(item.key, item.value, item.holders)
        except Unpackable as error:
            raise UsageError(f"cannot protect {item.key!r}: it is {error.what}") from None

    def _vet(self, item: _Item) -> None:
        if item.generator:
            return
        if item.holders is None:
            item.holders = self._objects.holders(item.value)
        packed = self._pack(item)
        item.is_state = self._objects.is_state(item.value)
        item.audited = bool(packed.buffers) or item.is_state
        item.layout = self._objects.layout(item.value)
        if not item.own:
            self._holding.add(packed)

    def _pack(self, item: _Item, fetch: bool = True) -> Packed:
        stateful = is_stateful(item.value)
        try:
            packed = pack(self._objects.read(item.value) if stateful else item.value, self._objects, fetch)
        except Unpackable as error:
            where = f"{item.key}{'.state_dict()' * stateful}{error.path}" if stateful or error.path else "it"
            raise UsageError(f"cannot protect {item.key!r}: {where} is {error.what}. {_WHAT_CAN}") from None
        except Gone as error:
            raise Gone(f"cannot save {item.key!r}: {error}") from None
        packed.holders = common(s.mesh for s in packed.shards.values()) if item.holders is None else item.holders
        return packed

    def _write(self, item: _Item, packed: Packed) -> None:
        if is_stateful(item.value):
            self._objects.write(item.value, packed)
        else:
            item.value = self._fill(item.value, unpack(packed, self._objects), nested=False)

    def _fill(self, target: Any, source: Any, nested: bool) -> Any:
        """Writes in place where it can: the script may hold the item under another name too."""
        if (filled := self._objects.fill(target, source, nested)) is not None:
            return filled
        if type(target) is not type(source):
            return source
        if isinstance(target, np.ndarray):
            if nested or (target.shape, target.dtype, target.flags.writeable) != (
                source.shape,
                source.dtype,
                True,
            ):
                return source
            target[...] = source
        elif isinstance(target, dict):
            members = {key: self._fill(target.get(key), value, nested=True) for key, value in source.items()}
            target = source if nested else target  # nested ones may be one object twice, as in [{}] * 2
            target.clear()
            target.update(members)
        elif isinstance(target, list | tuple):
            merged = [self._fill(old, new, nested=True) for old, new in zip(target, source, strict=False)]
            merged += source[len(target) :]
            if nested or isinstance(target, tuple):
                return type(target)(merged)
            target[:] = merged
        elif isinstance(target, set | deque) and not nested:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(source)
        else:
            return source
        return target

    def _version(self, item: _Item) -> object:
        if isinstance(value := item.value, _SCALARS):
            return repr(value)  # NaN equals itself as text
        return (
            len(value) if isinstance(value, list | dict | set) and not item.is_state else self._objects.version(value)
        )
