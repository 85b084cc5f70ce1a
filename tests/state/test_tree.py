"""Values come back from their stored form as they were, and none needs pickle."""

import gc
import math
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from rankguard.state.format.tree import Packed, Unpackable, pack, unpack
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec

TENSORS = TensorCodec(torch.device("cpu"))


def round_trip(value):
    return unpack(Packed.from_bytes(pack(value, TENSORS).to_bytes()), TENSORS)


@pytest.mark.parametrize(
    "value",
    [
        None, True, 10**30, -0.0, math.nan, -math.inf, 1j, "\udc80é", b"\0\n", b"", range(1, 9, 2), Path("a/b"),
        {0: "int", "0": "text", (1, 2): [(), {3}]}, ["array", 0], OrderedDict(b=1, a=2), Counter({3: 2}),
        defaultdict(list, a=[1]), deque([1], maxlen=2), frozenset([1]), np.float32(0.1), np.array(3),
        np.arange(6, dtype=np.int16).reshape(2, 3).T, np.empty((0, 2)), torch.bfloat16, torch.Size([2]),
        torch.device("cpu"),
    ],
    ids=repr,
)  # fmt: skip
def test_values_come_back_with_their_types(value):
    back = round_trip(value)
    assert (type(back), repr(back)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.tensor([True, False]),
        torch.arange(10)[3::4],
        torch.arange(10)[3::40],
        torch.ones(1).expand(2, 3),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(3).to_sparse(),
        torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_tensors(tensor):
    back = round_trip(tensor)
    assert (back.dtype, back.layout) == (tensor.dtype, tensor.layout)
    assert torch.equal(back.to_dense(), tensor.to_dense())


def test_memory_layout_and_ties_are_kept():
    weight = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert len(pack([weight, weight], TENSORS).buffers) == 1
    first, second = round_trip([weight, weight])
    assert first is second
    assert first.stride() == weight.stride()
    assert torch.equal(first, weight)


def test_a_detached_copy_no_longer_follows_the_tensor():
    weight = torch.zeros(1 << 16)
    packed = pack(weight, TENSORS)
    before = packed.digests()
    weight += 1
    assert packed.digests() != before
    packed.detach()
    weight += 1
    assert unpack(packed, TENSORS).unique().tolist() == [1]


def test_what_would_need_pickle_is_refused_with_its_place():
    with pytest.raises(Unpackable, match="function") as caught:
        pack({"a": [1, lambda: 0]})
    assert caught.value.path == "['a'][1]"
    with pytest.raises(Unpackable):
        pack(np.array([object()]))
    loop = []
    loop.append(loop)
    with pytest.raises(Unpackable, match="contains itself"):
        pack(loop)


def test_a_large_tree_sets_off_no_more_collections_than_a_small_one():
    def collections(size):
        value = [{"array": np.ones(1)} for _ in range(size)]
        gc.collect()
        before = sum(stats["collections"] for stats in gc.get_stats())
        unpack(pack(value))
        return sum(stats["collections"] for stats in gc.get_stats()) - before

    assert collections(20_000) <= collections(2_000) + 1
    assert gc.isenabled()
