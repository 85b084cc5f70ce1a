"""What `rankguard drill` does with a rank's state: it takes digests to compare two runs by, and flips a bit."""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import xxhash

from rankguard.proto.drill_folder import StateDigests
from rankguard.state.format.device_buffer import all_fetched
from rankguard.state.format.local_state import BUFFER, FOUND, LOADER, POSITION, LocalState
from rankguard.state.format.tree import Packed
from rankguard.worker.local_state.rng import GLOBAL
from rankguard.worker.protected.items import Protected

_SMALLEST_TARGET = 16  # in bytes; what is smaller is a counter, not a weight
_OF_AN_ITEM = re.compile(f"(?:{BUFFER}|item/)({FOUND}[^/]*|[^/]*)")
_OF_A_LOADER = re.compile(f"({LOADER}[^/]*)(?:{POSITION})?")  # its position, or one of its generators


class _Target(NamedTuple):
    replicas: int
    size: int
    key: str
    buffer_index: int


class _Entry(NamedTuple):
    data: bytes
    digest: int


_last_entries = WeakKeyDictionary[Protected, dict[str, _Entry]]()  # of each attempt, so that none is hashed twice


def state_digests(commit_index: int, step: int, protected: Protected, local_state: LocalState) -> StateDigests:
    """A name's digest is the sum of its parts' digests, since a recovery may change their order."""
    items = protected.shared()
    digests = defaultdict[str, int](int)
    variables = defaultdict[str, int](int)
    generators = {}
    for key, packed in items.items():
        digests[_name_of(key)] += _item_digest(key, packed)
    for name, (_, digest) in _hashed(protected, local_state).items():
        if name.startswith(GLOBAL):
            generators[name.removeprefix(GLOBAL)] = digest
        elif name.startswith(FOUND):
            variables[_name_of(name)] += digest
        elif item := _OF_AN_ITEM.match(name):
            digests[_name_of(item[1])] += digest
        elif loader := _OF_A_LOADER.fullmatch(name):
            variables[loader[1]] += digest
    replicas = _flip_target(items, protected).replicas
    return StateDigests(commit_index, step, time.time(), digests, variables, generators, replicas)


def _name_of(key: str) -> str:
    """Found state goes by its variable, without the scope. What follows a bracket may be data, and is cut off."""
    if not key.startswith(FOUND):
        return key
    path = re.split(r"[\[#/]", key.removeprefix(FOUND), maxsplit=1)[0]
    return path.rpartition(":")[2]


def _item_digest(key: str, packed: Packed) -> int:
    packed.note_hashes()
    structure = json.loads(packed.skeleton, object_hook=_without_placement)
    return xxhash.xxh3_64_intdigest(json.dumps([key, structure, sorted(packed.hashes.items())]).encode())


def _hashed(protected: Protected, local_state: LocalState) -> dict[str, _Entry]:
    last = _last_entries.get(protected, {})
    entries = {}
    for name, data in local_state.items():
        if name in last and last[name].data is data:
            entries[name] = last[name]
        else:
            seed = xxhash.xxh3_64_intdigest(ascii(name).encode())
            entries[name] = _Entry(data, xxhash.xxh3_64_intdigest(data, seed))
    _last_entries[protected] = entries
    return entries


def flip_bit(protected: Protected, before_write: Callable[[], object]) -> None:
    items = protected.shared()
    target = _flip_target(items, protected)
    before_write()
    packed = items[target.key]
    packed.buffers = [buffer.copy() for buffer in all_fetched(packed.buffers)]
    packed.buffers[target.buffer_index][1] ^= 1  # in the mantissa of a float32, and harmless to the range of any float
    protected.overwrite(target.key, packed)


def _flip_target(items: Mapping[str, Packed], protected: Protected) -> _Target:
    """Of the arrays that audits cover, the largest of those with the most replicas."""
    all_ranks = range(int(os.environ["WORLD_SIZE"]))
    targets = (
        _Target(len(items[key].replicas(index) or all_ranks), len(buffer), key, index)
        for key in protected.audited_among(items)
        for index, buffer in enumerate(items[key].buffers)
        if len(buffer) > _SMALLEST_TARGET
    )
    return max(targets, key=lambda target: (target.replicas, target.size), default=_Target(0, 0, "", 0))


def _without_placement(description: dict[str, object]) -> list[object]:
    """JAX has several ways to say one sharding, and the step after a recovery may give another."""
    return [description.get("dtype"), description.get("shape")]
