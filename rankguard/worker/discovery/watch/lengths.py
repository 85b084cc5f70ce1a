"""Decides which containers are long. Those are stored in chunks, and their members get no nodes of their own."""

import math
from itertools import islice
from typing import Any

from rankguard.worker.discovery.values.kinds import CONTAINERS, SCALARS, Kinds, has_stable_keys, is_address
from rankguard.worker.frameworks.inspection import Kind

MOST_MEMBERS = 1024
_MOST_IN_DATA = 32  # a longer container in a dataset holds samples, not transforms
_MOST_PLAIN = 1 << 14  # and so does one anywhere with more plain values under it, such as tokenised documents
_MOST_ADDED_NUMBERS = 32  # a dict that gains more is a log
_NUMBERS = SCALARS - {str}
_PROBED_MEMBERS = 4
_PROBED_DEPTH = 6


def is_long(container: Any, kinds: Kinds, in_data_source: bool) -> bool:
    if not isinstance(container, list | tuple | dict):
        return True
    if len(container) <= _MOST_IN_DATA:
        return False
    first = next(iter(container))
    if isinstance(container, dict) and (is_address(first) or kinds.of(first) is Kind.ARRAY):
        return False  # state for each parameter, whose keys only a holder can store
    if in_data_source or len(container) > MOST_MEMBERS:
        return True
    return _plain_size(container, kinds, _PROBED_DEPTH) > _MOST_PLAIN


def has_become_long(mapping: dict[Any, Any], first_length: int) -> bool:
    has_grown = len(mapping) > first_length + _MOST_ADDED_NUMBERS
    is_log = has_grown and _NUMBERS.issuperset(map(type, mapping.values()))
    return (is_log or len(mapping) > MOST_MEMBERS) and has_stable_keys(mapping)


def _plain_size(value: Any, kinds: Kinds, depth: int) -> float:
    """A guess at how many plain values it holds, from a few members. NaN if it holds anything else."""
    kind = kinds.of(value)
    if kind is Kind.PLAIN:
        return 1
    if not depth or kind not in (*CONTAINERS, Kind.OBJECT) or kinds.inspector.kind_of(value):
        return math.nan
    members = kinds.members(value, kind) if kind is Kind.OBJECT else value
    probed = list(islice(members.values() if isinstance(members, dict) else members, _PROBED_MEMBERS))
    sizes = [_plain_size(member, kinds, depth - 1) for member in probed]
    return len(members) * sum(sizes) / max(1, len(sizes))
