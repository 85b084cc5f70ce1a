"""A module's buffers as rank-local state: each save has their bytes, and copies only those that have changed."""

import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rankguard.state.format import device_buffer
from rankguard.worker.frameworks.torch.state import large_buffers, staging
from rankguard.worker.frameworks.torch.state.modules import Buffers
from rankguard.worker.frameworks.torch.state.tensors import host_tensors

ENTRY = "buffer/model/table"
ROWS = 1000  # of 2,000 bytes
UNSAMPLED = (3, 100)


class Watched:
    """A module with one buffer, whose clock stands still."""

    def __init__(self, table, saves=12):
        self.module = nn.Module()
        self.module.register_buffer("table", table)
        self.inexact = []
        self.buffers = Buffers(host_tensors())
        self.buffers.report_to(lambda name, why: self.inexact.append(name))
        self.buffers.watch("model", self.module)
        for _ in range(saves):
            self.save()

    @property
    def table(self):
        return self.module.table

    def save(self):
        self.state = {}
        self.buffers.save(self.state)
        return self.state[ENTRY]

    def is_saved_right(self):
        return self.save() == host_tensors().to_entry(self.table)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=1e9, time=lambda: clock.now)
    monkeypatch.setattr(large_buffers, "time", clock)
    return clock


@pytest.fixture(params=["host", "device"])
def place(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr(device_buffer, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(staging, "SLAB_BYTES", 1 << 19)


def large():
    return torch.rand(ROWS, 500)


def allocated(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def count_calls(monkeypatch, watched, name):
    calls = []
    method = getattr(watched.buffers._tensors, name)
    monkeypatch.setattr(watched.buffers._tensors, name, lambda *given: calls.append(name) or method(*given))
    return calls


SEEN_AT_ONCE = {
    "one element": lambda module: module.table[UNSAMPLED].add_(1),
    "all through data": lambda module: module.table.data.add_(1),
    "all through numpy": lambda module: module.table.numpy().fill(3),
    "replaced": lambda module: setattr(module, "table", module.table + 1),
    "other data": lambda module: setattr(module.table, "data", module.table + 1),
    "other shape": lambda module: setattr(module.table, "data", module.table.view(-1)),
    "other type": lambda module: setattr(module.table, "data", module.table.view(torch.int32)),
    "transposed": lambda module: setattr(module.table, "data", module.table.t()),
    "grown": lambda module: module.table.resize_(2 * ROWS, 500).fill_(1),
    "shrunk": lambda module: module.table.resize_(2, 2),
    "emptied": lambda module: module.table.resize_(0),
    "expanded": lambda module: setattr(module, "table", module.table[:1].expand(ROWS, -1)),
    "sliced": lambda module: setattr(module, "table", module.table[:, ::2]),
    "conjugated": lambda module: setattr(module, "table", module.table.view(torch.complex64).conj()),
    "sparse": lambda module: setattr(module, "table", module.table[:4].to_sparse()),
    "removed": lambda module: setattr(module, "table", None),
}


@pytest.mark.parametrize("rows", [8, ROWS])
@pytest.mark.parametrize("change", SEEN_AT_ONCE)
def test_a_first_change_after_many_saves_is_in_the_next_and_can_be_undone(place, rows, change):
    watched = Watched(torch.rand(rows, 500))
    before = watched.state
    SEEN_AT_ONCE[change](watched.module)
    assert watched.is_saved_right() and watched.state != before
    watched.buffers.load(before)
    assert watched.is_saved_right() and watched.state == before
    assert not watched.inexact


def test_a_constant_buffer_is_read_only_now_and_then_and_never_copied_again(monkeypatch, clock):
    watched = Watched(large())
    first = watched.save()
    reads = count_calls(monkeypatch, watched, "to_raw")
    assert all(watched.save() is first for _ in range(300))
    assert not reads
    clock.now += 60
    assert allocated(lambda: [watched.save() for _ in range(9)]) < 100_000
    assert len(reads) == 1
    watched.table.copy_(watched.table.clone())  # as a broadcast may
    assert allocated(watched.save) < 100_000
    assert watched.save() is first


def test_a_queue_is_copied_once_a_step_and_soon_needs_no_new_memory(monkeypatch):
    watched = Watched(large())
    copies = [count_calls(monkeypatch, watched, name) for name in ("to_entry", "to_entry_in")]
    for step in range(10):
        watched.table[step] = step
        assert allocated(watched.save) < (0.1 if step else 1.1) * watched.table.nbytes
        assert watched.is_saved_right() and watched.is_saved_right()
    assert sum(map(len, copies)) == 10


def test_an_entry_that_is_still_in_use_never_changes(place):
    watched = Watched(large())
    entries = []
    for step in range(6):
        watched.table.resize_(ROWS - step % 3, 500).fill_(step)
        entries.append((watched.save(), host_tensors().to_entry(watched.table)))
    assert all(saved == expected for saved, expected in entries)


@pytest.mark.parametrize(("rows", "saves"), [(8, 12), (200, 12), (ROWS, 4)])
def test_any_write_is_seen_in_a_smaller_buffer_or_in_the_first_steps_and_from_then_on(place, rows, saves):
    watched = Watched(torch.rand(rows, 500), saves)
    for _ in range(20):
        watched.table.data[UNSAMPLED] += 1
        assert watched.is_saved_right()
    assert not watched.inexact


@pytest.mark.parametrize("moment", ["clock", "check", "load"])
def test_a_late_write_that_no_sign_shows_is_found_reported_and_followed(place, clock, moment):
    watched = Watched(large())
    watched.table.data[UNSAMPLED] += 1
    assert not watched.is_saved_right()
    if moment == "clock":
        clock.now += 60
        assert watched.is_saved_right()
    elif moment == "check":
        watched.buffers.check(watched.state)
        assert watched.state[ENTRY] == host_tensors().to_entry(watched.table)
    else:
        watched.buffers.load(watched.state)
    for _ in range(3):
        assert watched.is_saved_right()
        watched.table.data[UNSAMPLED] += 1
    assert watched.inexact == ["model.table"]


def test_a_counted_write_in_each_step_hides_no_other(clock):
    watched = Watched(large())
    for step in range(2):
        watched.table[step] = step
        clock.now += 60 * step
        watched.save()
        watched.save()
        watched.table.data[UNSAMPLED] += 1
        watched.save()
    assert watched.inexact == ["model.table"]


@pytest.mark.parametrize("rows", [8, ROWS])
def test_loading_leaves_alone_a_buffer_that_has_the_bytes(rows):
    watched = Watched(torch.rand(rows, 500))
    version = watched.table._version
    saved = {name: bytes(bytearray(data)) for name, data in watched.state.items()}
    assert allocated(lambda: watched.buffers.load(saved)) < 100_000
    assert watched.table._version == version
    assert watched.is_saved_right() and not watched.inexact


def test_layers_that_share_a_table_share_its_copy():
    watched = Watched(large(), saves=0)
    watched.module.register_buffer("again", watched.table)
    assert watched.save() is watched.state["buffer/model/again"]


@pytest.mark.parametrize("features", [4, 300_000])
def test_kernels_that_move_no_counter_are_seen_when_they_first_run(place, features):
    model = nn.Sequential(nn.BatchNorm1d(features), torch.ao.quantization.FusedMovingAvgObsFakeQuantize()).eval()
    buffers = Buffers(host_tensors())
    buffers.watch("model", model)
    for step in range(14):
        model.train(step > 11)(torch.rand(2, features))
        buffers.save(state := {})
        assert all(state[entry] == host_tensors().to_entry(buffer) for entry, buffer in buffers.entries())
