"""Picks an item of a checkpoint, and gives it as a tree whose arrays are still on disk."""

import json
from dataclasses import dataclass
from typing import Any

from rankguard.cli.export.arrays import Array
from rankguard.errors import UsageError
from rankguard.state.format.model_keys import without_compile
from rankguard.state.format.reader import SavedArray, SavedState, saved_array
from rankguard.state.format.tensor_file import Tensor
from rankguard.state.format.tree import Packed, Raw, from_raw, rebuild, without_nodes

_ENTRY_HEADER_BYTES = 1 << 16  # a buffer's entry opens with a line of JSON, which is shorter than this


@dataclass(frozen=True)
class Setting:
    """One of a framework's values that is no array, such as a dtype."""

    description: Any


@dataclass(frozen=True)
class Item:
    name: str
    tree: dict[Any, Any]
    pretrained: dict[str, Any]  # what the job noted of the Hugging Face models in it, by the prefix of their keys

    def module(self, prefix: str) -> "Item":
        tree = {key.removeprefix(prefix): value for key, value in self.tree.items() if _begins(key, prefix)}
        if not tree:
            found = sorted({str(key).partition(".")[0] for key in self.tree})
            raise UsageError(f"--module: no key of {self.name!r} begins with {prefix!r}; they begin with {found}")
        inside = {at.removeprefix(prefix): notes for at, notes in self.pretrained.items() if at.startswith(prefix)}
        return Item(self.name, tree, inside)


def open_item(state: SavedState, name: str | None, rank: int | None) -> Item:
    if rank is not None and rank not in range(state.size):
        raise UsageError(f"--rank: the checkpoint has the ranks 0 to {state.size - 1}, and no rank {rank}")
    header = state.rank_file(rank or 0).header
    exports = header.metadata.exports
    name = _choose(name, list(dict.fromkeys([*header.skeletons, *exports])), exports)
    if rank is None and name in header.holders and state.differs_by_group(name):
        raise UsageError(f"groups of ranks hold different values of {name!r}; say whose to export with --rank")
    rank = rank or 0
    export = exports.get(name, {})
    if "own" in export:
        tree = _rank_local(_entry(state, rank, export["own"]).raw)
    else:
        tree = state.whole(name, rank, _leaf, numpy_too=True)
    if "keys" in export:
        tree = {
            plain: _buffer(state, rank, name, key, entry) if entry else tree[key]
            for key, (plain, entry) in export["keys"].items()
        }
    tree = without_nodes(tree)
    if not isinstance(tree, dict):
        return Item(name, {name: tree}, {})
    tree = {without_compile(key) if isinstance(key, str) else key: value for key, value in tree.items()}
    if "keys" not in export and all(_begins(key, "module.") for key in tree):  # a DDP wrapper's state dict, as data
        tree = {key.removeprefix("module."): value for key, value in tree.items()}
    return Item(name, tree, export.get("pretrained", {}))


def _choose(wanted: str | None, names: list[str], exports: dict[str, Any]) -> str:
    listed = ", ".join(map(repr, names)) or "none"
    if wanted is not None:
        if wanted not in names:
            raise UsageError(f"--item: the checkpoint has no item {wanted!r}; it has {listed}")
        return wanted
    called_model = [name for name in names if name.partition(" (protect number ")[0] == "model"]
    models = [name for name in names if "keys" in exports.get(name, {})]
    if len(candidates := called_model or models or names) != 1:
        raise UsageError(f"say which item to export with --item; the checkpoint has {listed}")
    return candidates[0]


def _leaf(saved: SavedArray) -> Array | Setting:
    return Setting(saved.description) if saved.shape is None else Array(saved)


def _rank_local(data: Raw) -> Any:
    packed = Packed.from_bytes(data.tobytes())

    def make_array(index: int, kind: str, description: Any) -> object:
        raw = packed.buffers[index]
        if saved := saved_array(f"array {index}", kind, description, Tensor("U8", [len(raw)], raw)):
            return _leaf(saved)
        return from_raw(kind, description, raw, None, share=False)

    return rebuild(packed.skeleton, make_array)


def _buffer(state: SavedState, rank: int, item: str, key: str, entry: str) -> Array:
    """Buffers are rank-local, so each rank has saved its own piece of one that is sharded."""

    def shards_of(rank: int) -> Any:
        return state.rank_file(rank).header.metadata.exports[item].get("buffer_shards", {})

    description, data = _split_entry(_entry(state, rank, entry))
    if key not in shards_of(rank):
        return Array(SavedArray(key, description, [(None, data)]))
    mesh, _, shape = shards_of(rank)[key]
    if "order" in description:
        raise UsageError(f"the buffer {key} is sharded and not contiguous, and cannot be exported")
    pieces = {}
    for member in (*(mesh or range(state.size)), rank):
        _, spans, _ = shards_of(member)[key]
        pieces[repr(spans)] = (spans, _split_entry(_entry(state, member, entry))[1])
    return Array(SavedArray(key, description | {"shape": shape}, list(pieces.values())))


def _entry(state: SavedState, rank: int, name: str) -> Tensor:
    if (entry := state.rank_file(rank).entry(name)) is None:
        raise ValueError(f"rank {rank} has not saved {name}")
    return entry


def _split_entry(entry: Tensor) -> tuple[Any, Tensor]:
    line, _, _ = entry.part(0, min(entry.size, _ENTRY_HEADER_BYTES)).raw.tobytes().partition(b"\n")
    return json.loads(line), entry.part(len(line) + 1, entry.size)


def _begins(key: object, prefix: str) -> bool:
    return isinstance(key, str) and key.startswith(prefix)
