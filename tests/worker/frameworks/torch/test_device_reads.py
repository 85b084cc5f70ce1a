"""Which reads of a device wait for it, and that a write which was assumed away is found by the next copy."""

import contextlib
import weakref
from unittest.mock import Mock

import pytest
import torch
from stand_in_device import StandInDevice
from torch import nn

from rankguard.worker.frameworks.interface import Reading
from rankguard.worker.frameworks.torch.state.objects import TorchObjects
from rankguard.worker.frameworks.torch.state.small_reads import state_dict_of
from rankguard.worker.frameworks.torch.state.tensors import flat_bytes

VOTE = Reading(None, is_exact=True)
COMMIT = Reading("commit", follows_update=True)
START = Reading("start")


class Rank:
    def __init__(self, device):
        self.device = device
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.model.register_buffer("table", torch.zeros(1 << 15))
        self.small = self.model[1].running_mean
        self.objects = TorchObjects(torch.device("cpu"))
        self.objects.adopt("model", self.model, None)
        for reading in [VOTE, COMMIT, START] * 4 + [VOTE]:
            self.read(reading)

    def read(self, reading):
        """Returns how many copies that took."""
        self.device.take_counts()
        self.objects.begin_reading(reading)
        self.state = {}
        self.objects.save(self.state)
        self.version = self.objects.version(self.model)
        self.objects.end_reading()
        return len(self.device.counts.copies)

    def is_saved(self):
        tensors = {"buffer/model/1.running_mean": self.small, "buffer/model/table": self.model.table}
        return all(torch.equal(self.objects.from_entry(self.state[name]), now) for name, now in tensors.items())


@pytest.fixture
def rank():
    with StandInDevice() as device, contextlib.closing((rank := Rank(device)).objects):
        yield rank


def test_only_the_vote_copies_while_the_update_changes_only_weights(rank):
    for _ in range(3):
        rank.model[0].weight.data += 1
        assert [rank.read(COMMIT), rank.read(START)] == [0, 0]
        at_start = rank.version
        rank.model(torch.randn(3, 4))
        assert rank.read(VOTE) == 1
        assert rank.is_saved() and rank.version == at_start and not rank.objects.take_missed_write()


def test_a_counted_write_is_read_at_once(rank):
    rank.small += 1
    assert rank.read(COMMIT) == 1 and rank.is_saved()
    assert not rank.objects.take_missed_write()


@pytest.mark.parametrize("name", ["small", "large"])
def test_an_uncounted_write_is_missed_once_and_then_looked_for(rank, name):
    data = (rank.small if name == "small" else rank.model.table[777:778]).data
    for is_missed in (True, False):
        data += 1
        rank.read(COMMIT)
        assert rank.is_saved() != is_missed
        rank.read(START)
        rank.read(VOTE)
        assert rank.is_saved() and rank.objects.take_missed_write() == is_missed


def test_a_missed_write_shows_though_the_next_step_has_undone_it(rank):
    rank.small.data += 1
    rank.read(COMMIT)
    rank.small.data -= 1
    assert rank.objects.take_missed_write()


def test_an_uncounted_write_to_weights_is_missed_in_a_tail_and_seen_before_the_vote(rank):
    weight = rank.model[0].weight.data
    rank.read(COMMIT)
    weight += 1
    rank.read(START)
    assert rank.objects.take_missed_write()
    rank.read(START)
    at_start = rank.version
    weight += 1
    rank.read(VOTE)
    assert rank.version != at_start and not rank.objects.take_missed_write()


def test_a_provisional_reading_leaves_the_copy_to_the_next(rank):
    rank.small += 1
    assert [rank.read(COMMIT._replace(is_provisional=True)), rank.read(START)] == [0, 1]
    assert rank.is_saved() and not rank.objects.take_missed_write()


def test_memory_that_is_freed_or_dropped_is_neither_read_nor_held(rank):
    freed = torch.ones(100)
    overwritten = torch.ones(1)
    dropped = torch.ones(1 << 20)
    storage = weakref.ref(dropped.untyped_storage())
    rank.objects.begin_reading(START)
    rank.objects.version([freed, overwritten, dropped])
    rank.objects.end_reading()
    freed.untyped_storage().resize_(0)
    overwritten.untyped_storage().data_ptr = Mock(side_effect=RuntimeError)  # as after a compiled graph's next run
    del dropped
    assert storage() is None and rank.read(VOTE) == 1
    assert overwritten.untyped_storage().data_ptr.called


def test_all_values_of_an_update_come_in_one_copy(rank):
    values = [torch.tensor(1.5).bfloat16(), torch.tensor([0.0, torch.inf]), torch.ones(1 << 20), torch.tensor([3])]
    rank.device.take_counts()
    rank.objects.begin_reading(VOTE)
    rank.objects.expect([{"values": values}], to_inspect=True)
    assert list(map(rank.objects.inspect, values)) == [(True, 1.5), (False, None), (True, None), (True, 3.0)]
    [(size, _, _)] = rank.device.counts.copies
    assert size < 1 << 16


def test_a_scalers_state_and_version_follow_its_private_tensors(rank):
    scaler = torch.amp.GradScaler("cpu")
    unused = rank.objects.version(scaler)
    scaler.scale(rank.model[0].weight.sum()).backward()
    scaler.step(torch.optim.SGD(rank.model.parameters()))
    assert rank.objects.version(scaler) == unused
    scaler.update()
    assert (updated := rank.objects.version(scaler)) != unused
    scaler.set_growth_interval(7)
    assert rank.objects.version(scaler) != updated
    rank.device.take_counts()
    assert state_dict_of(scaler) == scaler.state_dict()
    assert all(is_pinned for _, is_pinned, _ in rank.device.counts.copies)


def test_a_view_of_a_tensors_bytes_shares_its_version_counter():
    flat = flat_bytes(tensor := torch.ones(3))
    tensor += 1
    assert flat._version == 1
