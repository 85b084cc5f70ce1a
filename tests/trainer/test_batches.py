"""Sharing data out among ranks, and finding a position again."""

import numpy as np
import pytest
import torch
from configs import points, single
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from rankguard.trainer import ConfigError
from rankguard.trainer.config.factories import Factories
from rankguard.trainer.config.validation import validate
from rankguard.trainer.data.division import Division, IncompatiblePosition
from rankguard.trainer.data.sources import TRAINING, VALIDATION, Ranks, Sources
from rankguard.trainer.torch_backend import TorchBackend

NUMBERS = torch.arange(12.0)


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return (index + torch.rand(()) / 4 + np.random.rand() / 4,)


class Endless(IterableDataset):
    def __iter__(self):
        return ((number + torch.rand(()) / 2,) for number in NUMBERS)


KINDS = {
    "arrays": (lambda: (NUMBERS.numpy(),), 2),
    "dataset": (Noisy, 2),
    "batches": (lambda: [(pair,) for pair in NUMBERS.split(2)], None),
    "samples": (Endless, 2),
    "generator": (lambda: ((pair,) for pair in NUMBERS.split(2)), None),
    "loader": (lambda: DataLoader(Noisy(), 2, shuffle=True), None),
    "own generator": (lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator()), None),
    "loader of a stream": (lambda: DataLoader(Endless(), 2), None),
    "own share": (lambda rank, world_size: (NUMBERS[rank::world_size],), 2),
    "sampler": (lambda rank: DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy(), 3, rank)), None),
}

ONE_USE = KINDS["generator"][0]()


def reader(factory, batch_size, rank=0, ranks=3, split=TRAINING, gather=lambda value: [value]):
    factories = Factories()
    config = validate(factories.plain(single(**{split: {"factory": factory, "batch_size": batch_size}})))
    return Sources(config, TorchBackend, factories, {}, Ranks(rank, ranks, gather)).reader("Default", split)


def take(source, count, position=(0, 0)):
    taken = []
    for _ in range(count):
        batch, position = source.take(position)
        taken.append((batch[0].tolist(), position))
        torch.rand(()), np.random.rand()  # as a step does
    return taken


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_has_each_sample_once_and_any_position_is_found_again(kind):
    ranks = [take(reader(*KINDS[kind], rank), 6) for rank in range(3)]
    for epoch in range(3):
        seen = [int(value) for own in ranks for batch, _ in own[2 * epoch :][:2] for value in batch]
        assert sorted(seen) == list(range(12))
    assert len({repr([position for _, position in own]) for own in ranks}) == 1
    for done in range(1, 6):
        assert take(reader(*KINDS[kind], 1), 6 - done, ranks[1][done - 1][1]) == ranks[1][done:]


@pytest.mark.parametrize("kind", ["arrays", "batches", "loader", "own generator", "sampler"])
def test_epochs_differ_in_order(kind):
    batches = [list(map(int, batch)) for batch, _ in take(reader(*KINDS[kind]), 8)]
    assert len({repr(batches[first : first + 2]) for first in range(0, 8, 2)}) > 1


@pytest.mark.parametrize("kind", ["arrays", "samples"])
def test_a_batch_may_be_larger_than_the_data(kind):
    ((batch, _),) = take(reader(KINDS[kind][0], 24, ranks=1), 1)
    assert sorted(map(int, batch)) == sorted(2 * list(range(12)))


def test_a_position_is_found_again_after_a_batch_that_spans_two_passes():
    whole = take(reader(Endless, 5, ranks=1), 8)
    assert all(take(reader(Endless, 5, ranks=1), 8 - done, whole[done - 1][1]) == whole[done:] for done in range(1, 8))


def numbers_in(factory, batch_size, layouts):
    """Each launch has (ranks, steps), and goes on from the one before. Returns the samples of each step."""
    steps = []
    then = None
    position = (0, 0)
    for ranks, count in layouts:
        readers = [reader(factory, batch_size and batch_size(ranks), rank, ranks) for rank in range(ranks)]
        taken = [take(own, count, own.carry_over(then, position) if then else position) for own in readers]
        steps += [sorted(int(value) for batch, _ in step for value in batch) for step in zip(*taken, strict=True)]
        then = Division.from_json(readers[0].division.to_json())
        position = taken[0][-1][1]
    return steps


def with_sampler(batch_size):
    def factory(rank, world_size):
        data = TensorDataset(torch.arange(36))
        return DataLoader(data, batch_size(world_size), sampler=DistributedSampler(data, world_size, rank))

    return factory


@pytest.mark.parametrize("kind", ["arrays", "dataset", "samples", "sampler"])
def test_on_other_ranks_the_same_global_batch_gives_the_same_steps(kind):
    def size(ranks):
        return 6 // ranks

    source = (with_sampler(size), None) if kind == "sampler" else (KINDS[kind][0], size)
    assert numbers_in(*source, [(2, 1), (3, 2), (3, 2), (1, 9)]) == numbers_in(*source, [(2, 14)])


def test_another_global_batch_drops_and_repeats_nothing():
    steps = numbers_in(with_sampler(lambda _: 2), None, [(2, 2), (3, 1), (3, 1), (4, 2)])
    assert sorted(number for step in steps for number in step) == list(range(36))
    steps = numbers_in(KINDS["loader"][0], None, [(1, 1), (3, 1), (2, 1)])
    assert sorted(number for step in steps for number in step) == list(range(12))


def test_a_share_that_the_factory_cuts_cannot_go_on_with_other_ranks():
    with pytest.raises(IncompatiblePosition, match="DistributedSampler"):
        numbers_in(KINDS["own share"][0], lambda _: 2, [(2, 1), (3, 1)])


def test_a_pass_ends_when_another_rank_runs_out():
    answers = iter([False, True, False, False])
    source = reader(lambda rank: ((pair,) for pair in NUMBERS.split(2)), None, gather=lambda own: [own, next(answers)])
    assert [position for _, position in take(source, 2)] == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("factory", "batch_size", "message"),
    [
        (lambda: None, 2, "gave a NoneType, which is neither"),
        (points, None, "batch_size is needed"),
        (lambda: TensorDataset(NUMBERS), None, "batch_size is needed"),
        (lambda: (NUMBERS, NUMBERS[1:]), 2, r"different numbers of rows: \[11, 12\]"),
        (KINDS["loader"][0], 2, "leave batch_size out"),
        (list, None, "the data is empty"),
        (lambda: iter([]), None, "the data is empty"),
        (lambda: ONE_USE, None, "empty in its second pass"),
    ],
)
def test_bad_sources(factory, batch_size, message):
    with pytest.raises(ConfigError, match=f"training.training_data: .*{message}"):
        take(reader(factory, batch_size), 3)


def test_validation_data_is_whole():
    batches = reader(*KINDS["own share"], split=VALIDATION).one_pass()
    assert sorted(value for (batch,) in batches for value in batch.tolist()) == NUMBERS.tolist()
    with pytest.raises(ConfigError, match="must not have a distributed sampler"):
        reader(*KINDS["sampler"], split=VALIDATION)
