"""The state that code between loops saw at one point: taking it, and putting it back when that code runs again."""

import contextlib
from collections.abc import Iterable
from types import CodeType
from typing import Any

from rankguard.state.format.local_state import FOLLOWS_DONOR, FOUND, LocalState
from rankguard.state.format.tree import Packed, size_of
from rankguard.state.memory.copies import StateCopy
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.local_state.stateful import is_stateful
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.protected.items import Protected
from rankguard.worker.recovery.found_state import FoundState
from rankguard.worker.recovery.repair import Repair

_SMALL_BYTES = 64 << 10  # such an item is always kept
_FEW_BYTES = 16 << 20  # of all items, which are then kept even for code that was not seen to use them
_MOST_BYTES = 256 << 20  # of the whole history
_USE_WEIGHTS = frozenset({"forward", "state_dict", "load_state_dict", "deepcopy"})

# Checkpoints store the entries under these names.
COUNTERS = "counters"
_SHARED = "shared/"
_OBJECTS = "objects/"
_NEWEST = "newest/"
_MODEL = "model/"
_FOR_ANY_SIZE = (FOUND, COUNTERS, _SHARED, _NEWEST, _MODEL, _OBJECTS + FOLLOWS_DONOR)


def uses_weights(function: CodeType) -> bool:
    return function.co_name in _USE_WEIGHTS


class KeptState:
    def __init__(
        self, monitor: Monitor, protected: Protected, found: FoundState, generators: RngSet, repair: Repair
    ) -> None:
        self._monitor = monitor
        self._protected = protected
        self._objects = protected.objects
        self._found = found
        self._generators = generators
        self._repair = repair
        self._small_keys: list[str] = []
        self._large_keys: list[str] = []
        self._size = 0
        # As at the last loop's end. The copy is the one that the rank holds until its next commit anyway.
        self._items: dict[str, Packed] | None = None
        self._of_objects: LocalState = {}

    @property
    def is_large(self) -> bool:
        return self._size >= _FEW_BYTES

    @property
    def hides_use(self) -> bool:
        """Whether the weights are plain arrays, as in JAX, whose use calls no method."""
        return any(item.is_state and not is_stateful(item.value) for item in self._protected.items.values())

    def note_loop_end(self, copy: StateCopy | None) -> None:
        items = copy.items if copy else self._protected.shared()
        sizes = {key: len(packed.skeleton) + size_of({key: packed}) for key, packed in items.items()}
        self._small_keys = [key for key, size in sizes.items() if size < _SMALL_BYTES and key in self._protected.items]
        self._large_keys = [key for key, size in sizes.items() if size >= _SMALL_BYTES]
        self._size = sum(sizes.values())
        self._items = copy.items if copy else None
        self._of_objects = self._read_objects()

    def note_outer_loop_end(self) -> None:
        """The code since the job's loop may have changed the weights, as by loading the best ones."""
        self._items = None
        if self._size <= _MOST_BYTES:
            self._items = self._protected.shared()
            for packed in self._items.values():
                packed.detach()
        self._of_objects = self._read_objects()

    def forget_loop_end(self) -> None:
        self._items = None
        self._of_objects = {}

    def small(self) -> LocalState:
        """The generators, the small protected items and which parameters train, as they are now."""
        own: LocalState = {}
        self._protected.save(own)
        entries = {name: data for name, data in own.items() if len(data) < _SMALL_BYTES}
        for key in self._small_keys:
            entries[_SHARED + key] = self._protected.items[key].read(self._objects).to_bytes()
        entries |= {_OBJECTS + name: data for name, data in self._read_objects().items() if _is_flags(name)}
        entries |= {_MODEL + key: b"" for key in _models(self._protected)}
        return entries | self._generators.states()

    def found_in(self, local_state: LocalState) -> LocalState:
        """The found values, with the large ones of a state that was just saved."""
        large = {name: data for name, data in local_state.items() if _is_large_found(name, data)}
        return self._found.small_values() | large

    def large(self, found: LocalState, bytes_kept: int, warns: bool) -> LocalState:
        """The large ones of `found`; and the other items, the buffers and the modes, as at the last loop's end."""
        if self._items and bytes_kept + self._size + sum(map(len, found.values())) <= _MOST_BYTES:
            entries = found | {_SHARED + key: self._items[key].to_bytes() for key in self._large_keys}
            return entries | {_OBJECTS + name: data for name, data in self._of_objects.items() if not _is_flags(name)}
        # Not an optimizer: the code that runs again may add the parameter group that its newest state has.
        items = self._protected.items
        keys = [key for key in self._large_keys if key in items and not hasattr(items[key].value, "param_groups")]
        if keys and warns:
            self._monitor.advise(
                f"code between the job's loops uses {', '.join(map(repr, keys))}, and runs again after a fault. It "
                f"then sees the newest weights, since no more than {_MOST_BYTES >> 20} MiB of earlier ones are kept; "
                "move that code to the end of the loop before it, with job.every()"
            )
        # Found values have no newest state to stand in, and `load_state_dict(best)` would fail without them.
        return (found if warns else {}) | {_NEWEST + key: b"" for key in keys}

    def put_back(self, entries: LocalState) -> None:
        items = self._protected.items
        keys = [*_under(_SHARED, entries), *_under(_NEWEST, entries), *_under(_MODEL, entries)]
        self._found.claim_items([key for key in keys if key.startswith(FOUND)])
        # What does not fit, as after an edit of the script, is left out. It is the resumed loop's load that counts.
        for key, data in _under(_SHARED, entries).items():
            if key in items:
                with contextlib.suppress(ValueError, KeyError, RuntimeError):
                    self._protected.overwrite(key, Packed.from_bytes(data))
        self._repair.load_early(list(_under(_NEWEST, entries)))
        if of_objects := _under(_OBJECTS, entries):
            self._objects.load(of_objects)
        self._protected.load(entries)
        self._found.put_back({name: data for name, data in entries.items() if name.startswith(FOUND)})
        self._generators.load(entries)

    def _read_objects(self) -> LocalState:
        entries: LocalState = {}
        self._objects.save(entries)
        return entries


