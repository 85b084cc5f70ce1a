"""One rank's part of a saved state: a safetensors file, the same in memory and on disk.

The library is not used to write it, because the tensors must go from live objects to their place in one copy.
"""

import heapq
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rankguard.checkpoint.leaves import Leaves
from rankguard.checkpoint.tree import Packed, Raw

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100 << 20  # as safetensors has it
_METADATA, _OURS = "__metadata__", "rankguard"
_OWN = "own/"
# By the name that numpy and torch have for each. Any other type is stored as bytes.
_DTYPES = {
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: list[int]
    raw: Raw


@dataclass
class Contents:
    """What a saved state is, apart from its bytes. Rank 0's image carries it."""

    mark: int
    step: int
    loop: int
    world_size: int
    compared: list[str]  # the objects, which have shown that they are equal on all ranks
    exports: dict[str, Any] = field(default_factory=dict)  # for `rankguard.load`, by item
    skeletons: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, list[str]] = field(default_factory=dict)  # the names of each item's buffers


@dataclass(frozen=True)
class Image:
    tensors: dict[str, Tensor]
    contents: Contents | None

    @classmethod
    def of_rank(
        cls, rank: int, contents: Contents, items: Mapping[str, Packed], leaves: Leaves, share_out: bool = True
    ) -> "Image":
        """The ranks share out the objects' tensors, each reckoning the same shares. Rank 0 takes the rest."""
        tensors, shared_out = {}, {}
        for key, packed in items.items():
            named = _named_tensors(key, packed)
            contents.skeletons[key], contents.tensors[key] = packed.skeleton, list(named)
            if share_out and key in contents.compared:
                shared_out.update(named)
            elif not rank:
                tensors.update(named)
        loads = [(0, number) for number in range(contents.world_size)]
        for name, tensor in sorted(shared_out.items(), key=lambda item: (-len(item[1].raw), item[0])):
            load, taker = loads[0]
            heapq.heapreplace(loads, (load + len(tensor.raw), taker))
            if taker == rank:
                tensors[name] = tensor
        for name, data in leaves.items():
            tensors[_OWN + name] = Tensor("U8", [len(data)], np.frombuffer(data, np.uint8))
        return cls(tensors, None if rank else contents)

    @classmethod
    def parse(cls, data: Raw) -> "Image":
        """The tensors view `data`. Raises ValueError if it is no image."""
        try:
            start = _LENGTH.size + _LENGTH.unpack_from(data.data)[0]
            if start > _MAX_HEADER_BYTES:
                raise ValueError("its header is over the limit")
            header = json.loads(data[_LENGTH.size : start].tobytes())
            ours = header.pop(_METADATA, {}).get(_OURS)
            tensors = {
                name: Tensor(entry["dtype"], entry["shape"], data[start:][slice(*entry["data_offsets"])])
                for name, entry in header.items()
            }
            return cls(tensors, Contents(**json.loads(ours)) if ours else None)
        except (struct.error, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"its header is malformed ({error!r})") from None

    def pieces(self) -> list[Raw]:
        """The file's bytes, in order. Wider types come first, so that each tensor is aligned with no gaps."""
        header: dict[str, Any] = {_METADATA: {_OURS: json.dumps(asdict(self.contents))}} if self.contents else {}
        ordered = sorted(self.tensors.items(), key=lambda item: -min(len(item[1].raw) & -len(item[1].raw), 16))
        offset = 0
        for name, tensor in ordered:
            header[name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": [offset, offset + len(tensor.raw)],
            }
            offset += len(tensor.raw)
        text = json.dumps(header).encode()
        text += b" " * (-(_LENGTH.size + len(text)) % 64)
        return [np.frombuffer(_LENGTH.pack(len(text)) + text, np.uint8), *(tensor.raw for _, tensor in ordered)]

    @property
    def leaves(self) -> Leaves:
        return {name[len(_OWN) :]: t.raw.tobytes() for name, t in self.tensors.items() if name.startswith(_OWN)}

    @property
    def shared(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if not name.startswith(_OWN)}


class SavedState:
    """Every rank's image. Raises ValueError if they do not make a whole."""

    def __init__(self, images: Sequence[Image]) -> None:
        if not (images and (contents := images[0].contents) and contents.world_size == len(images)):
            raise ValueError("its files are not those of all ranks")
        self.images = images
        self.contents: Contents = contents
        self.holders = {name: rank for rank, image in enumerate(images) for name in image.shared}
        if lacking := {name for names in contents.tensors.values() for name in names} - self.holders.keys():
            raise ValueError(f"no rank has written {min(lacking)}")

    def tensor(self, name: str) -> Tensor:
        return self.images[self.holders[name]].tensors[name]

    def items(self) -> dict[str, Packed]:
        """They view the images."""
        return {
            key: Packed(skeleton, [self.tensor(name).raw for name in self.contents.tensors[key]])
            for key, skeleton in self.contents.skeletons.items()
        }


def _named_tensors(key: str, packed: Packed) -> dict[str, Tensor]:
    """In the order of the buffers, under names such as `item/model/head.weight`."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, index, kind, description in _arrays_in(json.loads(packed.skeleton), f"item/{key}"):
        raw = packed.buffers[index]
        dtype, shape = _type_of(kind, description) or ("U8", [len(raw)])
        found.setdefault(index, (path, Tensor(dtype, shape, raw)))
    named: dict[str, Tensor] = {}
    for index, (path, tensor) in sorted(found.items()):
        named[f"{path}#{index}" if path in named else path] = tensor
    return named


def _arrays_in(node: Any, path: str) -> Iterator[tuple[str, int, str, Any]]:
    if not isinstance(node, list):
        return
    tag, *parts = node
    if tag == "array":
        index, kind, description = parts
        yield path, index, kind, description
    elif tag in ("dict", "OrderedDict", "Counter"):
        for position, (key, value) in enumerate(parts):
            yield from _arrays_in(key, f"{path}/key {position}")
            yield from _arrays_in(value, f"{path}/{position if isinstance(key, list) else key}")
    else:
        for position, part in enumerate(parts):
            yield from _arrays_in(part, f"{path}/{position}")


def _type_of(kind: str, description: Any) -> tuple[str, list[int]] | None:
    if kind == "numpy":
        dtype, shape = np.dtype(description[0]), description[1]
        name = dtype.name if dtype.isnative else ""
    elif kind == "framework" and "shape" in description and "parts" not in description:
        name, shape = description["dtype"], description["shape"]
        shape = [shape[dimension] for dimension in description.get("order", range(len(shape)))]
    else:
        return None
    return (_DTYPES[name], shape) if name in _DTYPES else None
