"""Puts shared state, such as a model's and an optimizer's, back into the items of a new attempt.

From a donor, the state comes as a whole `StateCopy`. From a snapshot or a checkpoint, `load_saved_item` loads it one
item at a time. Either way `verify_restored` checks it before the first step.
"""

from collections.abc import Container, Iterable

from rankguard.errors import CheckpointError, UsageError
from rankguard.state.format.local_state import FOUND
from rankguard.state.format.rank_file import RankFileHeader
from rankguard.state.format.reader import SavedState
from rankguard.state.format.tree import Packed, pack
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


def intact_items(protected: Protected, copy: StateCopy) -> set[str]:
    """Those that hold the copy's state already."""
    return {key for key in copy.items if key in protected.items and _holds(protected, copy, key)}


def verify_restored(protected: Protected, copy: StateCopy, intact: Container[str], complete: bool) -> None:
    """With `complete`, the copy must have every item that the script has named."""
    for key, item in protected.items.items():
        if key not in copy.items:
            if complete and not item.is_rank_local and not key.startswith(FOUND):
                raise UsageError(f"{key!r} is protected, but is not in the checkpoint that the job resumes from")
        elif key not in intact and not _holds(protected, copy, key):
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


def _holds(protected: Protected, copy: StateCopy, key: str) -> bool:
    return protected.items[key].read(protected.objects).digests() == copy.digests[key]
