"""The position in the data on other ranks or with another batch size. The ranks' loaders all run in this process."""

import itertools
import struct
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from rankguard import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.status_page import StatusPage
from rankguard.state.format.local_state import BATCHING, for_another_size
from rankguard.worker.frameworks.torch.adapter import TorchAdapter
from rankguard.worker.frameworks.torch.rng import torch_generator
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec
from rankguard.worker.local_state.loader_kinds import make_resumable
from rankguard.worker.local_state.rng import global_generators
from rankguard.worker.loops.loader_resize import LoaderResize
from rankguard.worker.monitor.base import Monitor
from rankguard.worker.step.cursor import Cursor

KEY = "loader 0"


class Launch:
    """`make(ranks, rank)` gives a rank's loader."""

    def __init__(self, patch, make, ranks, earlier=None, per_step=1, restart=False, old_format=False):
        patch.setenv("WORLD_SIZE", str(ranks))
        self.per_step = per_step
        self.log = []
        self.resumables = [resumable_of(make(ranks, rank)) for rank in range(ranks)]
        self.length = self.resumables[0].length or 0
        monitor = Monitor(0, StatusPage())
        monitor.schedule = pb.Schedule(restart_epoch=restart)
        monitor.advise = self.log.append
        for rank, resumable in enumerate(self.resumables if earlier else ()):
            resized = ranks != len(earlier.resumables)
            earlier.resumables[0 if resized else rank].save(local_state := {})
            if old_format:
                del local_state[KEY + BATCHING]
            resumable.load(for_another_size(local_state) if resized else local_state)
            repair = SimpleNamespace(saved_ranks=len(earlier.resumables), resized=resized)
            LoaderResize(monitor, Cursor(epoch=1, length=earlier.length), repair).move(resumable, per_step)
            resumable.seek(1)

    def steps(self, count=None):
        """For each step, each rank's batches."""
        steps = []
        while len(steps) != count and any(step := [resumable.take(1, self.per_step) for resumable in self.resumables]):
            assert len(set(map(len, step))) == 1
            steps.append([[torch.as_tensor(batch).reshape(-1).tolist() for batch in own] for own in step])
        return steps


@pytest.fixture
def begin(monkeypatch):
    return partial(Launch, monkeypatch)


def resumable_of(loader):
    generators = global_generators({"torch": torch_generator(torch.default_generator)})
    resumable = TorchAdapter("gloo").resumable(loader, KEY, generators, {})
    return resumable or make_resumable(loader, KEY, generators, TensorCodec(torch.device("cpu")))


def sharded(samples, batch, drop_last=False, sampler=(), kind=DataLoader, sampler_kind=DistributedSampler):
    def make(ranks, rank):
        own = sampler_kind(range(samples), ranks, rank, **dict(sampler))
        return kind(range(samples), batch, sampler=own, drop_last=drop_last)

    return make


def flat(tree):
    return [leaf for member in tree for leaf in flat(member)] if isinstance(tree, list) else [tree]


def order_of(samples):
    sampler = DistributedSampler(range(samples), 1, 0)
    sampler.set_epoch(1)
    return list(sampler)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("sampler", [{}, {"drop_last": True}, {"shuffle": False}])
@pytest.mark.parametrize("samples", [48, 49, 59])
def test_the_same_global_batch_gives_the_steps_of_an_unbroken_run(begin, samples, sampler, drop_last):
    for (ranks, batch), (other_ranks, other_batch) in itertools.permutations([(1, 12), (3, 4), (4, 3)], 2):
        first = begin(sharded(samples, batch, drop_last, sampler), ranks)
        before = first.steps(2)
        make = sharded(samples, other_batch, drop_last, sampler)
        unbroken = begin(make, other_ranks).steps()
        assert [sorted(flat(step)) for step in before] == [sorted(flat(step)) for step in unbroken[:2]]
        assert begin(make, other_ranks, first).steps() == unbroken[2:]


def test_accumulation_may_make_up_for_fewer_ranks(begin):
    first = begin(sharded(49, 2), 4)
    first.steps(3)
    assert begin(sharded(49, 2), 2, first, per_step=2).steps() == begin(sharded(49, 2), 2, per_step=2).steps()[3:]


@pytest.mark.parametrize("samples", range(40, 53))
def test_another_global_batch_drops_and_repeats_nothing(begin, samples):
    for layouts in itertools.permutations([(2, 2), (2, 5), (3, 2), (4, 3)], 3):
        launch = None
        steps = []
        for (ranks, batch), count in zip(layouts, (1, 2, None), strict=True):
            launch = begin(sharded(samples, batch), ranks, launch)
            steps += (own := launch.steps(count))
            assert all(0 < len(flat(batches)) <= batch for step in own for batches in step)
        assert sorted(flat(steps)) == list(range(samples))


