"""A nested value as a JSON skeleton and the raw bytes of its arrays."""

import functools
import gc
import json
import re
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PosixPath
from typing import Any, Protocol, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from rankguard.errors import UsageError
from rankguard.state.format.device_buffer import DeviceBuffer, SharedMemory, all_fetched, is_device_type
from rankguard.state.format.device_buffer import Raw as Raw
from rankguard.state.format.device_copies import device_copies
from rankguard.state.format.hashing import hash_of as hash_of
from rankguard.state.format.hashing import hashes_of
from rankguard.state.format.shards import EVERYONE, Ranks, Shard, replicas_within

_AS_JSON = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}
_LENGTH = struct.Struct("<Q")
_ARRAY_AND_DEVICE = re.compile(r'\["array", (\d+), "framework", \{[^{}]*"device": "(\w+)"')
_SCALAR_BYTES = 8
SMALL_BYTES = 64 << 10  # a buffer up to this size is not worth saving a copy or a hash

# Of the settings, which are the plain values and the arrays no larger than a scalar; and of the other arrays.
Digest = tuple[int, int]


class ArrayCodec(Protocol):
    """Turns a framework's own types into bytes, and back."""

    def to_raw(self, value: object) -> tuple[Any, Raw | DeviceBuffer] | None:
        """A JSON description and the bytes, which may be a view; None for another's type."""

    def from_raw(self, description: Any, raw: Raw, share: bool) -> object:
        """With `share`, the result may be a view of `raw`, and stays where that is."""

    def shard(self, value: object) -> Shard | None:
        """For an array of which `to_raw` gives only this rank's piece."""

    def members(self, value: object) -> "CustomNode | None":
        """For a container of a type that the framework can make again."""


class CustomNode(dict[Any, Any]):
    """What a container of a framework's type holds, by name. The type's name is only compared, and never imported."""

    def __init__(self, kind: str, members: Iterable[tuple[Any, Any]]) -> None:
        super().__init__(members)
        self.kind = kind


class ArrayLost(UsageError):
    """An array has lost its values: it was donated, or the work that makes it has failed."""


