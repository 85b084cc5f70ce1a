"""One rank's part of a saved state, as a safetensors file."""

import heapq
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rankguard.state.format.local_state import LocalState
from rankguard.state.format.shards import Ranks, Spans, extent
from rankguard.state.format.tensor_file import DTYPES, Bytes, Tensor, pieces_of, read_table
from rankguard.state.format.tree import Packed, Raw

_OURS = "rankguard"  # our key in the file's metadata
_LINKS = "rankguard_unchanged"
_OWN = "own/"  # opens the names of the rank-local entries

Links = dict[str, list[str]]  # the tensors that a rank file on disk leaves out, by the unchanged file that has them


@dataclass
class ItemMetadata:
    """What is known of the items, apart from their values."""

    compared: list[str]  # the objects, which have shown that they are equal on their replicas
    undeclared: list[str] = field(default_factory=list)  # models that are neither wrapped nor declared
    never_finite: list[str] = field(default_factory=list)  # tensors that the script itself made so, such as masks
    layouts: dict[str, str] = field(default_factory=dict)  # an item whose layout is another now is resharded
    partitioned: list[str] = field(default_factory=list)  # each rank has other entries of these items' dicts
    exports: dict[str, Any] = field(default_factory=dict)  # for `rankguard.load`, by item
    framework: str = "torch"


@dataclass
class RankFileHeader:
    """What a rank's saved state is, apart from its bytes."""

    commit_index: int
    step: int
    loop: int
    world_size: int
    metadata: ItemMetadata
    skeletons: dict[str, str] = field(default_factory=dict)
    holders: dict[str, Ranks] = field(default_factory=dict)  # of the items that not all ranks hold
    tensors: dict[str, dict[str, int]] = field(default_factory=dict)  # each item's buffers, and who wrote them
    shards: dict[str, tuple[Ranks, Ranks, Spans, list[int]]] = field(default_factory=dict)  # with the shape


def _stored(header: RankFileHeader) -> dict[str, Any]:
    """These keys are the file format, so they stay as they are when a field gets another name."""
    metadata = header.metadata
    return {
        "mark": header.commit_index,
        "step": header.step,
        "loop": header.loop,
        "world_size": header.world_size,
        "notes": {
            "compared": metadata.compared,
            "unvouched": metadata.undeclared,
            "never_finite": metadata.never_finite,
            "layouts": metadata.layouts,
            "partitioned": metadata.partitioned,
            "exports": metadata.exports,
            "framework": metadata.framework,
        },
        "skeletons": header.skeletons,
        "holders": header.holders,
        "tensors": header.tensors,
        "shards": header.shards,  # each as [mesh, replicas, spans, global shape]
    }


def _from_stored(stored: Any) -> RankFileHeader:
    metadata = stored["notes"]
    return RankFileHeader(
        commit_index=stored["mark"],
        step=stored["step"],
        loop=stored["loop"],
        world_size=stored["world_size"],
        metadata=ItemMetadata(
            compared=metadata["compared"],
            undeclared=metadata.get("unvouched", []),
            never_finite=metadata.get("never_finite", []),
            layouts=metadata.get("layouts", {}),
            partitioned=metadata.get("partitioned", []),
            exports=metadata.get("exports", {}),
            framework=metadata.get("framework", "torch"),
        ),
        skeletons=stored.get("skeletons", {}),
        holders=stored.get("holders", {}),
        tensors=stored.get("tensors", {}),
        shards=stored.get("shards", {}),
    )