def test_the_size_may_change_after_a_batch_that_has_lent_samples_to_the_last(begin):
    first = begin(sharded(17, 2), 2)
    steps = first.steps(1)
    second = begin(sharded(17, 2), 3, first)
    steps += second.steps(2)
    assert [len(flat(step)) for step in steps] == [4, 6, 4]
    unmoved = begin(sharded(17, 3), 2, second)
    assert sorted(flat(steps + begin(sharded(17, 9), 1, unmoved).steps())) == list(range(17))


@pytest.mark.parametrize(("samples", "batch", "padding"), [(9, 2, 2), (15, 1, 2), (15, None, 2)])
def test_padding_that_cannot_be_avoided_is_told(begin, samples, batch, padding):
    first = begin(sharded(samples, 2), 2)
    steps = first.steps(2)
    second = begin(sharded(samples, batch), 3, first)
    assert sorted(flat(steps + second.steps())) == sorted([*range(samples), *order_of(samples)[:padding]])
    assert f"padded with {padding} samples" in second.log[0]


@pytest.mark.parametrize(("drop_last", "sampler", "kept"), [(True, {}, 44), (False, {"drop_last": True}, 47)])
def test_drop_last_drops_only_the_end(begin, drop_last, sampler, kept):
    first = begin(sharded(48, 2, drop_last, sampler), 2)
    steps = first.steps(2)
    second = begin(sharded(48, 3, drop_last, sampler), 3, first)
    assert sorted(flat(steps + second.steps())) == sorted(order_of(48)[:kept])
    assert f"leaves out the last {48 - kept}" in second.log[0]


def test_a_sampler_of_batches_counts_too(begin):
    def make(ranks, rank):
        sampler = BatchSampler(DistributedSampler(range(30), ranks, rank), 2, False)
        return DataLoader(torch.arange(30), None, sampler=sampler)

    first = begin(make, 2)
    assert sorted(flat(first.steps(2) + begin(make, 3, first).steps())) == list(range(30))


def test_one_rank_needs_no_sampler_to_read_in_order(begin):
    first = begin(lambda *_: DataLoader(range(30), 4), 1)
    steps = first.steps(2)
    assert sorted(flat(steps + begin(sharded(30, 2, sampler={"shuffle": False}), 2, first).steps())) == list(range(30))


@pytest.mark.parametrize("workers", [0, 2])
def test_on_the_same_ranks_any_sampler_takes_another_batch_size(begin, workers):
    launch = None
    steps = []
    for batch, count in [(4, 3), (5, 1), (5, 2), (3, None)]:
        launch = begin(lambda *_, size=batch: DataLoader(range(50), size, True, num_workers=workers), 1, launch)
        steps += launch.steps(count)
    assert sorted(flat(steps)) == list(range(50))


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(24))


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Endless:
    """Each epoch has the next four numbers."""

    given = 0

    def __iter__(self):
        for _ in range(4):
            self.given += 1
            yield self.given

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def with_grain(ranks, rank):
    grain = pytest.importorskip("grain")
    return grain.MapDataset.range(24)[rank::ranks].to_iter_dataset(grain.ReadOptions(num_threads=0))


SIZED = {
    "own share": lambda ranks, rank: DataLoader(range(rank, 24, ranks), 2),
    "unknown sampler": sharded(24, 2, sampler_kind=Reversed),
    "stateful": sharded(24, 2, kind=StatefulDataLoader),
    "list": lambda ranks, rank: list(range(rank, 24, ranks)),
}
UNSIZED = {"stream": lambda *_: DataLoader(Numbers(), 2), "generator": lambda *_: (n for n in range(24))}


@pytest.mark.parametrize("make", [*SIZED.values(), *UNSIZED.values(), with_grain], ids=[*SIZED, *UNSIZED, "grain"])
def test_other_loaders_are_refused_or_start_again(begin, make):
    first = begin(make, 2)
    first.steps(2)
    assert begin(make, 2, first, restart=True).steps() == begin(make, 2).steps()[2:]
    with pytest.raises(UsageError, match=r"in epoch 1 on 3 ranks instead of 2: .* add --restart_epoch"):
        begin(make, 3, first)
    again = begin(make, 3, first, restart=True)
    assert again.steps() == begin(make, 3).steps()
    assert "the epoch starts again" in again.log[0]


