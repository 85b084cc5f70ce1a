"""`rankguard.load` and `rankguard.save`: a checkpoint as plain state dicts, with no job."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankguard.common.paths import refuse_url
from rankguard.errors import CheckpointError, UsageError
from rankguard.state.disk.checkpoint_files import write_alone
from rankguard.state.disk.folder import open_named
from rankguard.state.disk.manifest import Damaged
from rankguard.state.disk.reading import read_checkpoint
from rankguard.state.format.reader import SavedState
from rankguard.state.format.tree import Packed, Unpackable, pack, unpack, without_nodes
from rankguard.worker.frameworks.loading import host_arrays


def load(path: str | os.PathLike[str], rank: int = 0) -> dict[str, Any]:
    """The items of `job.protect()` by name, on the CPU: a state dict for each object, and data as it was.

    `path` is one checkpoint, or a folder of them, whose newest whole one is read. A model's keys are those of the
    module inside any DDP wrapper, and shards are put together. Buffers, and `per_rank` and `per_group` items, are
    those of `rank`. A JAX job's pytrees come as dicts, lists and tuples of numpy arrays. No code runs from the files.
    """
    refuse_url(path, f"rankguard.load(): {os.fspath(path)}")
    state = open_named(Path(path).expanduser(), read_checkpoint, _warn_of_skipped)
    if rank not in range(state.size):
        raise CheckpointError(f"{path} has no rank {rank!r}: its job had {state.size}")
    try:
        return _items(state, rank)
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None


def save(path: str | os.PathLike[str], items: Mapping[str, object], framework: str = "numpy", step: int = 0) -> None:
    """Writes a new folder that `load` reads back. `framework` says whose arrays it holds; JAX's come as numpy's."""
    refuse_url(path, f"rankguard.save(): {os.fspath(path)}")
    try:
        packed = {name: pack(value, host_arrays(framework)) for name, value in items.items()}
    except Unpackable as error:
        raise UsageError(f"cannot save {error.what}, at {error.path or 'the top of an item'}") from None
    folder = Path(path).expanduser()
    folder.mkdir(parents=True)
    write_alone(folder, step, packed, framework)


def _items(state: SavedState, rank: int) -> dict[str, Any]:
    rank_file = state.rank_file(rank)
    arrays = host_arrays(rank_file.header.metadata.framework)
    local_state = rank_file.local_state
    exports = rank_file.header.metadata.exports
    items = {
        key: state.whole(key, rank, lambda saved: arrays.from_raw(*saved.whole(), share=True))
        for key in rank_file.header.skeletons
    }
    for key, export in exports.items():
        if (own := export.get("own")) in local_state:
            items[key] = unpack(Packed.from_bytes(local_state[own]), arrays, share=True)
        if key in items and "keys" in export:
            items[key] = {
                plain: arrays.from_entry(local_state[entry], share=True) if entry else items[key][name]
                for name, (plain, entry) in export["keys"].items()
            }
    return {key: without_nodes(item) for key, item in items.items()}


def _warn_of_skipped(checkpoint: Path, damage: Damaged) -> None:
    warnings.warn(f"skipped the damaged checkpoint {checkpoint}: {damage}", stacklevel=5)
