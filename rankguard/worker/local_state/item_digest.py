"""A cheap digest of an iterator's item, by which a replay is checked."""

import contextlib
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from rankguard.state.format.tree import ArrayCodec, Unpackable

_MOST_PARTS = 48
_MOST_BYTES = 1 << 16  # of one array, taken at even distances


def item_digest(item: object, arrays: ArrayCodec) -> bytes:
    """Of its first parts. It leaves out floats, which may come from a clock, and what is in a device's memory."""
    digest = xxhash.xxh3_64()
    parts = deque([item])
    for _ in range(_MOST_PARTS):
        if not parts:
            break
        part = parts.popleft()
        if isinstance(part, int | str | bytes | np.generic):
            digest.update(repr(part).encode() if isinstance(part, int | np.generic) else _as_bytes(part))
        elif isinstance(part, Mapping | list | tuple):
            parts.extend(islice(part.values() if isinstance(part, Mapping) else part, _MOST_PARTS))
        elif (raw := _raw(part, arrays)) is not None:
            digest.update(np.ascontiguousarray(raw[:: raw.size // _MOST_BYTES | 1]).data)
        elif fields := getattr(part, "__dataclass_fields__", None):
            parts.extend(getattr(part, name, None) for name in fields)
    return digest.digest()


def _as_bytes(text: str | bytes) -> bytes:
    return text[:_MOST_BYTES].encode(errors="replace") if isinstance(text, str) else text[:_MOST_BYTES]


def _raw(value: object, arrays: ArrayCodec) -> Any:
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    with contextlib.suppress(Unpackable):
        if (converted := arrays.to_raw(value)) and isinstance(converted[1], np.ndarray):
            return converted[1]
    return None