@pytest.mark.parametrize(
    ("then", "now", "ranks", "words"),
    [
        (sharded(24, 2), sharded(25, 2), 3, "had 24 samples, and now has 25"),
        (sharded(24, 2), sharded(24, 2, sampler={"seed": 5}), 3, "with seed 0, and now are shuffled with seed 5"),
        (SIZED["stateful"], sharded(24, 3, kind=StatefulDataLoader), 2, "with other batches"),
        (UNSIZED["stream"], lambda *_: DataLoader(Numbers(), 3), 2, "with other batches"),
        (lambda *_: [[0, 1]] * 6, lambda *_: [[0, 1, 2]] * 4, 2, "with other batches"),
    ],
)
def test_other_changes_that_lose_the_place_are_refused(begin, then, now, ranks, words):
    first = begin(then, 2)
    first.steps(2)
    with pytest.raises(UsageError, match=f"{words}.*--restart_epoch"):
        begin(now, ranks, first)
    assert begin(now, ranks, first, restart=True).steps() == begin(now, ranks).steps()


def test_a_length_that_follows_from_the_epoch_is_no_change(begin):
    class Growing(list):
        def set_epoch(self, epoch):
            self[:] = range(5 + epoch)

    first = begin(lambda *_: Growing(range(5)), 1)
    first.steps(2)
    assert flat(begin(lambda *_: Growing(range(6)), 1, first).steps()) == [2, 3, 4, 5]


@pytest.mark.parametrize("make", [*SIZED.values(), sharded(23, 2)], ids=[*SIZED, "sampler"])
def test_after_an_epochs_last_step_nothing_is_refused_or_repeated(begin, make):
    first = begin(make, 2)
    first.steps(first.length)
    second = begin(make, 3, first)
    assert second.steps() == []
    for resumable in second.resumables:
        resumable.end_epoch()
    assert second.steps() == begin(make, 3).steps()


@pytest.mark.parametrize("make", [*SIZED.values(), UNSIZED["stream"], with_grain], ids=[*SIZED, "stream", "grain"])
def test_between_epochs_nothing_is_refused(begin, make):
    first = begin(make, 2)
    first.steps()
    first.resumables[0].end_epoch()
    assert begin(make, 3, first).steps() == begin(make, 3).steps()


def test_a_state_that_outlasts_its_epoch_is_not_dropped(begin):
    first = begin(lambda *_: Endless(), 2)
    first.steps()
    first.resumables[0].end_epoch()
    with pytest.raises(UsageError, match="keeps a state from one epoch to the next"):
        begin(lambda *_: Endless(), 3, first)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("ranks", "batch"), [(3, 2), (2, 5), (2, 3)])
def test_an_older_checkpoints_batch_size_is_worked_out(begin, ranks, batch, drop_last):
    first = begin(sharded(239, 3, drop_last), 2)
    first.steps(30)
    make = sharded(239, batch, drop_last)
    assert begin(make, ranks, first, old_format=True).steps() == begin(make, ranks, first).steps() != []


def test_an_older_checkpoints_batch_size_is_not_guessed(begin):
    first = begin(sharded(60, 10), 2)  # 11 to 14 give three batches too
    first.steps(1)
    with pytest.raises(UsageError, match="does not record its batch size"):
        begin(sharded(60, 10), 3, first, old_format=True)


def test_an_older_checkpoint_that_is_resumed_as_before_leads_to_one_with_its_batch_size(begin):
    first = begin(sharded(60, 10), 2)
    steps = first.steps(1)
    second = begin(sharded(60, 10), 2, first, old_format=True)
    steps += second.steps(1)
    assert sorted(flat(steps + begin(sharded(60, 10), 3, second).steps())) == list(range(60))


def test_the_stored_form_of_the_cursor():
    cursor = Cursor(step=7, epoch=2, loop=1, count=5, length=3, stop_at=6, changed_at=9, due=[4, 8])
    for index, name in enumerate(["finishing", "ended", "update_communicates", "update_is_rank_specific"]):
        flags = [index == place for place in range(4)]
        stored = {"cursor": struct.pack("<13q", 7, 2, 1, 5, 3, 6, 9, *flags, 4, 8)}
        expected = replace(cursor, **{name: True})
        expected.save(local_state := {})
        loaded = Cursor()
        loaded.load(stored)
        assert (local_state, loaded) == (stored, expected)


def test_the_stored_form_of_a_position(begin):
    launch = begin(sharded(48, 2, drop_last=True, sampler={"seed": 5}), 3)
    launch.steps(4)
    launch.resumables[0].save(local_state := {})
    assert local_state["loader 0/position"] == b"[4, false]"
    assert local_state["loader 0/batching"] == (
        b'{"batch_size": 2, "samples": 48, "order": "shuffled with seed 5", "replicas": 3, "drops_samples": false, '
        b'"drops_batch": true, "per_step": 1, "start": 0, "pads": true}'
    )
