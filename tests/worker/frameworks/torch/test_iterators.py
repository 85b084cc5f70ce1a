"""Iterators that a script advances by itself. Each attempt runs in this process, and its steps draw as dropout does."""

import contextlib
import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from rankguard.errors import CannotRestore
from rankguard.worker.discovery.iterators.following import Iterators
from rankguard.worker.frameworks.torch.adapter import TorchAdapter
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec
from rankguard.worker.local_state.rng import global_generators

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
STEPS = 14


class Attempt:
    """Does for the attributes of `script` what discovery does for variables."""

    def __init__(self, set_up, saved=None):
        framework = TorchAdapter("gloo")
        self.generators = global_generators(framework.global_generators())
        self.advice = []
        self.iterators = Iterators(framework, self.generators, TensorCodec(torch.device("cpu")), self.advice.append)
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(5)
        self.script = SimpleNamespace(step=saved.step if saved else 0)
        self.take = set_up(self.script) or (lambda: next(self.script.it))
        self.followed = {}
        variables = vars(self.script)
        for name, position in saved.positions.items() if saved else ():
            variables[name] = self.iterators.restore(variables.get(name), position, variables.get)
        self.follow(is_given=True)
        if saved:
            self.generators.load(saved.generators)

    def follow(self, is_given):
        variables = vars(self.script)
        paths = {id(value): name for name, value in variables.items()}
        for name, value in variables.items():
            is_new = name not in self.followed or self.followed[name].stand_in is not value
            if is_new and self.iterators.tracks(value):
                self.followed[name] = self.iterators.follow(value, is_given, lambda other: paths.get(id(other)))
                variables[name] = self.followed[name].stand_in

    def run(self, until):
        seen = []
        while self.script.step < until:
            seen.append(repr([self.take(), torch.rand(700).sum(), random.random(), np.random.rand()]))
            self.script.step += 1
            self.follow(is_given=False)
            self.saved = SimpleNamespace(
                step=self.script.step,
                positions={name: followed.position() for name, followed in self.followed.items()},
                generators=self.generators.states(),
            )
        return seen


def run(set_up, faults=(), steps=STEPS):
    """What the steps saw, and the last attempt."""
    seen = []
    saved = None
    for until in (*faults, steps):
        attempt = Attempt(set_up, saved)
        with contextlib.closing(attempt.iterators):
            seen += attempt.run(until)
            saved = attempt.saved
    return seen, attempt


def without_rankguard(set_up):
    attempt = Attempt(lambda _: None)
    attempt.iterators.close()
    attempt.take = set_up(attempt.script) or (lambda: next(attempt.script.it))
    attempt.follow = lambda is_given: None
    return attempt.run(STEPS)


class Noisy(Dataset):
    loads = 0

    def __init__(self, size=10):
        self.size = size
        self.own = np.random.default_rng(3)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        Noisy.loads += 1
        return index + torch.rand(()) + random.random() + np.random.rand()


class NoisyWithGenerator(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index) + self.own.random()


class Buffered(IterableDataset):
    def __iter__(self):
        buffer = []
        for sample in range(10):
            buffer.append(sample)
            if len(buffer) > 3:
                yield buffer.pop(torch.randint(3, ()).item())
        yield from buffer


class CountingSampler:
    """It counts its epochs, and shuffles in place."""

    def __init__(self):
        self.opened = 0
        self.order = list(range(10))

    def __iter__(self):
        self.opened += 1
        random.Random(self.opened).shuffle(self.order)
        yield from self.order


def noisy(**options):
    return DataLoader(NoisyWithGenerator(), 2, **({} if "sampler" in options else {"shuffle": True}), **options)


def forever(loader):
    for epoch in itertools.count():
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from loader


def unpacking(loader):
    while True:
        for number, (left, right) in enumerate(loader):
            yield number, left, right


def mixing(loader):
    previous = 0
    while True:
        for batch in loader:
            yield batch + previous
            previous = batch


def caching(loader):
    kept = []
    for batch in loader:
        kept.append(batch)
        yield batch
    while True:
        yield from kept


def cycling(loader):
    yield from itertools.cycle(loader)


def changing(loader):
    """It forwards batches only at first."""
    yield from loader
    yield from mixing(loader)


def one_epoch(size, offset=0):
    for index in np.random.permutation(size):
        yield index + offset


def given(make):
    def set_up(script):
        script.it = make()

    return set_up


def renewed(make, open_epoch=iter):
    """The script opens the next epoch in a step."""

    def set_up(script):
        script.source = make()
        script.it = open_epoch(script.source)
        next(script.it)
        torch.rand(3)

        def take():
            try:
                return next(script.it)
            except StopIteration:
                if hasattr(getattr(script.source, "sampler", None), "set_epoch"):
                    script.source.sampler.set_epoch(script.step)
                script.it = open_epoch(script.source)
                return next(script.it)

        return take

    return set_up


