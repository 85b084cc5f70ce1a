"""Hashes, checks of finiteness and copies of state that is on a device, with the stand-in for one."""

import numpy as np
import pytest
import torch
from stand_in_device import StandInDevice

from rankguard.state.format import tree
from rankguard.state.format.device_buffer import DeviceBuffer
from rankguard.state.format.device_copies import DeviceCopies
from rankguard.state.format.finite import not_finite_among
from rankguard.state.format.hashing import ROW_BYTES, hash_of, hashes_of
from rankguard.state.format.rank_file import named_tensors
from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.worker.frameworks.torch.state import reductions
from rankguard.worker.frameworks.torch.state.staging import DeviceBytes
from rankguard.worker.frameworks.torch.state.tensors import host_tensors

MIB = 1 << 20


@pytest.fixture
def device():
    with StandInDevice() as device:
        yield device


@pytest.fixture
def copies(monkeypatch):
    monkeypatch.setattr(tree, "device_copies", copies := DeviceCopies())
    return copies


def view_of(value):
    return pack(value, host_tensors(), fetch=False)


def copy_of(value):
    packed = view_of(value)
    packed.detach()
    return packed


def is_on_device(packed):
    return all(isinstance(buffer, DeviceBuffer) for buffer in packed.buffers)


def test_a_device_gives_the_hosts_hashes_with_one_small_copy(device, monkeypatch):
    monkeypatch.setattr(reductions, "_CHUNK_BYTES", 2 * ROW_BYTES)
    data = torch.randint(256, (6 * ROW_BYTES,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    sizes = [0, 1, 3, 4, 4, 7, *[ROW_BYTES - 1] * 3, ROW_BYTES, ROW_BYTES + 5, 5 * ROW_BYTES + 2]
    flats = [data[start : start + size] for start, size in enumerate(sizes)]
    hashes = hashes_of(list(map(DeviceBytes, flats)))
    assert hashes == [hash_of(flat.numpy(), of_device=True) for flat in flats]
    assert len(set(hashes)) == len(sizes)
    [(size, is_pinned, _)] = device.counts.copies
    assert is_pinned and size < 200


def test_the_hash_of_a_devices_array_shows_flips_swaps_signs_and_length():
    weights = np.random.default_rng(0).standard_normal(ROW_BYTES // 2, np.float32)
    changed = [weights, -weights, weights[::-1], np.roll(weights, ROW_BYTES // 4), np.append(weights, np.float32(0))]
    for bit in range(32):
        for places in ([5], [5, 6], [5, 5 + ROW_BYTES // 4]):
            changed.append(flipped := weights.copy())
            flipped.view(np.uint32)[places] ^= np.uint32(1 << bit)
    assert len({hash_of(tree.bytes_of(array), of_device=True) for array in changed}) == len(changed)


def test_digests_are_the_same_wherever_the_bytes_are(device):
    weight = torch.randn(300, 300)
    state = [weight, weight.T, weight[::2], weight[0, 0], weight[:0], torch.eye(3).to_sparse(), np.ones(3), b"bytes"]
    on_device = view_of(state)
    digests = on_device.digests()
    assert sum(size for size, _, _ in device.counts.copies) < 100
    assert Packed.from_bytes(on_device.to_bytes()).digests() == digests


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
def test_what_is_not_finite_is_found_on_the_device(device, dtype):
    values = {"fine": [-1.0, 2.0], "mask": [0.0, -np.inf], "best": [np.inf], "nan": [np.nan], "none": []}
    packed = view_of({name: torch.tensor(numbers).to(dtype) for name, numbers in values.items()})
    found = not_finite_among({name: tensor for name, tensor, _ in named_tensors("", packed)})
    assert found == ["item//mask", "item//nan"]
    assert len(device.counts.copies) == 1


def test_a_copy_stays_on_the_device_while_it_fits_beside_the_scripts_peak(device, copies):
    weight = torch.ones(MIB // 4)
    device.capacity = 10 * MIB
    device.peak = 7 * MIB
    kept = [copy_of(weight), copy_of(weight)]
    assert all(map(is_on_device, kept)) and not device.counts.copies
    assert not is_on_device(third := copy_of(weight))
    weight += 1
    assert all(unpack(packed, host_tensors()).eq(1).all() for packed in [*kept, third])


def test_our_own_copies_do_not_count_as_the_scripts_peak(device, copies):
    device.capacity = 9 * MIB
    device.peak = 7 * MIB
    undo = copy_of(torch.ones(MIB // 4))
    device.peak += MIB
    del undo
    assert is_on_device(copy_of(torch.ones(MIB // 4)))


def test_all_copies_go_to_the_host_once_the_script_has_run_out_of_memory(device, copies):
    kept = copy_of(torch.arange(9.0))
    digests = kept.digests()
    copies.move_to_host(for_good=True)
    assert not is_on_device(kept) and kept.digests() == digests
    assert not is_on_device(copy_of(torch.ones(3)))


def test_a_copy_goes_to_the_host_if_the_device_refuses_it(device, copies, monkeypatch):
    def refuse(tensor):
        monkeypatch.undo()
        raise torch.OutOfMemoryError

    packed = view_of(torch.arange(9.0))
    monkeypatch.setattr(torch.Tensor, "clone", refuse)
    packed.detach()
    assert not is_on_device(packed) and torch.equal(unpack(packed, host_tensors()), torch.arange(9.0))
