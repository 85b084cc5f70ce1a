"""What the adapter relies on in torch's private API. An upgrade of torch should break these first."""

import inspect
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from rankguard import UsageError
from rankguard.worker.frameworks.torch import nccl, private
from rankguard.worker.frameworks.torch.state.arrivals import Arrivals
from rankguard.worker.frameworks.torch.state.ddp import DdpBuckets


def test_groups_are_listed_world_first_and_count_their_collectives(world):
    other = dist.new_group([0])
    assert private.all_groups() == [world, other]
    before = private.collectives_begun(other)
    dist.all_reduce(torch.ones(1), group=other)
    assert private.collectives_begun(other) == before + 1


def test_a_backend_has_what_we_call_on_nccls(world):
    backend = torch._C._distributed_c10d.Backend
    assert all(hasattr(backend, name) for name in ("abort", "name", "allreduce", "_end_coalescing"))
    assert "SUCCESS" in torch._C._distributed_c10d.ErrorType.__members__
    assert not dist.is_nccl_available() or hasattr(dist.ProcessGroupNCCL, "get_error")
    assert all(hasattr(torch.cuda.CUDAGraph, name) for name in ("capture_begin", "capture_end", "replay", "reset"))
    assert "creator_fn" in dist.Backend._BackendPlugin._fields
    assert private.nccl_backend(world) is None
    assert [nccl.device_type_in(name) for name in ("nccl", "cpu:gloo,cuda:nccl", "gloo")] == ["cuda", "cuda", None]


def test_a_batch_that_an_error_has_left_open_is_ended(world):
    with pytest.raises(KeyError), distributed_c10d._coalescing_manager(world):
        raise KeyError
    private.end_open_batches()
    begun = private.collectives_begun(world)
    dist.all_reduce(torch.ones(1))
    assert private.collectives_begun(world) == begun + 1


def test_gloo_groups_are_made_in_the_function_that_we_look_for():
    makers = [maker for name, maker in vars(distributed_c10d).items() if name in private.GROUP_MAKERS]
    assert any("ProcessGroupGloo(" in inspect.getsource(maker) for maker in makers)


def test_nccl_settings(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    nccl.configure()
    ours = ["ASYNC_ERROR_HANDLING", "RETHROW_CUDA_ERRORS", "WAIT_TIMEOUT_DUMP_MILSEC", "DUMP_ON_TIMEOUT"]
    assert os.environ == dict.fromkeys(["NCCL_NVLS_ENABLE", *(f"TORCH_NCCL_{name}" for name in ours)], "0")
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    with pytest.raises(UsageError, match="DETAIL"):
        nccl.configure()


class Backwards(nn.Sequential):
    def forward(self, inputs):
        for layer in reversed(self):
            inputs = layer(inputs)
        return inputs


@pytest.mark.parametrize("static_graph", [False, True])
def test_a_new_wrapper_has_other_buckets_until_it_is_taught(world, static_graph):
    def wrap():
        layers = Backwards(*(nn.Linear(size + 1, size) for size in range(20, 24)))
        ddp = DistributedDataParallel(layers, bucket_cap_mb=0.003, static_graph=static_graph)
        return DdpBuckets(ddp, "wrapper", Arrivals(ddp, ddp.parameters()))

    def buckets(wrapper):
        return [[p.shape for p in b.parameters()] for b in wrapper.ddp.reducer._get_zeros_like_grad_buckets()]

    old = wrap()
    new = wrap()
    local_state = {}
    for _ in range(3):
        old.ddp(torch.ones(24)).sum().backward()
        old.note_layout()
    assert buckets(new) != buckets(old)
    old.save(local_state)
    new.load(local_state)
    new.resume()
    new.resume_with_peers(all_have_set_up=True)
    new.note_layout()
    assert buckets(new) == buckets(old)
    assert all(parameter.grad is None for parameter in new.ddp.parameters())


def test_a_reducer_can_sum_without_its_group_for_a_while(world):
    ddp = DistributedDataParallel(nn.Linear(2, 2))

    def collectives_of_a_pass():
        before = private.collectives_begun(dist.group.WORLD)
        with private.backward_without_forward(ddp):
            ddp.module(torch.ones(2)).sum().backward()
        return private.collectives_begun(dist.group.WORLD) - before

    with private.without_all_reduce(ddp):
        assert collectives_of_a_pass() == 0
    assert collectives_of_a_pass() == 1


def test_a_communication_hook_can_be_wrapped_and_its_state_found(world):
    calls = []
    state = object()
    unwrap = private.wrap_comm_hooks(lambda hook: lambda *arguments: (calls.append(hook), hook(*arguments))[1])
    ddp = DistributedDataParallel(nn.Linear(2, 2))
    ddp.register_comm_hook(state, noop_hook)
    unwrap()
    ddp(torch.ones(2)).sum().backward()
    assert (calls, private.comm_hook_states(ddp)) == ([noop_hook], [state])


def test_a_schedules_parts_and_last_rates():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.5)
    parts = [lr_scheduler.StepLR(optimizer, 9) for _ in range(2)]
    schedule = lr_scheduler.SequentialLR(optimizer, parts, [1])
    assert private.has_load_hooks(optimizer)
    assert private.remaining_schedules(schedule) == parts
    optimizer.step()
    schedule.step()
    assert (private.inner_schedules(schedule), private.remaining_schedules(schedule)) == (parts, parts[1:])
    assert private.last_rates(schedule) == [0.5]


