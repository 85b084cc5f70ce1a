"""What is given to job.batches(): streams and samplers that draw, and states that drop samples. All in this process."""

import contextlib
import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from rankguard import UsageError
from rankguard.worker.frameworks.torch.adapter import TorchAdapter
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec
from rankguard.worker.local_state.loader_kinds import make_resumable
from rankguard.worker.local_state.rng import RngSet, find_generators, global_generators

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")
KEY = "loader 0"


@contextlib.contextmanager
def attempt(make):
    framework = TorchAdapter("gloo")
    globals_ = global_generators(framework.global_generators())
    torch.manual_seed(1)
    random.seed(1)
    with contextlib.closing(framework.iterators(globals_)):
        loader = make()
        generators = RngSet(globals_.members | find_generators(loader, KEY, framework.generator))
        resumable = framework.resumable(loader, KEY, generators, {})
        resumable = resumable or make_resumable(loader, KEY, generators, TensorCodec(torch.device("cpu")))
        with contextlib.closing(resumable):
            yield resumable, globals_


def run(make, faults=(), epochs=2, step=lambda: torch.rand(700).sum(), per_step=1):
    """What the steps saw, and the warnings."""
    seen = []
    saved = {}
    warnings = set()
    epoch = 0
    for until in (*faults, None):
        with attempt(make) as (resumable, generators):
            generators.load(saved)
            resumable.load(saved)
            resumable.seek(epoch)
            while len(seen) != until and epoch < epochs:
                if batches := resumable.take(epoch, per_step):
                    seen.append(repr([batches, step()]))
                else:
                    resumable.end_epoch()
                    epoch += 1
            saved = generators.states()
            resumable.save(saved)
            warnings |= {resumable.warning} - {""}
    return seen, warnings


def shuffled(samples, pick):
    buffer = []
    for sample in samples:
        buffer.append(sample)
        if len(buffer) > 4:
            yield buffer.pop(pick(4))
    yield from buffer


class Drawing(IterableDataset):
    def __iter__(self):
        return shuffled(range(16), lambda size: torch.randint(size, ()).item())


class Counting(IterableDataset):
    """Its state is whole."""

    read = 0

    def __init__(self):
        self.start = 0
        self.next = 0

    def __iter__(self):
        start = self.start
        self.start = 0
        for sample in range(start, 16):
            self.next = sample + 1
            Counting.read += 1
            yield sample + torch.rand(())
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = self.next = state["next"]


class Dropping(Counting):
    """Its state leaves out the samples in the buffer."""

    def __iter__(self):
        return shuffled(super().__iter__(), random.Random(0).randrange)


class SelfShuffling:
    def __init__(self):
        self.order = list(range(16))

    def __iter__(self):
        random.shuffle(self.order)
        yield from self.order


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return map(str, self.loader)


def zipped():
    return zip(DataLoader(range(32), 2, shuffle=True), itertools.cycle(DataLoader(Drawing(), 5)), strict=False)


def with_generator():
    generator = random.Random(2)
    return (generator.random() + torch.rand(()) for _ in range(16))


def long(make):
    return pytest.param(make, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "make",
    [
        Drawing,
        lambda: DataLoader(Drawing(), 2),
        lambda: DataLoader(range(16), 2, sampler=Drawing()),
        lambda: DataLoader(range(16), 2, sampler=SelfShuffling()),
        lambda: Wrapper(DataLoader(range(16), 2, sampler=SelfShuffling())),
        lambda: DataLoader(Counting(), 2),
        lambda: StatefulDataLoader(Counting(), 2),
        lambda: DataLoader(range(16), 2, sampler=Drawing(), num_workers=1),
        long(lambda: DataLoader(range(16), 2, sampler=Drawing(), num_workers=2, persistent_workers=True)),
        long(lambda: Wrapper(DataLoader(Counting(), 2, num_workers=1, persistent_workers=True))),
        long(lambda: StatefulDataLoader(Counting(), 2, num_workers=2)),
    ],
)
def test_a_loader_that_shares_the_steps_generator_is_exact(make):
    assert run(make, faults=[1, 3, 8, 11, 12]) == (run(make)[0], set())


@pytest.mark.parametrize("make", [zipped, with_generator])
def test_an_iterator_that_shares_the_steps_generator_is_exact(make):
    assert run(make, faults=[1, 3, 8, 11, 12], epochs=1) == run(make, epochs=1)


@pytest.mark.parametrize(
    "make",
    [
        Dropping,
        lambda: DataLoader(Dropping(), 2),
        lambda: StatefulDataLoader(Dropping(), 2),
        long(lambda: StatefulDataLoader(Dropping(), 2, num_workers=2)),
    ],
)
@pytest.mark.parametrize("per_step", [1, 3])
def test_a_state_that_drops_its_buffer_loses_no_sample(make, per_step):
    seen, (warning,) = run(make, faults=[1, 2, 3, 5, 14], per_step=per_step)
    assert seen == run(make, per_step=per_step)[0]
    assert "'Dropping'" in warning
    assert "shuffle buffer" in warning


def test_a_whole_state_costs_two_batches_more():
    Counting.read = 0
    run(lambda: DataLoader(Counting(), 2), faults=[6], epochs=1)
    assert Counting.read == 16 + 2 * 2


def reseed():
    torch.manual_seed(random.getrandbits(32))
    return torch.rand(1)


def test_a_stream_whose_draws_cannot_be_kept_is_refused_by_name_and_line():
    line = Drawing.__iter__.__code__.co_firstlineno
    with pytest.raises(UsageError, match=rf"'Drawing' \(.*test_streams.py:{line}\).*of its own.*job.ignore"):
        run(lambda: DataLoader(Drawing()), step=reseed)


def test_an_ignored_stream_is_not_refused():
    with attempt(Drawing) as (resumable, _generators):
        resumable.is_ignored = True
        for _ in range(8):
            assert resumable.take(0, 1)
            reseed()
        assert resumable.problem


@pytest.mark.ecosystem
@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (StatefulDataLoader, 0), (StatefulDataLoader, 2)])
def test_a_stream_of_hugging_face_loses_no_sample(kind, workers, shuffles):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"i": list(range(60))}).to_iterable_dataset(num_shards=4)
        return kind(stream.shuffle(seed=0, buffer_size=8) if shuffles else stream, 4, num_workers=workers)

    seen, warnings = run(make, faults=[1, 6, 7, 14, 16, 24])
    assert seen == run(make)[0]
    assert len(warnings) == shuffles