@dataclass(frozen=True)
class RankFile:
    tensors: dict[str, Tensor]
    header: RankFileHeader
    links: Links = field(default_factory=dict)

    @classmethod
    def of_rank(
        cls,
        rank: int,
        header: RankFileHeader,
        items: Mapping[str, Packed],
        local_state: LocalState,
        writer_of: Callable[[Ranks], int] | None = None,
    ) -> "RankFile":
        """Unless the writers are given, the replicas share out the objects' tensors; the first takes the data."""
        named = {key: named_tensors(key, packed) for key, packed in items.items()}
        writers = {}
        shared_out = defaultdict(list)
        for key, packed in items.items():
            for index, (name, tensor, whole_shape) in enumerate(named[key]):
                replicas = packed.replicas(index)
                writers[name] = writer_of(replicas) if writer_of else min(replicas, default=0)
                if not writer_of and key in header.metadata.compared:
                    shared_out[replicas].append((-len(tensor.raw), name))
                if shard := packed.shards.get(index):
                    header.shards[name] = (shard.mesh, shard.replicas, shard.spans, whole_shape)
        for replicas, sizes in shared_out.items():  # each of them works out the same shares
            loads = [(0, number) for number in replicas or range(header.world_size)]
            for negative_size, name in sorted(sizes):
                load, writers[name] = loads[0]
                heapq.heapreplace(loads, (load - negative_size, writers[name]))
        for key, packed in items.items():
            header.skeletons[key] = packed.skeleton
            header.tensors[key] = {name: writers[name] for name, _, _ in named[key]}
            if packed.holders:
                header.holders[key] = packed.holders
        tensors = {name: tensor for found in named.values() for name, tensor, _ in found if writers[name] == rank}
        for name, data in local_state.items():
            tensors[_OWN + name] = Tensor("U8", [len(data)], np.frombuffer(data, np.uint8))
        return cls(tensors, header)

    @classmethod
    def parse(cls, data: Bytes) -> "RankFile":
        """Reads only the header. Raises ValueError if it is no rank file."""
        tensors, metadata = read_table(data)
        try:
            return cls(tensors, _from_stored(json.loads(metadata[_OURS])), json.loads(metadata.get(_LINKS, "{}")))
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"its header is malformed ({error!r})") from None

    def without(self, links: Links) -> "RankFile":
        elsewhere = {name for names in links.values() for name in names}
        kept = {name: tensor for name, tensor in self.tensors.items() if name not in elsewhere}
        return RankFile(kept, self.header, links)

    def metadata(self) -> dict[str, str]:
        return {_OURS: json.dumps(_stored(self.header))} | ({_LINKS: json.dumps(self.links)} if self.links else {})

    def pieces(self) -> list[Raw]:
        """The file's bytes, in order."""
        return pieces_of(self.tensors, self.metadata())

    def entry(self, name: str) -> Tensor | None:
        """One of the rank-local state, unread."""
        return self.tensors.get(_OWN + name)

    @property
    def local_state(self) -> LocalState:
        return {
            name.removeprefix(_OWN): tensor.raw.tobytes()
            for name, tensor in self.tensors.items()
            if name.startswith(_OWN)
        }

    @property
    def shared(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if not name.startswith(_OWN)}


def named_tensors(key: str, packed: Packed) -> list[tuple[str, Tensor, list[int]]]:
    """In the order of the buffers: a name such as `item/model/head.weight`, the tensor, and its global shape."""
    found: dict[int, tuple[str, Tensor, list[int]]] = {}
    for path, index, kind, description in _arrays_in(json.loads(packed.skeleton), f"item/{key}"):
        raw = packed.buffers[index]
        shard = packed.shards.get(index)
        dtype, shape = _type_of(kind, description) or ("U8", [len(raw)])
        if shard and _type_of(kind, description):
            shape = extent(shard.spans)
        found.setdefault(index, (path, Tensor(dtype, shape, raw), description["shape"] if shard else shape))
    named: dict[str, tuple[str, Tensor, list[int]]] = {}
    for index, (path, tensor, whole_shape) in sorted(found.items()):
        name = f"{path}#{index}" if path in named else path
        named[name] = (name, tensor, whole_shape)
    return list(named.values())


def _arrays_in(node: Any, path: str) -> Iterator[tuple[str, int, str, Any]]:
    if not isinstance(node, list):
        return
    tag, *parts = node
    if tag == "array":
        index, kind, description = parts
        yield path, index, kind, description
    elif tag in ("dict", "OrderedDict", "Counter", "node"):
        members = parts[1:] if tag == "node" else parts  # a node's type comes first
        for position, (key, value) in enumerate(members):
            yield from _arrays_in(key, f"{path}/key {position}")
            yield from _arrays_in(value, f"{path}/{position if isinstance(key, list) else key}")
    else:
        for position, part in enumerate(parts):
            yield from _arrays_in(part, f"{path}/{position}")


def _type_of(kind: str, description: Any) -> tuple[str, list[int]] | None:
    if kind == "numpy":
        dtype = np.dtype(description[0])
        shape = description[1]
        name = dtype.name if dtype.isnative else ""
    elif kind == "framework" and "shape" in description and "parts" not in description:
        name = description["dtype"]
        shape = description["shape"]
        shape = [shape[dimension] for dimension in description.get("order", range(len(shape)))]
    else:
        return None
    return (DTYPES[name], shape) if name in DTYPES else None  # any other type is stored as bytes
