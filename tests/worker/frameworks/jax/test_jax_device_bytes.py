"""JAX's arrays stay on an accelerator, for which the CPU stands in here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rankguard.state.format import device_buffer
from rankguard.state.format.finite import not_finite_among
from rankguard.state.format.hashing import ROW_WORDS, hash_of
from rankguard.state.format.rank_file import named_tensors
from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.worker.frameworks.jax import device_bytes
from rankguard.worker.frameworks.jax.device_bytes import JaxBytes
from rankguard.worker.frameworks.jax.objects import JaxObjects


@pytest.fixture
def fetched(monkeypatch):
    """The shapes of the arrays that have gone to the host."""
    shapes = []
    join = device_bytes.joined_on_host
    monkeypatch.setattr(device_buffer, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(
        device_bytes, "joined_on_host", lambda pieces, shape: shapes.append(shape) or join(pieces, shape)
    )
    return shapes


def test_digests_and_checks_fetch_nothing_and_are_those_of_the_host(fetched):
    values = np.random.default_rng(0).standard_normal(2 * ROW_WORDS + 3, np.float32)
    arrays = [values, values.astype(jnp.bfloat16), values[:5] > 0, np.float32([1, np.nan]), values[:2] * 1j]
    packed = pack([*map(jnp.asarray, arrays), jax.random.key(0)], JaxObjects(), fetch=False)
    digests = packed.digests()
    assert not_finite_among({name: tensor for name, tensor, _ in named_tensors("", packed)}) == ["item//3"]
    assert not fetched
    assert Packed.from_bytes(packed.to_bytes()).digests() == digests


def test_blocks_and_slices_hash_as_their_bytes_do(fetched):
    whole = np.arange(24, dtype=np.float32).reshape(4, 6)
    buffer = JaxBytes([(at, jnp.asarray(whole[at])) for at in (np.s_[:, :3], np.s_[:, 3:])], whole.shape)
    data = whole.reshape(-1).view(np.uint8)
    assert [hash_of(buffer), hash_of(buffer[5:50])] == [hash_of(part, of_device=True) for part in (data, data[5:50])]
    assert not fetched and buffer[5:50].fetch().tobytes() == data[5:50].tobytes()


@pytest.mark.parametrize("capacity", [0, 1 << 30])
def test_a_copy_outlives_a_donation_wherever_it_is_kept(fetched, monkeypatch, capacity):
    monkeypatch.setattr(JaxBytes, "memory", lambda buffer: device_buffer.DeviceMemory(capacity, 0, 0))
    packed = pack(array := jnp.arange(9.0), objects := JaxObjects(), fetch=False)
    packed.detach()
    assert bool(fetched) == (not capacity)
    array.delete()
    assert unpack(packed, objects).tolist() == list(range(9))
