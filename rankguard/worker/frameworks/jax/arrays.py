"""JAX's arrays as raw bytes."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankguard.errors import CheckpointError
from rankguard.state.format.device_buffer import DeviceBuffer, fetched
from rankguard.state.format.reader import SavedArray
from rankguard.state.format.shards import Shard, extent
from rankguard.state.format.tree import ArrayLost, Raw, Unpackable, bytes_of
from rankguard.worker.frameworks.jax import private, shardings
from rankguard.worker.frameworks.jax.device_bytes import JaxBytes, joined_on_host, stays_on_device
from rankguard.worker.frameworks.no_framework import NumpyCodec


class JaxArrayCodec:
    """The ArrayCodec for one backend: it keeps what it has worked out about that one's devices."""

    def __init__(self) -> None:
        self._describe = functools.cache(shardings.describe)
        self._share_of = functools.cache(shardings.share_of)
        self._sharding_of = functools.cache(lambda text: shardings.sharding_of(json.loads(text)))

    def to_raw(self, value: object) -> tuple[Any, Raw | DeviceBuffer] | None:
        if not isinstance(value, jax.Array):
            return None
        if isinstance(value, jax.core.Tracer):
            raise Unpackable("a tracer that has escaped from a transformation")
        if value.is_deleted():
            raise ArrayLost("one of its arrays was donated or deleted; assign the new ones inside job.update()")
        data = _data_of(value)
        description = {"dtype": data.dtype.name, "shape": list(data.shape), **self.place_of(value)}
        if data is not value:
            description["key"] = str(jax.random.key_impl(value))
        if data.weak_type:
            description["weak"] = True
        share = self._share_of(data.sharding, data.shape)
        if share.shard:
            description["mesh"] = 0
        try:
            placed = [(share.places[device], block) for device, block in blocks_of(data)]
            pieces = list({str(at): (at, block) for at, block in placed}.values())
            if not stays_on_device(pieces[0][1]):
                return description, joined_on_host(pieces, extent(share.spans))
            jax.block_until_ready([block for _, block in pieces])
            return description, JaxBytes(pieces, extent(share.spans))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise ArrayLost(f"the work that makes one of its arrays has failed: {error}") from None

    def shard(self, value: Any) -> Shard | None:
        data = _data_of(value)
        return self._share_of(data.sharding, data.shape).shard

    def place_of(self, array: jax.Array, trims_keys: bool = True) -> dict[str, Any]:
        data = _data_of(array)
        is_trimmed = trims_keys and data is not array
        device = min(data.sharding.addressable_devices, key=str, default=None)
        return {
            "device": device and device.platform,
            "sharding": self._describe(shardings.trimmed(data.sharding) if is_trimmed else data.sharding),
            "committed": data.committed,
        }

    def from_raw(self, description: Any, raw: Raw, share: bool) -> Any:
        sharding = self._sharding_of(json.dumps(description["sharding"]))
        shape = tuple(description["shape"])
        ours = self._share_of(sharding, shape)
        joined = _view(fetched(raw), description["dtype"], extent(ours.spans))
        # Copied, since on CPUs an array may keep the very memory that it is given.
        blocks = {device: np.array(joined[at]) for device, at in ours.places.items()}
        with jax.set_mesh(None):
            if description["committed"]:
                pieces = [jax.device_put(block, _alone(device, sharding)) for device, block in blocks.items()]
                array = jax.make_array_from_single_device_arrays(shape, sharding, pieces)
            else:
                with jax.default_device(min(blocks)):
                    array = jax.device_put(blocks[min(blocks)])
            if "key" in description:
                return jax.random.wrap_key_data(array, impl=description["key"])
            return private.weakened(array) if "weak" in description else array

    def cut_like(self, live: object, saved: SavedArray) -> Any:
        """With the sharding of the live array, or else whole."""
        place = self.place_of(live if isinstance(live, jax.Array) else jax.device_put(0))
        shape = tuple(saved.description["shape"])
        if isinstance(live, jax.Array) and _data_of(live).shape != shape:
            raise CheckpointError(f"{saved.name} has the shape {list(shape)}, and now it is {list(live.shape)}")
        spans = self._share_of(self._sharding_of(json.dumps(place["sharding"])), shape).spans
        return self.from_raw(saved.description | place, saved.cut(spans)[1], share=False)


class JaxHostCodec(NumpyCodec):
    """As numpy's arrays, with no backend. A typed key becomes its data."""

    def to_raw(self, value: object) -> tuple[Any, Raw] | None:
        """For the types that numpy has only from JAX, such as bfloat16."""
        if not (isinstance(value, np.ndarray) and jnp.issubdtype(value.dtype, jnp.number)):
            return None
        return {"dtype": value.dtype.name, "shape": list(value.shape)}, bytes_of(value)

    def from_raw(self, description: Any, raw: Raw, share: bool) -> object:
        return _view(raw, description["dtype"], description["shape"])


def blocks_of(array: Any) -> list[tuple[Any, Any]]:
    """This rank's, each after its device. Of an array that every device has whole, only one."""
    if array.is_fully_replicated:  # `addressable_shards` raises for one that device_put has made of a local array
        return [(min(array.sharding.addressable_devices, key=str), array.addressable_data(0))]
    return [(shard.device, shard.data) for shard in array.addressable_shards]


def _data_of(array: jax.Array) -> Any:
    return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _alone(device: Any, sharding: jax.sharding.Sharding) -> jax.sharding.Sharding:
    return jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)


def _view(raw: Raw, dtype: str, shape: list[int]) -> Any:
    return raw.view(jnp.dtype(dtype)).reshape(shape)
