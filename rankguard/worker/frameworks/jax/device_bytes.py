"""The bytes of an array on an accelerator. They are hashed, checked and copied there."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rankguard.state.format import hashing
from rankguard.state.format.device_buffer import DeviceBuffer, DeviceMemory, DeviceReader, Raw, is_device_type
from rankguard.state.format.hashing import HALF_BITS, ROW_WORDS, WORD_BYTES
from rankguard.state.format.tree import bytes_of

Pieces = Sequence[tuple[Any, Any]]  # a rank's blocks of one array, each after its place in their whole

_OWN_MEMORY = "device"  # as against the host's pinned memory


def stays_on_device(block: Any) -> bool:
    """JAX cannot view the bits of complex numbers, nor of types that are narrower than a byte."""
    (device,) = block.devices()
    if not (is_device_type(device.platform) and block.sharding.memory_kind == _OWN_MEMORY and block.size):
        return False
    is_real = jnp.issubdtype(block.dtype, jnp.floating) or jnp.issubdtype(block.dtype, jnp.integer)
    return bool(block.dtype == bool or (is_real and jax.dtypes.itemsize_bits(block.dtype) >= 8))


def joined_on_host(pieces: Pieces, shape: Sequence[int]) -> Raw:
    if len(pieces) == 1:
        return bytes_of(np.asarray(pieces[0][1]))
    joined = np.empty(shape, pieces[0][1].dtype)
    for at, block in pieces:
        joined[at] = np.asarray(block)
    return bytes_of(joined)


def is_finite(block: Any) -> bool:
    with _on_one_device():
        return bool(jnp.isfinite(block).all() if stays_on_device(block) else np.isfinite(np.asarray(block)).all())


class JaxBytes(DeviceBuffer):
    def __init__(self, pieces: Pieces, shape: Sequence[int], span: range | None = None) -> None:
        self._pieces = pieces
        self._shape = shape
        self._all = range(sum(block.nbytes for _, block in pieces))
        self._span = self._all if span is None else span
        (self._device,) = pieces[0][1].devices()
        self.reader = _reader_for(self._device.id)

    @property
    def address(self) -> int:
        return int(self._pieces[0][1].unsafe_buffer_pointer() + self._span.start)

    def __len__(self) -> int:
        return len(self._span)

    def __getitem__(self, span: slice, /) -> "JaxBytes":
        return JaxBytes(self._pieces, self._shape, self._span[span])

    def fetch(self) -> Raw:
        return joined_on_host(self._pieces, self._shape)[self._span.start : self._span.stop]

    def clone(self) -> "JaxBytes | None":
        """The script may donate the array."""
        try:
            with _on_one_device():
                pieces = [(at, jnp.copy(block).block_until_ready()) for at, block in self._pieces]
        except jax.errors.JaxRuntimeError:
            return None
        return JaxBytes(pieces, self._shape, self._span)

    def memory(self) -> DeviceMemory:
        stats = self._device.memory_stats() or {}
        return DeviceMemory(*(stats.get(name, 0) for name in ("bytes_limit", "bytes_in_use", "peak_bytes_in_use")))

    @classmethod
    def fetch_all(cls, buffers: Sequence["JaxBytes"]) -> list[Raw]:
        for buffer in buffers:
            for _, block in buffer._pieces:
                block.copy_to_host_async()
        return [buffer.fetch() for buffer in buffers]

    @classmethod
    def row_sums(cls, buffers: Sequence["JaxBytes"]) -> list[bytes]:
        with _on_one_device():
            keys = jax.device_put(hashing.keys(), buffers[0]._device)
            sums = jax.device_get([_row_sums(buffer._joined(), keys) for buffer in buffers])
        return [of_buffer.tobytes() for of_buffer in sums]

    @classmethod
    def largest_magnitudes(cls, buffers: Sequence["JaxBytes"], width: int) -> list[int]:
        with _on_one_device():
            return list(map(int, jax.device_get([_largest_magnitude(buffer._joined()) for buffer in buffers])))

    def _joined(self) -> Any:
        """On the first of its devices."""
        joined = self._pieces[0][1]
        if len(self._pieces) > 1:
            joined = jnp.zeros(self._shape, joined.dtype, device=self._device)
            for at, block in self._pieces:
                joined = joined.at[at].set(jax.device_put(block, self._device))
        if self._span == self._all:
            return joined
        return _unsigned(joined).view(jnp.uint8)[self._span.start : self._span.stop]


@functools.cache
def _reader_for(device_id: int) -> DeviceReader:
    def read(buffers: Iterable[JaxBytes]) -> Iterator[Raw]:
        return (buffer.fetch() for buffer in buffers)

    return read


@contextlib.contextmanager
def _on_one_device() -> Iterator[None]:
    with jax.set_mesh(None), jax.transfer_guard("allow"), jax.numpy_rank_promotion("allow"):
        yield


def _unsigned(array: Any) -> Any:
    flat = array.reshape(-1)
    return flat.astype(jnp.uint8) if flat.dtype == bool else flat.view(f"u{flat.dtype.itemsize}")


@jax.jit
def _largest_magnitude(array: Any) -> Any:
    return ((_unsigned(array) << 1) >> 1).max()


@jax.jit
def _row_sums(array: Any, keys: Any) -> Any:
    """A zero adds nothing to a sum, so a last row may be padded."""
    flat = _unsigned(array)
    words = jnp.pad(flat, (0, -flat.nbytes % WORD_BYTES // flat.itemsize)).view(jnp.uint32)
    length = min(len(words), ROW_WORDS)
    words = jnp.pad(words, (0, -len(words) % length)).reshape(-1, length)
    for _ in range(2):
        words = (words ^ (words >> HALF_BITS)) * keys[:length]
    return jnp.stack([words.sum(1, jnp.uint32), (words >> HALF_BITS).sum(1, jnp.uint32)], 1)
