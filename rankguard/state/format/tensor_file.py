"""The safetensors format: a table of tensors as JSON, and then their bytes.

The library is not used to write it, because the tensors must go from live objects to their place in one copy.
"""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rankguard.state.format.tree import Raw

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100 << 20  # as safetensors has it
_METADATA = "__metadata__"
_HEADER_ALIGNMENT = 64
_WIDEST_BYTES = 16  # of a complex128
# The format's names, by the name that numpy and torch have for each type.
DTYPES = {
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


class Bytes(Protocol):
    """A file in this host's memory, in another's, or on disk."""

    def __getitem__(self, span: slice, /) -> Raw: ...


class Entry(Protocol):
    """What the table says of a tensor."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: list[int]
    source: Bytes
    span: slice = field(default_factory=lambda: slice(None))

    @property
    def raw(self) -> Raw:
        return self.source[self.span]

    @property
    def size(self) -> int:
        """In bytes. It reads nothing of a file."""
        return len(self.raw) if self.span.stop is None else int(self.span.stop - self.span.start)

    def part(self, start: int, stop: int) -> "Tensor":
        """Some of its bytes, unread."""
        offset = self.span.start or 0
        return Tensor("U8", [stop - start], self.source, slice(offset + start, offset + stop))


def read_table(data: Bytes) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, unread, and the metadata. Raises ValueError if the table is malformed."""
    try:
        start = _LENGTH.size + _LENGTH.unpack(data[: _LENGTH.size].tobytes())[0]
        if start > _MAX_HEADER_BYTES:
            raise ValueError("its header is over the limit")
        table = json.loads(data[_LENGTH.size : start].tobytes())
        metadata = table.pop(_METADATA, {})
        tensors = {
            name: Tensor(entry["dtype"], entry["shape"], data, slice(*(start + at for at in entry["data_offsets"])))
            for name, entry in table.items()
        }
    except (struct.error, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header is malformed ({error!r})") from None
    return tensors, metadata


def lay_out(tensors: Mapping[str, Entry], metadata: Mapping[str, str]) -> tuple[Raw, list[str]]:
    """A file's first bytes, and the order of its tensors. Wider types come first, so each is aligned with no gaps."""
    table: dict[str, Any] = {_METADATA: metadata}
    sizes = {name: tensor.size for name, tensor in tensors.items()}
    order = sorted(sizes, key=lambda name: _alignment(sizes[name]), reverse=True)
    offset = 0
    for name in order:
        table[name] = {
            "dtype": tensors[name].dtype,
            "shape": tensors[name].shape,
            "data_offsets": [offset, offset + sizes[name]],
        }
        offset += sizes[name]
    text = json.dumps(table).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _HEADER_ALIGNMENT)
    return np.frombuffer(_LENGTH.pack(len(text)) + text, np.uint8), order


def pieces_of(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Raw]:
    """A file's bytes, in order."""
    head, order = lay_out(tensors, metadata)
    return [head, *(tensors[name].raw for name in order)]


def _alignment(size: int) -> int:
    """The largest power of two, up to the size of the widest type, that divides it. An empty tensor needs none."""
    return math.gcd(size, _WIDEST_BYTES) if size else 0
