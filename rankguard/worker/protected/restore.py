"""Puts shared state, such as a model's and an optimizer's, back into the items of a new attempt.

From a donor, the state comes as a whole `StateCopy`. From a snapshot or a checkpoint, `load_saved_item` loads it one
item at a time. Either way `verify_restored` checks it before the first step.
"""

from collections.abc import Container, Iterable

from rankguard.errors import CheckpointError, UsageError
from rankguard.state.format.device_buffer import address_of
from rankguard.state.format.local_state import FOUND
from rankguard.state.format.rank_file import RankFileHeader
from rankguard.state.format.reader import SavedState
from rankguard.state.format.tree import Packed, Raw, hash_of, pack
from rankguard.state.memory.copies import StateCopy
from rankguard.worker.frameworks.interface import FIXED_LAYOUT, FRAMEWORKS
from rankguard.worker.protected.items import Protected


def load_saved_item(protected: Protected, saved: SavedState, key: str, rank: int, world_size: int) -> Packed | None:
    """Loads an item of a saved state, and returns it in the layout that it has now. None if either side lacks it."""
    item = protected.items.get(key)
    resized = saved.size != world_size
    saved_rank = 0 if resized else rank
    header = saved.rank_file(saved_rank).header
    if item is None or item.is_rank_local or key not in header.skeletons:
        return None
    if header.metadata.framework != protected.framework_name:
        raise UsageError(f"cannot load {key!r}: a {FRAMEWORKS.get(header.metadata.framework)} job has saved it")
    if not resized and header.metadata.layouts[key] == item.layout:
        packed = saved.packed(key, rank)
        protected.overwrite(key, packed)
        return packed
    _check_can_reshard(saved, header, key, world_size)
    objects = protected.objects
    try:
        state = objects.reshard(item.value, saved.whole(key, saved_rank), header.metadata.exports.get(key, {}))
    except CheckpointError as error:
        raise UsageError(f"cannot load {key!r}: {error}") from None
    item.write(objects, pack(state, objects))
    packed = item.read(objects)
    packed.detach()
    protected.shared_notes.note_never_finite({key: packed})
    return packed


def require_protected(protected: Protected, saved_keys: Iterable[str]) -> None:
    if missing := [key for key in saved_keys if key not in protected.items]:
        raise UsageError(f"{missing[0]!r} is in the state that the job resumes from, but is not protected now")


def weights_for(protected: Protected, key: str, packed: Packed) -> dict[int, Raw]:
    """By index, views of the large arrays that loading `packed` would overwrite."""
    item = protected.items[key]
    if not (addresses := protected.objects.weights(item.value)):
        return {}
    live = item.read(protected.objects)
    if live.skeleton != packed.skeleton:
        return {}
    return {index: live.buffers[index] for index in live.large() if address_of(live.buffers[index]) in addresses}


def intact_items(protected: Protected, copy: StateCopy) -> set[str]:
    """Those that hold the copy's state already."""
    live = _read(protected, copy.items)
    return {key for key, digests in protected.digests(live).items() if digests == copy.digests[key]}


def verify_restored(protected: Protected, copy: StateCopy, intact: Container[str], complete: bool) -> None:
    """With `complete`, the copy must have every item that the script has named."""
    for key, item in protected.items.items():
        if complete and key not in copy.items and not item.is_rank_local and not key.startswith(FOUND):
            raise UsageError(f"{key!r} is protected, but is not in the checkpoint that the job resumes from")
    loaded = _read(protected, (key for key in copy.items if key not in intact))
    overlapping = _overlapping(loaded.values())
    for key, live in loaded.items():
        if live.skeleton == copy.items[key].skeleton:
            _take_hashes(protected, key, live, copy.items[key], overlapping)
    for key, digests in protected.digests(loaded).items():
        if digests != copy.digests[key]:
            raise UsageError(
                f"cannot restore {key!r}: after loading its state, it holds other values. Check that its "
                "load_state_dict() takes all that state_dict() gives, and that no two items share memory."
            )
    protected.note_parts(copy.items)
    protected.commit()


def _check_can_reshard(saved: SavedState, header: RankFileHeader, key: str, world_size: int) -> None:
    if header.metadata.layouts[key].startswith(FIXED_LAYOUT):
        raise UsageError(f"cannot load {key!r}: it was split within sub-groups, so it fits only the same layout")
    is_per_group = key in header.holders and key not in header.metadata.partitioned
    if saved.size != world_size and is_per_group and saved.differs_by_group(key):
        raise UsageError(
            f"cannot load {key!r} on {world_size} ranks: each group of the {saved.size} that saved it had its own"
        )


def _read(protected: Protected, keys: Iterable[str]) -> dict[str, Packed]:
    return {key: protected.items[key].read(protected.objects) for key in keys if key in protected.items}


def _take_hashes(protected: Protected, key: str, live: Packed, source: Packed, overlapping: Container[int]) -> None:
    """An array that has the source's very memory needs no second hash, unless a load may have written to it."""
    large = live.large()
    is_as_given = bool(large) and protected.objects.loads_as_given(protected.items[key].value)
    for index in large:
        address = address_of(live.buffers[index])
        if is_as_given and address == address_of(source.buffers[index]) and address not in overlapping:
            live.hashes[index] = source.hashes[index]
        elif index in source.recalled:  # that hash may be out of date, but it is the one that the other ranks have
            of_device = live.is_of_device(index)
            found = hash_of(live.buffers[index], of_device)
            is_same = found == source.hashes[index] or found == hash_of(source.buffers[index], of_device)
            live.hashes[index] = source.hashes[index] if is_same else found


def _overlapping(items: Iterable[Packed]) -> set[int]:
    """The addresses of the large buffers that share memory with another."""
    buffers = [packed.buffers[index] for packed in items for index in packed.large()]
    found = set()
    last_start = 0
    last_end = 0
    for start, size in sorted((address_of(buffer), len(buffer)) for buffer in buffers):
        if start < last_end:
            found |= {start, last_start}
        if start + size > last_end:
            last_start = start
            last_end = start + size
    return found