def opened_early(script):
    """The sampler draws its seed only at the first batch."""
    script.it = iter(DataLoader(Noisy(40), 2, shuffle=True))
    return lambda: next(script.it) if script.step > 1 else None


def validated(batches=None, **options):
    def set_up(script):
        script.held_out = noisy(num_workers=1, persistent_workers=True, **options)
        return lambda: list(itertools.islice(script.held_out, batches)) if script.step % 4 == 2 else None

    return set_up


def persistent_inside_generator(script, wrap=forever):
    script.loader = noisy(num_workers=1, persistent_workers=True)
    script.it = wrap(script.loader)


def shared_generator(script):
    generator = np.random.default_rng(1)
    script.it = (generator.integers(100) for _ in itertools.count())
    return lambda: next(script.it)


def nested(script):
    script.numbers = itertools.count()
    script.batches = iter(DataLoader(Noisy(40), 2, shuffle=True))
    script.it = ((turn, next(script.numbers), next(script.batches)) for turn in itertools.count())


def closures(script):
    """The workers inherit generators that are no attribute of the dataset."""
    of_samples = random.Random(1)
    of_batches = np.random.default_rng(2)

    class Samples(Noisy):
        def __getitem__(self, index):
            return index + of_samples.random()

    loader = DataLoader(Samples(40), 2, num_workers=1, collate_fn=lambda samples: (samples, of_batches.random()))
    script.it = iter(loader)


def drawing():
    while True:
        yield torch.randn(3), random.gauss(0, 1), np.random.randn()


class GrainLike:
    def __init__(self):
        self.index = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.index += 1
        return self.index

    def get_state(self):
        return {"index": self.index}

    def set_state(self, state):
        self.index = state["index"]


KINDS = {
    "loader": renewed(noisy),
    "set_epoch": renewed(lambda: noisy(sampler=DistributedSampler(range(10), 1, 0))),
    "own generator": renewed(lambda: noisy(generator=torch.Generator().manual_seed(1))),
    "counting sampler": renewed(lambda: noisy(sampler=CountingSampler())),
    "stream": renewed(lambda: DataLoader(Buffered(), 2)),
    "StatefulDataLoader": renewed(lambda: StatefulDataLoader(Noisy(), 2, shuffle=True)),
    "enumerate again": renewed(noisy, enumerate),
    "zip again": renewed(lambda: DataLoader(Noisy(), 2, shuffle=True), lambda loader: zip(loader, loader, strict=True)),
    "list again": renewed(lambda: ["a", "b", "c", "d"]),
    "new order": renewed(lambda: 5, lambda size: iter(torch.randperm(size).tolist())),
    "numpy order": renewed(lambda: 5, lambda size: iter(np.random.permutation(size))),
    "range again": renewed(lambda: range(4)),
    "opened early": opened_early,
    "cycle": given(lambda: itertools.cycle(noisy())),
    "forever": given(lambda: forever(noisy(sampler=DistributedSampler(range(10), 1, 0)))),
    "forever shuffled": given(lambda: forever(noisy())),
    "unpacking": given(lambda: unpacking(DataLoader(torch.utils.data.StackDataset(Noisy(), range(10)), 2, True))),
    "forever over a stream": given(lambda: forever(DataLoader(Buffered(), 2))),
    "mixing": given(lambda: mixing(noisy())),
    "caching": given(lambda: caching(noisy())),
    "cycling": given(lambda: cycling(noisy())),
    "changing": given(lambda: changing(noisy())),
    "stream again": renewed(Buffered),
    "generator again": renewed(lambda: 5, lambda size: one_epoch(size, offset=torch.initial_seed())),
    "chain": given(lambda: itertools.chain.from_iterable(itertools.repeat(noisy()))),
    "islice and map": given(lambda: map(str, itertools.islice(forever(noisy()), 1, None, 2))),
    "map": given(lambda: map(str, DataLoader(Noisy(40), 2, shuffle=True))),
    "nested": nested,
    "count": given(itertools.count),
    "generator object": shared_generator,
    "global generators": given(drawing),
    "get_state": given(GrainLike),
}
KINDS_WITH_WORKERS = {
    "workers": renewed(lambda: noisy(num_workers=2)),
    "persistent": renewed(lambda: noisy(num_workers=2, persistent_workers=True)),
    "closures": closures,
    "validation": validated(),
    "validation cut short": validated(2),
    "weighted validation": validated(sampler=WeightedRandomSampler(range(1, 11), 6)),
    "persistent inside a generator": persistent_inside_generator,
    "persistent inside a cycle": lambda script: persistent_inside_generator(script, itertools.cycle),
    "persistent inside a replay": lambda script: persistent_inside_generator(script, mixing),
    "cycle with workers": given(lambda: itertools.cycle(noisy(num_workers=1))),
    "stateful with workers": renewed(lambda: StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers=2)),
}
_SHORT = ("persistent", "validation", "closures")


