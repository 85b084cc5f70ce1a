"""How much of an item differs between two replicas, and whether the default audit calls that corruption."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from rankguard.state.format.shards import part_name
from rankguard.state.format.tree import pack
from rankguard.worker.audit.corruption import Evidence, Trust, is_corruption
from rankguard.worker.audit.extent import Extent, measure_extent
from rankguard.worker.audit.replicas import Difference


def state():
    return {"rate": 0.1, "arrays": np.random.default_rng(0).normal(size=(4, 64))}


def extent_between(*states):
    items = [pack([each["rate"], *map(np.array, each["arrays"])]) for each in states]
    difference = Difference("item", part_name(items[0].holders), {0: 0, 1: 1})
    rows = [None, None]
    barrier = threading.Barrier(2, timeout=60)

    def exchange(rank, row):
        barrier.wait()
        rows[rank] = row
        barrier.wait()
        return list(rows)

    with ThreadPoolExecutor(2) as ranks:
        (extent,) = set(
            ranks.map(lambda rank: measure_extent(items[rank], difference, rank, partial(exchange, rank)), (0, 1))
        )
    return extent


@pytest.mark.parametrize(
    ("where", "extent", "corrupt"),
    [
        (np.s_[1, 5], Extent.SPOT, True),
        (np.s_[:3, 5], Extent.SPOT, True),
        (np.s_[1], Extent.SOME, True),
        (np.s_[:], Extent.MOST, False),
    ],
    ids=["one value", "a value and its moments", "one array", "all"],
)
def test_values_that_differ(where, extent, corrupt):
    other = state()
    other["arrays"][where] += 0.3
    assert extent_between(state(), other) is extent
    assert is_corruption(Evidence(extent, replicas=2, has_majority=False), Trust.FULL) == corrupt


@pytest.mark.parametrize("bit", [0, 31, 32, 62])
def test_one_bit_is_corruption_even_in_data_that_is_not_known_to_be_kept_equal(bit):
    other = state()
    other["arrays"].view(np.int64)[2, 63] ^= 1 << bit
    assert extent_between(state(), other) is Extent.BIT
    assert is_corruption(Evidence(Extent.BIT, replicas=2, has_majority=False, is_covered=False), Trust.NEW)


def test_a_setting_that_differs_is_the_scripts():
    assert extent_between(state(), state() | {"rate": 0.2}) is Extent.SETTINGS
    assert not is_corruption(Evidence(Extent.SETTINGS, replicas=3, has_majority=True), Trust.FULL)
