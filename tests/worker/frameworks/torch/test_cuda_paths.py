"""Our code for CUDA and NCCL, on a CPU: with streams that are as late or as early as a real one may be."""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from rankguard import UsageError
from rankguard.state.format import device_buffer
from rankguard.state.format.rank_file import ItemMetadata, RankFile, RankFileHeader
from rankguard.state.format.tree import pack
from rankguard.state.memory.arena import Arena
from rankguard.state.memory.files import Location
from rankguard.worker.frameworks.torch import nccl, private
from rankguard.worker.frameworks.torch.group import TorchGroup
from rankguard.worker.frameworks.torch.rng import cuda_generator
from rankguard.worker.frameworks.torch.state import staging
from rankguard.worker.frameworks.torch.state.tensors import host_tensors


class Device(TorchFunctionMode):
    """`torch.cpu` with one side stream. If it is `late`, a copy happens only when an event after it is awaited."""

    def __init__(self, late):
        super().__init__()
        self.late = late
        self.copied = 0
        self.queue = []
        self.done = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is not torch.Tensor.copy_ or not (options or {}).get("non_blocking"):
            return function(*arguments, **options or {})
        self.copied += len(arguments[1])
        self.queue.append([tensor.numpy() for tensor in arguments])
        return self.run_until(0 if self.late else len(self.queue))

    def run_until(self, end):
        for target, source in self.queue[self.done : end]:
            target[:] = source
        self.done = max(self.done, end)

    def event(self):
        event = SimpleNamespace(synchronize=lambda: self.run_until(event.place))
        event.record = lambda stream: setattr(event, "place", len(self.queue))
        return event


def state():
    weight = torch.randn(40, 25, generator=torch.Generator().manual_seed(0))
    odd = [weight.T, weight[3:, ::2], weight[5], weight[0, 0], weight[:0], weight > 0, weight.bfloat16(), np.ones(3)]
    return {"weight": weight, "odd": odd, "slab": torch.arange(256.0), "small": list(torch.arange(300.0).split(7))}


def pieces_of(packed, rank, ranks):
    return RankFile.of_rank(
        rank, RankFileHeader(1, 1, 0, ranks, ItemMetadata(["model"])), {"model": packed}, {"own": b"1"}
    ).pieces()


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_staged_snapshot_has_the_same_bytes_and_moves_only_the_ranks_share(monkeypatch, late, ranks):
    plain = pack(state(), host_tensors())
    device = Device(late)
    monkeypatch.setattr(device_buffer, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(staging, "SLAB_BYTES", 1024)
    monkeypatch.setattr(torch.cpu, "Event", device.event)
    os.ftruncate(fd := os.memfd_create("test"), 1 << 50)
    with device, contextlib.closing(os.fdopen(fd)):
        staged = pack(state(), host_tensors(), fetch=False)
        arena = Arena(lambda region: Location(fd, region << 40))
        for rank in range(ranks):
            expected = np.concatenate(pieces_of(plain, rank, ranks))
            arena.write(rank, pieces_of(staged, rank, ranks))
            assert arena.view(rank, len(expected)).tobytes() == expected.tobytes()
        assert (
            device.copied == sum(len(piece) for piece in staged.buffers if isinstance(piece, staging.DeviceBytes)) > 0
        )
        assert pack(state(), host_tensors()).to_bytes() == plain.to_bytes()


@pytest.mark.parametrize(
    "setting", ["TORCH_NCCL_DESYNC_DEBUG=True", "NCCL_DESYNC_DEBUG=y", "TORCH_DISTRIBUTED_DEBUG=detail"]
)
def test_every_spelling_that_would_let_torch_end_the_process_is_refused(monkeypatch, setting):
    monkeypatch.setattr(os, "environ", dict([setting.split("=")]))
    with pytest.raises(UsageError, match=setting):
        nccl.configure()


def test_which_versions_of_nccl_are_warned_of():
    versions = [(2, 26, 1), (2, 26, 2), (2, 28, 3), (2, 28, 8, "rc1"), (2, 28, 9), (3, 0, 0)]
    assert [bool(nccl.version_warning(version)) for version in versions] == [True, False, True, True, False, False]


def test_collectives_on_the_cpu_count_in_a_group_whose_default_is_nccl(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    kinds = dist.ProcessGroup.BackendType
    group._set_default_backend(kinds.NCCL)
    for begun, (name, kind) in enumerate([("cuda", kinds.NCCL), ("cpu", kinds.GLOO)], start=1):
        group._register_backend(torch.device(name), kind, backend := dist.ProcessGroupGloo(dist.HashStore(), 0, 1))
        backend.allreduce([torch.ones(1)]).wait()
        assert private.collectives_begun(group) == begun


def test_collectives_count_in_a_group_whose_nccl_is_a_custom_backend():
    """As with backend="nccl2". torch's fake backend is a custom one too, and has no count."""

    def group_of(backend):
        return SimpleNamespace(
            name=lambda: "custom", _device_types=[torch.device("cuda")], _get_backend=lambda _: backend
        )

    nccl2 = SimpleNamespace(name=lambda: "nccl2", _get_sequence_number_for_group=lambda: 3)
    assert private.collectives_begun(group_of(nccl2)) == 3
    assert private.collectives_begun(group_of(SimpleNamespace(name=lambda: "fake"))) == 0


def test_a_backend_that_counts_no_collectives_is_refused():
    nccl.check_backend("cpu:gloo,cuda:nccl2")
    with pytest.raises(UsageError, match="use nccl instead"):
        nccl.check_backend("cpu:gloo,cuda:nccl-lazy")


@pytest.fixture
def lazy_cuda(monkeypatch):
    """torch's own lazy start of CUDA, with a CPU's generator for the device's."""
    generator = torch.Generator()
    for name in ("_cuda_init", "_cuda_getDeviceCount", "_cuda_getDevice"):
        monkeypatch.setattr(torch._C, name, int, raising=False)
    fresh = {"_initialized": False, "_queued_calls": [], "_lazy_seed_tracker": type(torch.cuda._lazy_seed_tracker)()}
    for name, value in (fresh | {"_cudart": object(), "default_generators": (generator,)}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    return lambda: torch.cuda.init() or torch.rand(1, generator=generator).item()


def test_the_cuda_generator_is_restored_before_cuda_has_started(lazy_cuda):
    other = torch.Generator().manual_seed(2)
    torch.cuda.manual_seed(1)
    cuda_generator().set(other.get_state().numpy().tobytes())
    assert lazy_cuda() == torch.rand(1, generator=other).item()


def test_the_cuda_generator_goes_back_to_before_cuda_had_started(lazy_cuda):
    torch.cuda.manual_seed(1)
    unstarted = cuda_generator().get()
    first = lazy_cuda()
    cuda_generator().set(unstarted)
    assert (unstarted, lazy_cuda()) == (b"", first)


def test_a_hand_over_waits_for_the_last_update_and_for_no_later_work(monkeypatch):
    cuda = mock.MagicMock()
    cuda.current_stream().record_event.side_effect = ["first update", "second update"]
    monkeypatch.setattr(torch, "get_device_module", lambda kind: cuda)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: contextlib.nullcontext())
    group = TorchGroup("nccl")
    group.device = torch.device("cuda", 0)
    group.note_writes()
    group.note_writes()
    with group.passing_stuck_work():
        cuda.stream.assert_called_once_with(cuda.Stream())
    assert cuda.Stream().method_calls == [mock.call.wait_event("second update")]