@pytest.mark.parametrize("kind", KINDS)
def test_faults_anywhere_leave_the_steps_as_they_are_without_rankguard(kind):
    expected = without_rankguard(KINDS[kind])
    assert run(KINDS[kind])[0] == expected
    assert run(KINDS[kind], faults=range(1, STEPS))[0] == expected
    assert run(KINDS[kind], faults=[7])[0] == expected


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in _SHORT else pytest.mark.long) for kind in KINDS_WITH_WORKERS]
)
def test_workers_go_on_with_their_generators(kind):
    set_up = KINDS_WITH_WORKERS[kind]
    assert run(set_up, faults=[3, 4, 7, 11])[0] == without_rankguard(set_up)


def test_a_loaders_iterator_loads_no_earlier_batch():
    set_up = given(lambda: enumerate(DataLoader(Noisy(40), 2, shuffle=True)))
    Noisy.loads = 0
    run(set_up, faults=[9])
    assert Noisy.loads == 2 * STEPS


def test_a_generator_that_forwards_batches_loads_only_one_again():
    Noisy.loads = 0
    run(given(lambda: forever(noisy())), faults=[12])
    assert Noisy.loads == 2 * (STEPS + 1)


def test_an_iterator_that_draws_in_each_step_keeps_a_position_of_one_size():
    sizes = [len(run(given(drawing), steps=steps)[1].saved.positions["it"]) for steps in (10, 90)]
    assert sizes[1] - sizes[0] < 60 * 80


def steps_from(start):
    for step in itertools.count(start):
        yield step + torch.rand(())


def skipping(script):
    script.it = itertools.cycle(DataLoader(range(10), 2, generator=torch.Generator()))
    for _ in range(script.step):
        next(script.it)


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        steps_from,
        lambda step: iter(range(step, STEPS)),
        lambda step: iter(list("abcdefghijklmn")[step:]),
        lambda step: itertools.islice(itertools.cycle(range(4)), step, None),
        None,
    ],
)
def test_an_iterator_that_the_set_up_places_by_the_step_is_not_advanced_twice(make):
    set_up = (lambda script: setattr(script, "it", make(script.step))) if make else skipping
    assert run(set_up, faults=[3, 4, 9])[0] == without_rankguard(set_up)


def reseeded(script):
    script.it = drawing()
    return lambda: (torch.manual_seed(script.step).initial_seed(), next(script.it))


def sent_to(script):
    script.it = drawing()
    return lambda: script.it.send(script.step or None)


@pytest.mark.parametrize(
    ("set_up", "words"),
    [
        (reseeded, "too many to keep"),
        (sent_to, "values are sent"),
        (lambda script: lambda: setattr(script, "it", iter(noisy())), "a DataLoader that only the step has"),
        (lambda script: lambda: setattr(script, "it", itertools.cycle("ab")), "a step makes this cycle"),
    ],
)
def test_what_cannot_come_back_shows_in_the_first_steps(set_up, words):
    with pytest.raises(CannotRestore, match=words):
        run(set_up, steps=6)


def test_a_replay_that_gives_other_items_is_no_recovery():
    outside = itertools.count()
    with pytest.raises(CannotRestore, match="others when it is run again"):
        run(given(lambda: itertools.chain([0], (next(outside) for _ in itertools.count()))), faults=[3])


def test_stand_ins_keep_the_methods_of_their_iterators():
    def set_up(script):
        script.it = drawing()
        script.batches = iter(noisy())

    attempt = Attempt(set_up)
    attempt.iterators.unhook()
    script = attempt.script
    assert (len(script.batches), script.batches._num_yielded, script.it.__name__) == (5, 0, "drawing")
    script.it.close()
    assert next(script.it, "closed") == "closed"


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_the_last_reference_to_their_loader(persistent):
    with contextlib.closing(Attempt(lambda _: None).iterators):
        batches = iter(noisy(num_workers=1, persistent_workers=persistent))
        next(batches)
        (worker,) = batches._workers
        del batches
        assert not worker.is_alive()


def test_a_loaders_iterator_goes_on_after_a_workers_exception():
    with contextlib.closing(Attempt(lambda _: None).iterators):
        batches = iter(DataLoader([1, 0, 2], num_workers=1, collate_fn=lambda samples: 2 // samples[0]))
        assert next(batches) == 2
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert (list(batches), batches.resumable.position) == ([1], 3)


def test_files_and_iterators_of_the_scripts_classes_are_left_to_others():
    class Own:
        __iter__ = __next__ = id

    with Path(__file__).open() as file, contextlib.closing(Attempt(lambda _: None).iterators) as iterators:
        assert not any(map(iterators.tracks, (file, Own(), [1], noisy())))
    assert type(iter(noisy())).__module__.startswith("torch.")