def test_a_scaler_can_unscale_again_after_a_broken_step():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    private.forget_unscaling(scaler)
    scaler.unscale_(optimizer)


def test_loader_internals():
    assert [private.index_source(DataLoader(range(4), size)) for size in (2, None)] == ["batch_sampler", "sampler"]
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert vars(loader)[private.PERSISTENT_ITERATOR] is iterator
    private.stop_loader_workers(iterator, grace_seconds=0.05)
    assert [worker.is_alive() for worker in iterator._workers] == [False]


def test_a_loader_resets_its_persistent_iterator_for_each_epoch():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    batches = []
    vars(loader)[private.PERSISTENT_ITERATOR] = private.PersistentIterator(iter(batches), lambda: batches.append(7))
    assert next(iter(loader)) == 7


def test_a_dtensors_piece_and_placements(world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    tensor = distribute_tensor(torch.arange(3.0), init_device_mesh("cpu", (1,)), [Shard(0)])
    private.local_tensor(tensor).add_(1)
    assert tensor.full_tensor().tolist() == [1, 2, 3]
    for placement in (Replicate(), Partial("max"), Shard(1), strided := _StridedShard(1, split_factor=2)):
        assert private.make_placement(private.describe_placement(placement)) == placement
    for placement, pieces in ((Shard(1), [[0, 1, 2, 3], [4, 5, 6]]), (strided, [[0, 1, 4, 5], [2, 3, 6]])):
        assert [piece.tolist() for piece in private.split_indices(placement, torch.arange(7), 2)] == pieces
    assert [len(piece) for piece in private.split_indices(Shard(0), torch.arange(2), 4)] == [1, 1, 0, 0]
    assert private.tree_leaves({"a": [1, (2,)]}) == [1, 2]


@pytest.mark.parametrize("change", ["nothing", "missing", "unexpected", "shape"])
def test_a_module_is_loaded_as_torch_loads_it(change):
    def load_with(load):
        calls = []
        torch.manual_seed(0)
        model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 1))
        for module in model.modules():
            module.register_load_state_dict_pre_hook(lambda _, state, *more: calls.append((list(state), more[:3])))
            module.register_load_state_dict_post_hook(lambda _, keys: calls.append(repr(keys)))
        state = model.state_dict()
        state.update({key: value + 1 for key, value in state.items()})
        state.update({"unexpected": {"0.2.weight": 1, "0": 2}, "shape": {"1.bias": torch.ones(3)}}.get(change, {}))
        if change == "missing":
            del state["0.0.bias"]
        try:
            load(model, state)
        except RuntimeError as error:
            calls.append(str(error))
        return calls, repr(model.state_dict())

    assert load_with(private.load_module) == load_with(nn.Module.load_state_dict)


def test_a_storage_tells_whether_a_tensor_has_it():
    tensor = torch.ones(4)
    storage = tensor.untyped_storage()
    view = tensor.data[2:]
    del tensor
    assert private.has_tensors(storage)
    del view
    assert not private.has_tensors(storage)


