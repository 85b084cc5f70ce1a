"""Pins what accelerate/private.py and fabric/private.py rely on, in one process."""

import contextlib
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import rankguard
from rankguard.state.format.tree import Unpackable
from rankguard.worker.frameworks.torch.accelerate import private as accelerate_api
from rankguard.worker.frameworks.torch.accelerate.singletons import Singletons
from rankguard.worker.frameworks.torch.adapter import TorchAdapter
from rankguard.worker.frameworks.torch.fabric import private as fabric_api
from rankguard.worker.frameworks.torch.state.replica_groups import refuse_unknown_sharding
from rankguard.worker.local_state.rng import RngSet


@pytest.fixture
def prepare():
    """Prepares a loader of 3 batches, with a new Accelerator."""
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared(**options):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        return accelerator, accelerator.prepare(DataLoader(torch.arange(6), batch_size=2))

    yield prepared
    for shared in accelerate_api.singletons().values():
        shared.clear()


@pytest.mark.parametrize("dispatches", [False, True])
def test_a_prepared_loader_reads_one_batch_ahead_from_the_source_that_it_is_given(prepare, dispatches):
    _, loader = prepare(dispatch_batches=dispatches)
    assert accelerate_api.reads_ahead(loader) and accelerate_api.reads_per_batch(loader) == 1
    assert accelerate_api.pads_from_first_batch(loader) == dispatches
    source = iter(torch.arange(10, 16).view(3, 2))
    batches = iter(loader)
    with accelerate_api.reading_from(loader, lambda: source):
        assert next(batches).tolist() == [10, 11]
    assert [batch.tolist() for batch in source] == [[14, 15]]
    assert not accelerate_api.gradient_state().end_of_dataloader
    assert next(batches).tolist() == [12, 13] and accelerate_api.gradient_state().end_of_dataloader
    assert (list(batches), loader.iteration, accelerate_api.gradient_state().in_dataloader) == ([], 1, False)


def test_prepare_opens_a_stateful_loader(prepare):
    _, loader = prepare(use_stateful_dataloader=True)
    assert [accelerate_api.drop_early_iterator(loader.base_dataloader) for _ in range(2)] == [True, False]


def test_accumulating_changes_only_the_fields_that_are_kept(prepare):
    accelerator, loader = prepare()
    accelerator.gradient_accumulation_steps = 2
    before = dict(vars(accelerator))
    with accelerator.accumulate():
        assert Singletons().is_accumulating
    assert [name for name, value in vars(accelerator).items() if value is not before[name]] == ["step"]
    fields = accelerate_api.changing_fields(accelerator)
    assert (fields["step"], fields["accumulation"]["num_steps"]) == (1, 2)
    assert all(name in vars(accelerator) for name in fields if name != "accumulation")
    assert accelerate_api.changing_fields(loader) == {"base_dataloader": loader.base_dataloader, "iteration": 0}


def test_a_failed_attempt_leaves_accelerate_as_it_found_it(prepare):
    accelerator, loader = prepare()
    singletons = Singletons()
    accelerator.prepare(torch.nn.Linear(1, 1))
    next(iter(loader))
    accelerator.sync_gradients = False
    singletons.close()
    assert [len(members) for members in accelerate_api.prepared_lists(accelerator).values()] == [0, 0, 0, 1, 0]
    assert accelerator.sync_gradients and not accelerator.gradient_state.in_dataloader


def test_a_loader_of_accelerate_that_iterates_in_another_way_is_refused(prepare):
    from accelerate.data_loader import SkipDataLoader

    with pytest.raises(rankguard.UsageError, match="cannot keep the position of a SkipDataLoader"):
        TorchAdapter("gloo").resumable(SkipDataLoader(range(4), skip_batches=1), "loader 0", RngSet({}), {})


def test_a_prepared_loader_is_refused_as_an_item(prepare):
    _, loader = prepare()
    objects = TorchAdapter("gloo").enter()
    with contextlib.closing(objects), pytest.raises(Unpackable, match="a prepared loader"):
        objects.adopt("loader", loader, None)


def test_a_mesh_that_a_failed_attempt_has_made_is_forgotten(prepare):
    singletons = Singletons()
    accelerator, _ = prepare()
    accelerator.state.device_mesh = object()
    singletons.close()
    assert prepare()[0].torch_device_mesh is None


def test_an_engine_of_deepspeed_is_refused_inside_any_wrapper(monkeypatch):
    engine = type("DeepSpeedEngine", (torch.nn.Module,), {})
    monkeypatch.setitem(sys.modules, "deepspeed", SimpleNamespace(DeepSpeedEngine=engine))
    with pytest.raises(Unpackable, match="a DeepSpeedEngine"):
        refuse_unknown_sharding(torch.nn.Sequential(engine()))


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabrics_loader_counts_its_epochs(package):
    fabric = importlib.import_module(package).Fabric(accelerator="cpu", devices=1)
    sampler = DistributedSampler(range(6), num_replicas=1, rank=0)
    loader = fabric.setup_dataloaders(DataLoader(range(6), batch_size=6, sampler=sampler))
    first, second = (next(iter(loader)).tolist() for _ in range(2))
    assert first != second and fabric_api.changing_fields(loader)[fabric_api.EPOCH_COUNT] == 2
    setattr(loader, fabric_api.EPOCH_COUNT, 0)
    fabric_api.begin_epoch(loader)
    assert fabric_api.to_device(loader, next(iter(fabric_api.inner_loader(loader)))).tolist() == first
    assert next(iter(loader)).tolist() == second
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    assert fabric_api.is_fabric_optimizer(fabric.setup_optimizers(optimizer))
    assert fabric_api.changing_fields(fabric) == {"scaler": None}
