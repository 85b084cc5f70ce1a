"""What `rankguard drill` does with a rank's state: it takes digests to compare two runs by, and flips a bit."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import xxhash

from rankguard.proto.drill_folder import StateDigests
from rankguard.state.format.local_state import BUFFER, LocalState
from rankguard.state.format.tree import Packed
from rankguard.worker.local_state.rng import GLOBAL
from rankguard.worker.protected.items import Protected

_SMALLEST_TARGET = 16  # in bytes; what is smaller is a counter, not a weight


class _Target(NamedTuple):
    replicas: int
    size: int
    key: str
    buffer_index: int


def state_digests(commit_index: int, step: int, protected: Protected, local_state: LocalState) -> StateDigests:
    items = protected.shared()
    hashes = defaultdict[str, xxhash.xxh3_64](xxhash.xxh3_64)
    for key, packed in items.items():
        hashes[key].update(json.dumps(json.loads(packed.skeleton, object_hook=_without_placement)).encode())
        for buffer in packed.buffers:
            hashes[key].update(buffer.data)
    generators = {}
    for entry, data in local_state.items():
        if entry.startswith(GLOBAL):
            generators[entry.removeprefix(GLOBAL)] = xxhash.xxh32_intdigest(data)
        elif entry.startswith((BUFFER, "item/")):
            hashes[entry.split("/")[1]].update(data)
    digests = {key: digest.intdigest() for key, digest in hashes.items()}
    return StateDigests(commit_index, step, time.time(), digests, generators, _flip_target(items, protected).replicas)


def flip_bit(protected: Protected, before_write: Callable[[], object]) -> None:
    items = protected.shared()
    target = _flip_target(items, protected)
    before_write()
    packed = items[target.key]
    packed.detach()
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
