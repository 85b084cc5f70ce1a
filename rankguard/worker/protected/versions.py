"""The version of an item: something cheap to read that shows nearly all of its changes."""

from collections import deque
from collections.abc import Mapping, Reversible
from itertools import chain, islice
from typing import Any

import numpy as np

from rankguard.worker.frameworks.interface import Objects
from rankguard.worker.local_state.stateful import is_stateful
from rankguard.worker.protected.item import Item

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_END_MEMBERS = 16  # of a longer container, only so many at each end are looked at
_MOST_VALUES = 256  # of one item
_ARRAY_SAMPLES = 512  # elements


def version_of(item: Item, objects: Objects) -> object:
    value = item.value
    if type(value) in _SCALARS:
        return (value,)  # in a tuple, a NaN equals itself
    if not item.is_state:
        plain, others = _outline(value, objects)
        return plain, list(map(id, others)), objects.version(others)
    if (version := objects.version(value)) is not None:
        return version
    # A large state_dict() takes long, and may copy all that it holds.
    plain, others = _outline(getattr(value, "__dict__", {}) if item.is_large else value.state_dict(), objects)
    return plain, objects.version(others)


def _outline(root: object, objects: Objects) -> tuple[list[object], list[object]]:
    """What can be compared as it is, and the values that only the framework knows, such as tensors."""
    plain: list[object] = []
    others: list[object] = []
    values = [root]
    for value in islice(values, _MOST_VALUES):  # it grows meanwhile
        if type(value) in _SCALARS:
            plain.append(value)
        elif isinstance(value, np.ndarray | np.generic):
            plain.append(value.flat[:: value.size // _ARRAY_SAMPLES + 1].tobytes())
        elif isinstance(value, Mapping | list | tuple | set | deque):
            plain.append(len(value))
            values += _ends(value.values() if isinstance(value, Mapping) else value)
        elif not is_stateful(value):
            others.append(value)
        elif (version := objects.version(value)) is not None:
            plain.append(version)
        else:
            values.append(getattr(value, "__dict__", None))
    return plain, others


def _ends(members: Any) -> Any:
    if len(members) > 2 * _END_MEMBERS and isinstance(members, Reversible):
        return chain(islice(members, _END_MEMBERS), islice(reversed(members), _END_MEMBERS))
    return islice(members, 2 * _END_MEMBERS)
