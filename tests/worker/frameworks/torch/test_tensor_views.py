"""Reading a tensor leaves it as it was, and what was read stays readable."""

import gc

import pytest
import torch

from rankguard.state.format import device_buffer
from rankguard.state.format.tree import pack, unpack
from rankguard.worker.frameworks.torch.state.tensors import host_tensors

SMALL = 4
LARGE = 1 << 20


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_tensor_that_was_read_can_be_resized(size, staged, monkeypatch):
    monkeypatch.setattr(device_buffer, "DEVICE_TYPES", ("cpu",) if staged else ())
    tensor = torch.ones(size)
    pack(tensor, host_tensors()).digests()
    host_tensors().to_entry(tensor)
    assert tensor.resize_(2 * size)[:size].sum() == size


def test_a_small_tensor_may_be_resized_before_its_bytes_are_used():
    tensor = torch.ones(SMALL)
    packed = pack(tensor, host_tensors())
    tensor.zero_().resize_(LARGE)
    assert unpack(packed, host_tensors()).tolist() == [1] * SMALL


def test_a_large_tensor_is_viewed_and_kept_alive():
    parameter = torch.nn.Parameter(torch.ones(LARGE))
    packed = pack(parameter, host_tensors())
    assert packed.buffers[0].ctypes.data == parameter.data_ptr()
    parameter.data = torch.zeros(LARGE)
    del parameter
    gc.collect()
    assert unpack(packed, host_tensors()).sum() == LARGE


def test_a_tensor_whose_storage_was_given_up_is_not_read():
    tensor = torch.ones(LARGE)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        pack(tensor, host_tensors())