def without_large(found: LocalState) -> LocalState:
    return {name: data for name, data in found.items() if not _is_large_found(name, data)}


def for_another_size(entries: LocalState, sharded_keys: Iterable[str]) -> LocalState:
    """Without what was rank 0's own. For a sharded item only the newest state can be cut anew."""
    kept = {name: data for name, data in entries.items() if name.startswith(_FOR_ANY_SIZE)}
    for key in sharded_keys:
        if kept.pop(_SHARED + key, None):
            kept[_NEWEST + key] = b""
    return kept


def module_structure(protected: Protected) -> dict[str, object]:
    """For each protected model, what no state dict brings back: its modules, their parameters' shapes and hooks."""
    models = _models(protected)
    return {
        key: [(name, *_parts_of(module)) for name, module in model.named_modules()] for key, model in models.items()
    }


def _models(protected: Protected) -> dict[str, Any]:
    return {key: item.value for key, item in protected.items.items() if hasattr(item.value, "named_modules")}


def _is_flags(name: str) -> bool:
    return name.startswith(FOLLOWS_DONOR)


def _parts_of(module: Any) -> tuple[object, ...]:
    shapes = [(name, parameter.shape) for name, parameter in module.named_parameters(recurse=False)]
    hooks = [
        len(member) for name, member in vars(module).items() if name.endswith("_hooks") and isinstance(member, dict)
    ]
    return id(module), type(module), shapes, hooks


def _is_large_found(name: str, data: bytes) -> bool:
    return name.startswith(FOUND) and len(data) >= _SMALL_BYTES


def _under(prefix: str, entries: LocalState) -> LocalState:
    return {name.removeprefix(prefix): data for name, data in entries.items() if name.startswith(prefix)}