class Unpackable(Exception):
    """A value has no stored form. `what` describes it, and `path` says where it is in the whole."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.path = ""


@dataclass
class Packed:
    """A value in its stored form."""

    skeleton: str  # JSON, in which each array is the index of its buffer
    buffers: list[Raw]
    holders: Ranks = EVERYONE  # the ranks with this skeleton, and with the buffers that are not shards
    shards: dict[int, Shard] = field(default_factory=dict)  # by buffer
    hashes: dict[int, int] = field(default_factory=dict)  # by buffer, as far as they have been noted
    recalled: set[int] = field(default_factory=set)  # frozen weights, whose hashes are from an earlier reading
    is_last_load: bool = False  # the object that it is loaded into may keep its buffers

    def replicas(self, index: int) -> Ranks:
        shard = self.shards.get(index)
        return replicas_within(self.holders, shard.mesh, shard.replicas) if shard else self.holders

    def parts(self) -> set[Ranks]:
        return {self.holders, *map(self.replicas, self.shards)}

    def large(self) -> list[int]:
        return [index for index, buffer in enumerate(self.buffers) if len(buffer) > SMALL_BYTES]

    def note_hashes(self, replicated_only: bool = False) -> None:
        """Works out those that it lacks. The buffers must not change from then on."""
        self.hashes |= self._missing_hashes(replicated_only)

    def device_type(self, index: int) -> str:
        """Where a framework's array belongs. Empty for any other buffer."""
        return _device_types(self.skeleton).get(index, "")

    def is_of_device(self, index: int) -> bool:
        """Whether the array belongs on a device, wherever its bytes are now. That decides how it is hashed."""
        return is_device_type(self.device_type(index))

    def forget_recalled(self) -> None:
        while self.recalled:
            del self.hashes[self.recalled.pop()]

    def digests(self, replicated_only: bool = False) -> dict[Ranks, Digest]:
        """By part. `replicated_only` leaves out the buffers that only one rank has."""
        digests: dict[Ranks, tuple[xxhash.xxh3_64, xxhash.xxh3_64]]
        digests = defaultdict(lambda: (xxhash.xxh3_64(), xxhash.xxh3_64()))
        settings, _ = digests[self.holders]
        settings.update(self.skeleton.encode())
        hashes = self.hashes | self._missing_hashes(replicated_only)
        for index in self._indices(replicated_only):
            buffer = self.buffers[index]
            settings, arrays = digests[self.replicas(index)]
            digest = arrays if len(buffer) > _SCALAR_BYTES else settings
            digest.update(_LENGTH.pack(hashes[index]))
        return {ranks: (settings.intdigest(), arrays.intdigest()) for ranks, (settings, arrays) in digests.items()}

    def detach(self) -> None:
        """Stops viewing live objects. A device's arrays stay there if they fit."""
        device_copies.detach([self])
        for index, buffer in enumerate(self.buffers):  # one at a time, so each original may be freed before the next
            if isinstance(buffer, np.ndarray) and _may_change(buffer):
                self.buffers[index] = buffer.copy()

    def to_bytes(self) -> bytes:
        header = json.dumps([self.skeleton, [len(buffer) for buffer in self.buffers]]).encode()
        return b"".join([_LENGTH.pack(len(header)), header, *(buffer.data for buffer in all_fetched(self.buffers))])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Packed":
        offset = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        skeleton, sizes = json.loads(data[_LENGTH.size : offset])
        buffers = []
        for size in sizes:
            buffers.append(np.frombuffer(data, np.uint8, size, offset).copy())
            offset += size
        return cls(skeleton, buffers)

    def _missing_hashes(self, replicated_only: bool) -> dict[int, int]:
        indices = [index for index in self._indices(replicated_only) if index not in self.hashes]
        kinds = _device_types(self.skeleton) if indices else {}
        of_device = {place for place, index in enumerate(indices) if index in kinds and is_device_type(kinds[index])}
        return dict(zip(indices, hashes_of([self.buffers[index] for index in indices], of_device), strict=True))

    def _indices(self, replicated_only: bool) -> Iterable[int]:
        indices = range(len(self.buffers))
        return [index for index in indices if len(self.replicas(index)) != 1] if replicated_only else indices


def _may_change(buffer: Raw) -> bool:
    base: object = buffer.base
    return base.has_other_users() if isinstance(base, SharedMemory) else base is not None


@functools.lru_cache(maxsize=64)
def _device_types(skeleton: str) -> dict[int, str]:
    """By buffer, for a framework's arrays."""
    return {int(index): kind for index, kind in _ARRAY_AND_DEVICE.findall(skeleton)}


def new_buffer(size: int) -> Raw:
    return np.empty(size, np.uint8)


def bytes_of(array: NDArray[Any]) -> Raw:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def size_of(items: Mapping[str, Packed]) -> int:
    return sum(len(buffer) for packed in items.values() for buffer in packed.buffers)


def pack(value: object, arrays: ArrayCodec | None = None, fetch: bool = True) -> Packed:
    """The buffers view the value's own memory where they can. Raises Unpackable for an unknown type.

    Without `fetch` they may be DeviceBuffers.
    """
    packer = _Packer(arrays)
    try:
        skeleton = _without_collections(lambda: json.dumps(packer.encode(value)))
        buffers = all_fetched(packer.buffers) if fetch and arrays else packer.buffers
        return Packed(skeleton, buffers, shards=packer.shards)
    except RecursionError:
        raise Unpackable("a value that contains itself, or is nested too deeply") from None


def unpack(packed: Packed, arrays: ArrayCodec | None = None, share: bool = False) -> Any:
    def make_array(index: int, kind: str, description: Any) -> object:
        return from_raw(kind, description, packed.buffers[index], arrays, share)

    return rebuild(packed.skeleton, make_array)


def rebuild(skeleton: str, make_array: Callable[[int, str, Any], object]) -> Any:
    """`make_array` gets a buffer's index, its kind and its description."""
    made: dict[int, object] = {}

    def decode(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, *parts = node
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(decode, parts))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]({decode(key): decode(value) for key, value in parts})
        if tag == "node":
            return CustomNode(parts[0], ((decode(key), decode(value)) for key, value in parts[1:]))
        if tag == "array":
            index, kind, description = parts
            if index not in made:
                made[index] = make_array(index, kind, description)
            return made[index]
        return _DECODERS[tag](*map(decode, parts))

    return _without_collections(lambda: decode(json.loads(skeleton)))


