"""Reads a saved state: a rank's items as it saved them, or an item as one whole, to be cut in another way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from rankguard.errors import CheckpointError
from rankguard.state.format.rank_file import RankFile, RankFileHeader
from rankguard.state.format.shards import Shard, Spans, extent
from rankguard.state.format.tensor_file import Bytes, Tensor
from rankguard.state.format.tree import Packed, Raw, from_raw, rebuild

_HASHED_BYTES = 32 << 20  # at a time


@dataclass(frozen=True)
class SavedArray:
    """One of a framework's arrays, in the pieces that were saved. Only those that a cut touches are read."""

    name: str
    description: dict[str, Any]
    pieces: Sequence[tuple[Spans | None, Tensor]]

    @property
    def shape(self) -> list[int] | None:
        return self.description.get("shape")

    def whole(self) -> tuple[Any, Raw]:
        """As `ArrayCodec.from_raw` takes it."""
        if "mesh" not in self.description:
            return self.description, self.pieces[0][1].raw
        return self.cut([[(0, size)] for size in self.description["shape"]])

    def cut(self, spans: Spans) -> tuple[Any, Raw]:
        if "summed" in self.description or "parts" in self.description:
            raise CheckpointError(
                f"{self.name} is sparse, or the terms of a sum, and fits only the layout that saved it"
            )
        shape = extent(spans)
        wanted = list(map(_indices, spans))
        description = {"dtype": self.description["dtype"], "device": self.description["device"], "shape": shape}
        result = np.empty([*shape, 0], np.uint8)
        filled = 0
        for held, tensor in self.pieces:
            held = [[(0, size)] for size in self.description["shape"]] if held is None else held
            shared = [
                np.intersect1d(indices, _indices(runs), assume_unique=True, return_indices=True)[1:]
                for indices, runs in zip(wanted, held, strict=True)
            ]
            if not (count := math.prod(len(ours) for ours, _ in shared)):
                continue
            order = self.description.get("order", range(len(shape)))
            piece = tensor.raw.reshape([*(extent(held)[dimension] for dimension in order), -1])
            piece = piece.transpose([*np.argsort(order), len(shape)])
            if not filled:  # the first piece tells the size of an element
                result = np.empty([*shape, piece.shape[-1]], np.uint8)
            result[_selector([ours for ours, _ in shared])] = piece[_selector([theirs for _, theirs in shared])]
            filled += count
        if filled < math.prod(shape):
            raise CheckpointError(f"the saved shards of {self.name} do not make a whole")
        return description, result.reshape(-1)


def saved_array(name: str, kind: str, description: Any, tensor: Tensor) -> SavedArray | None:
    """Of a buffer that is not sharded. None unless it holds a framework's value, or numpy's numbers."""
    if kind == "numpy" and (dtype := np.dtype(description[0])).isnative and dtype.kind in "biufc":
        return SavedArray(name, {"dtype": dtype.name, "shape": description[1], "device": "cpu"}, [(None, tensor)])
    return SavedArray(name, description, [(None, tensor)]) if kind == "framework" else None


class SavedState:
    """Every rank's rank file, each opened when it is first needed. Raises ValueError if one is malformed."""

    def __init__(self, size: int, source_of: Callable[[int], Bytes | RankFile]) -> None:
        self.size = size
        self._source_of = source_of
        self._opened: dict[int, RankFile] = {}

    def rank_file(self, rank: int) -> RankFile:
        if rank not in self._opened:
            source = self._source_of(rank)
            self._opened[rank] = source if isinstance(source, RankFile) else RankFile.parse(source)
        return self._opened[rank]

    def packed(self, key: str, rank: int) -> Packed:
        """It views the rank files that are in this host's memory."""
        header = self.rank_file(rank).header
        names = header.tensors[key]
        return Packed(
            header.skeletons[key],
            [self._tensor(name, writer).raw for name, writer in names.items()],
            tuple(header.holders.get(key, ())),
            {index: _shard(header, name) for index, name in enumerate(names) if name in header.shards},
        )

    def whole(
        self, key: str, rank: int, make: Callable[[SavedArray], object] = lambda array: array, numpy_too: bool = False
    ) -> Any:
        """The item that this rank had a share in, with what `make` makes of each of the framework's arrays."""
        if key not in self.rank_file(rank).header.metadata.partitioned:
            return self._tree(key, rank, make, numpy_too)
        whole, *others = (self._tree(key, number, make, numpy_too) for number in range(self.size))
        for other in others:
            for name, entries in other.items():
                if isinstance(entries, dict):
                    whole[name] = dict(sorted((whole[name] | entries).items()))
        return whole

    def differs_by_group(self, key: str) -> bool:
        """Whether the groups that hold an item had other values in it, outside the arrays that all ranks shard."""
        headers = [self.rank_file(rank).header for rank in range(self.size)]
        first, *others = headers
        if any(other.skeletons[key] != first.skeletons[key] for other in others):
            return True
        for name in first.tensors[key]:
            if name in first.shards and not _shard(first, name).mesh:
                continue
            places = {
                header.tensors[key][name]: name in header.shards and repr(_shard(header, name).spans)
                for header in headers
            }
            found = {(at, _digest_of(self._tensor(name, writer))) for writer, at in places.items()}
            if len(found) > len(set(places.values())):
                return True
        return False

    def _tree(self, key: str, rank: int, make: Callable[[SavedArray], object], numpy_too: bool) -> Any:
        header = self.rank_file(rank).header
        names = list(header.tensors[key].items())

        def make_array(index: int, kind: str, description: Any) -> object:
            name, writer = names[index]
            if name not in header.shards:
                tensor = self._tensor(name, writer)
                if (kind == "framework" or numpy_too) and (saved := saved_array(name, kind, description, tensor)):
                    return make(saved)
                return from_raw(kind, description, tensor.raw, None, False)
            members = (self.rank_file(number).header for number in _shard(header, name).mesh or range(self.size))
            distinct = {repr(_shard(member, name).spans): member for member in members}.values()
            pieces = [
                (_shard(member, name).spans, self._tensor(name, member.tensors[key][name])) for member in distinct
            ]
            return make(SavedArray(name, description, pieces))

        return rebuild(header.skeletons[key], make_array)

    def _tensor(self, name: str, writer: int) -> Tensor:
        if name not in (tensors := self.rank_file(writer).tensors):
            raise ValueError(f"no rank has written {name}")
        return tensors[name]


def _digest_of(tensor: Tensor) -> bytes:
    """It holds little of a tensor that is in a file."""
    digest = xxhash.xxh3_64()
    for start in range(0, tensor.size, _HASHED_BYTES):
        digest.update(tensor.part(start, min(start + _HASHED_BYTES, tensor.size)).raw.data)
    return digest.digest()


def _shard(header: RankFileHeader, name: str) -> Shard:
    mesh, replicas, spans, _ = header.shards[name]
    return Shard(mesh=tuple(mesh), replicas=tuple(replicas), spans=spans)


def _indices(runs: Sequence[Sequence[int]]) -> Any:
    return np.concatenate([np.arange(0), *(np.arange(start, stop) for start, stop in runs)])


def _selector(indices: Sequence[Any]) -> tuple[Any, ...]:
    """Slices where they will do: they copy nothing."""
    if all((np.diff(along) == 1).all() for along in indices):
        return tuple(slice(along[0], along[-1] + 1) for along in indices)
    return np.ix_(*indices)
