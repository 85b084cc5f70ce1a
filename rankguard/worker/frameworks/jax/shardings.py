"""Where an array lies, in words that hold in every generation, and which of it each rank has."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from rankguard.state.format.shards import Shard, Spans, ranks_of
from rankguard.state.format.tree import Unpackable
from rankguard.worker.frameworks.jax.processes import rank_of

Block = tuple[tuple[int, int], ...]  # a start and a stop in each dimension


@dataclass(frozen=True)
class RankShare:
    """What this rank has of an array: its devices' blocks, joined into one."""

    spans: Spans
    places: dict[Any, tuple[slice, ...]]  # of each device's block in that
    shard: Shard | None  # None if every rank has all of the array


def describe(sharding: Sharding) -> dict[str, Any]:
    """The same on all ranks: a rank's own devices go by their local numbers."""
    if not sharding.addressable_devices:
        raise Unpackable("an array on devices of which this rank has none")
    is_local = sharding.is_fully_addressable
    numbers = {device: number for number, device in enumerate(jax.local_devices() if is_local else jax.devices())}
    if not sharding.addressable_devices <= numbers.keys():
        raise Unpackable("an array that is not on this generation's default devices; make it inside the function")
    description: dict[str, Any] = {"local": is_local, "memory": sharding.memory_kind}
    if isinstance(sharding, SingleDeviceSharding):
        return description | {"devices": numbers[min(sharding.device_set)]}
    if not isinstance(sharding, NamedSharding) or sharding.spec.unreduced or sharding.spec.reduced:
        raise Unpackable("an array that is unreduced, or has neither a NamedSharding nor a single device")
    mesh: Any = sharding.mesh
    return description | {
        "devices": np.reshape([numbers[device] for device in mesh.devices.flat], mesh.devices.shape).tolist(),
        "axes": [[name, kind.name] for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True)],
        "spec": list(sharding.spec),
    }


def trimmed(sharding: Sharding) -> Sharding:
    """The spec of a key's data ends in None after a program's first runs, and not after later ones."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    partitions = list(sharding.spec)
    while partitions and partitions[-1] is None:
        partitions.pop()
    return sharding.update(spec=sharding.spec.update(partitions=partitions))


def sharding_of(description: dict[str, Any]) -> Sharding:
    devices = np.array(jax.local_devices() if description["local"] else jax.devices())[np.array(description["devices"])]
    if "axes" not in description:
        return SingleDeviceSharding(devices, memory_kind=description["memory"])
    axes = description["axes"]
    mesh = Mesh(devices, tuple(name for name, _ in axes), axis_types=tuple(AxisType[kind] for _, kind in axes))
    spec = PartitionSpec(*(tuple(entry) if isinstance(entry, list) else entry for entry in description["spec"]))
    return NamedSharding(mesh, spec, memory_kind=description["memory"])


def share_of(sharding: Any, shape: tuple[int, ...]) -> RankShare:
    blocks: dict[int, dict[Any, Block]] = defaultdict(dict)
    for device, index in sharding.devices_indices_map(shape).items():
        block = tuple(cut.indices(length)[:2] for cut, length in zip(index, shape, strict=True))
        blocks[rank_of(device.process_index)][device] = block
    spans = {rank: _spans(set(own.values())) for rank, own in blocks.items()}
    own_rank = rank_of(jax.process_index())
    ours = spans[own_rank]
    size = jax.process_count()
    places = {device: _place_in(ours, block) for device, block in blocks[own_rank].items()}
    replicas = ranks_of((rank for rank in spans if spans[rank] == ours), size)
    if sharding.is_fully_addressable or not replicas:
        return RankShare(ours, places, None)
    return RankShare(ours, places, Shard(ranks_of(spans, size), replicas, ours))


def _spans(blocks: set[Block]) -> Spans:
    spans = [sorted(map(list, set(runs))) for runs in zip(*blocks, strict=True)]
    if math.prod(map(len, spans)) != len(blocks):
        raise Unpackable("an array on a mesh in which a rank's devices do not form a rectangle")
    return spans


def _place_in(spans: Spans, block: Block) -> tuple[slice, ...]:
    """Where a block lies once all runs of `spans` are joined."""
    place = []
    for (start, stop), runs in zip(block, spans, strict=True):
        offset = sum(run[1] - run[0] for run in runs if run[0] < start)
        place.append(slice(offset, offset + stop - start))
    return tuple(place)