def _without_collections(work: Callable[[], Any]) -> Any:
    """A large tree's nodes would set off many full collections, each of which goes through all of the tree so far."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return work()
    finally:
        if was_enabled:
            gc.enable()


def without_nodes(value: Any) -> Any:
    """With a plain dict in place of each CustomNode."""
    if type(value) in (CustomNode, dict):
        return {key: without_nodes(item) for key, item in value.items()}
    return type(value)(map(without_nodes, value)) if type(value) in (list, tuple) else value


_DECODERS: dict[str, Callable[..., object]] = {
    "complex": complex,
    "range": range,
    "path": Path,
    "deque": deque,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES.get(factory), items),
    "scalar": lambda dtype, data: np.frombuffer(bytes.fromhex(data), dtype)[0],
}


def from_raw(kind: str, description: Any, raw: Raw, arrays: ArrayCodec | None, share: bool) -> object:
    if kind == "bytes":
        return raw.tobytes()
    if kind == "numpy":
        dtype, shape = description
        return raw.view(dtype).reshape(shape).copy()
    assert arrays is not None
    return arrays.from_raw(description, raw, share)


class _Packer:
    def __init__(self, arrays: ArrayCodec | None) -> None:
        self.buffers: list[Raw] = []
        self.shards: dict[int, Shard] = {}
        self._arrays = arrays
        self._seen: dict[int, tuple[object, list[Any]]] = {}  # tied weights travel once

    def encode(self, value: Any) -> Any:
        kind = type(value)
        name = kind.__name__
        if kind in _AS_JSON:
            return value
        if kind in (list, tuple):
            return [name, *(self._encode_at(index, item) for index, item in enumerate(value))]
        if kind in (set, frozenset):  # their order differs between processes
            return [name, *sorted(map(self.encode, value), key=json.dumps)]
        if _MAPPINGS.get(name) is kind:
            return [name, *([self.encode(key), self._encode_at(key, item)] for key, item in value.items())]
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            return [name, getattr(value.default_factory, "__name__", None), self.encode(dict(value))]
        if kind is deque:
            return [name, self.encode(list(value)), value.maxlen]
        if kind is complex:
            return [name, value.real, value.imag]
        if kind is range:
            return [name, value.start, value.stop, value.step]
        if kind is PosixPath:
            return ["path", str(value)]
        if isinstance(value, np.generic) and _is_plain(value.dtype):
            return ["scalar", value.dtype.str, value.tobytes().hex()]
        if kind is CustomNode:
            return self._encode_node(value)
        if self._arrays and (node := self._arrays.members(value)) is not None:
            return self._encode_node(node)
        return self._encode_array(value)

    def _encode_node(self, node: CustomNode) -> list[Any]:
        _, *members = self.encode(dict(node))
        return ["node", node.kind, *members]

    def _encode_at(self, key: object, value: object) -> Any:
        try:
            return self.encode(value)
        except Unpackable as error:
            error.path = f"[{key!r}]{error.path}"
            raise

    def _encode_array(self, value: object) -> list[Any]:
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        description: Any
        if type(value) is bytes:
            self.buffers.append(np.frombuffer(value, np.uint8))
            return ["array", len(self.buffers) - 1, "bytes", None]
        if type(value) is np.ndarray and _is_plain(value.dtype):
            kind = "numpy"
            description = [value.dtype.str, value.shape]
            raw = bytes_of(value)
        elif self._arrays and (converted := self._arrays.to_raw(value)):
            kind = "framework"
            description, data = converted
            raw = cast(Raw, data)
            if shard := self._arrays.shard(value):
                self.shards[len(self.buffers)] = shard
        else:
            raise Unpackable(f"an object of type {type(value).__qualname__}")
        node = ["array", len(self.buffers), kind, description]
        self.buffers.append(raw)
        self._seen[id(value)] = (value, node)
        return node


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmMSU" and dtype.itemsize > 0