def test_hooks_and_methods_from_outside_torch_count_as_an_objects_own_loading():
    class Scaled(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            pass

    assert private.has_own_loading(Scaled(1, 1))
    for register in ("register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"):
        for part in (nn.BatchNorm1d(1), torch.optim.AdamW([torch.ones(1)])):
            assert not private.has_own_loading(part)
            getattr(part, register)(lambda *_: None)
            assert private.has_own_loading(part)


def test_a_group_keeps_its_name_and_works_with_another_groups_backend(world):
    kept = dist.new_group([0])
    name = kept.group_name
    old = private.take_backends(kept)
    donor = dist.new_group([0])
    new = donor._get_backend(torch.device("cpu"))
    private.move_backends(donor, kept)
    assert kept._get_backend(torch.device("cpu")) is new is not old[torch.device("cpu")]
    assert (kept.group_name, private.all_groups()) == (name, [world, kept])
    gathered = [torch.zeros(1)]
    dist.all_gather(gathered, torch.ones(1), group=kept)
    assert gathered[0].item() == 1
    assert private.recorded_collectives()[-1] == "gloo:all_gather"


def test_a_groups_rank_can_be_set():
    group = dist.ProcessGroup(dist.HashStore(), 0, 4)
    private.set_rank(group, 3)
    assert (group.rank(), group.size()) == (3, 4)


def test_an_unconnected_group_has_its_size_and_takes_a_rank():
    with private.making_unconnected_groups():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=1, world_size=4)
    try:
        assert (dist.get_rank(), dist.get_world_size()) == (1, 4)
        private.set_rank(dist.group.WORLD, 3)
        assert dist.get_rank() == 3
        private.take_backends(dist.group.WORLD)
        assert (dist.get_rank(), dist.get_world_size()) == (3, 4)
    finally:
        dist.destroy_process_group()


def test_torch_keeps_nothing_of_a_forgotten_group(world):
    group = dist.new_group([0])
    private.take_backends(group)
    private.forget_group(group)
    assert sys.getrefcount(group) == 2


def test_collectives_from_python_and_from_ddp_are_intercepted_until_the_block_ends(world):
    names = []

    def handle(call):
        names.append(call.name)
        return call.skip() if call.name == "allreduce_" else call.run()

    with private.intercepting_collectives(private.COLLECTIVES + private.SENDS_AND_RECEIVES, handle):
        dist.all_reduce(torch.ones(1))
        assert private.collectives_begun(world) == 0
        DistributedDataParallel(nn.Linear(1, 1))
    dist.barrier()
    assert set(names) == {"allreduce_", "allgather_", "broadcast_"}


def test_a_gradient_that_fully_shard_holds_back_can_be_read_and_put_back(world):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(2, 1, bias=False))
    model.set_requires_gradient_sync(False)
    model(torch.ones(2)).backward()
    of_group, of_weight, *_ = private.unreduced_gradient_slots(model.modules())
    assert (model.weight.grad, of_group.get(), of_weight.get().tolist()) == (None, None, [[1, 1]])
    of_weight.set(torch.full((1, 2), 5.0))
    model.set_requires_gradient_sync(True)
    model(torch.ones(2)).backward()
    assert (model.weight.grad.to_local().tolist(), of_weight.get()) == ([[6, 6]], None)


@pytest.mark.parametrize("switch", ["set_requires_gradient_sync", "set_requires_all_reduce"])
def test_held_back_gradients_go_into_a_model_that_has_not_run_yet(world, switch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("replicas", "shards"))
    old, new = (fully_shard(nn.Linear(2, 1), mesh=mesh) for _ in range(2))
    getattr(old, switch)(False)
    old(torch.full((2,), 5.0)).backward()
    held = [slot.get() for slot in private.unreduced_gradient_slots(old.modules())]
    for slot, gradient in zip(private.unreduced_gradient_slots(new.modules()), held, strict=True):
        slot.set(gradient)
        assert repr(slot.get()) == repr(gradient)
    new(torch.ones(2)).backward()
    assert [parameter.grad.to_local().tolist() for parameter in new.parameters()] == [[[6, 6]], [2]]
