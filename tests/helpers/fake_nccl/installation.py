"""Gives the CPU what torch has for a CUDA device, and makes the test backend torch's NCCL for it."""

import contextlib
import os
import threading
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from rankguard.state.format import device_buffer
from rankguard.worker.frameworks.torch import nccl

# isort: split
import fake_nccl_backend as backend  # after torch, whose libraries it needs

from fake_nccl import planted_bugs

_thread = threading.local()


class Stream:
    """Collectives are launched on the default one. Another waits for them only if it is told to."""

    def __init__(self, device=None, priority=0):
        self.events = []

    def kernels(self):
        return [backend.Event()] if self is _DEFAULT_STREAM else list(self.events)

    def wait_event(self, event):
        if event is not None and self is not _DEFAULT_STREAM:
            self.events = [own for own in self.events + event.events if not own.query()]

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, **options):
        self.events = []

    def record(self, stream=None):
        self.events = (stream or current_stream()).kernels()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return all(event.query() for event in self.events)

    def synchronize(self):
        for event in self.events:
            event.synchronize()


class Graph:
    """It captures only collectives. Other operators run at once, and are not replayed."""

    def __init__(self):
        self._graph = backend.Graph()
        self._is_captured = False

    def capture_begin(self):
        self._graph.begin()
        _thread.is_capturing = True

    def capture_end(self):
        self._graph.end()
        _thread.is_capturing = False
        self._is_captured = True

    def replay(self):
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self._graph.replay()

    def reset(self):
        self._graph.reset()
        self._is_captured = False


_DEFAULT_STREAM = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", _DEFAULT_STREAM)


@contextlib.contextmanager
def on_stream(stream):
    before = current_stream()
    _thread.stream = stream or before
    try:
        yield
    finally:
        _thread.stream = before


def after_the_stream(read):
    def read_when_done(tensor, *arguments, **options):
        if getattr(_thread, "is_capturing", False):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if backend.unfinished():
            current_stream().synchronize()
        return read(tensor, *arguments, **options)

    return read_when_done


class _NcclClass(type):
    """A torch that has nccl2 makes it through a plugin, and this one has to be sent there."""

    def __call__(cls, store, rank, size, options):
        if plugin := dist.Backend._plugins.get("NCCL"):
            return plugin.creator_fn(store, rank, size, options)
        return backend.create(store, rank, size)

    def __instancecheck__(cls, value):
        return isinstance(value, backend.FakeNCCL)


class ProcessGroupNCCL(metaclass=_NcclClass):
    Options = SimpleNamespace


def _create_as_plugin(first, *others):
    """It is called by torch with its options, or by `_NcclClass` with a store, a rank and a size."""
    if isinstance(first, dist.Store):
        return backend.create(first, *others[:2])
    return backend.create(first.store, first.group_rank, first.group_size)


def install():
    kind, errors, peer_abort, bug = os.environ["TEST_FAKE_NCCL"].split(",")
    backend.configure(kind == "nccl2", errors == "noted", os.environ["TEST_OUT"] if peer_abort == "garbage" else "")
    _install_device()
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.Backend.backend_capability["nccl"] = ["cpu"]
    if kind == "nccl2" or hasattr(distributed_c10d, "_create_nccl_process_group"):  # then all backends are plugins
        dist.Backend._plugins["NCCL"] = dist.Backend._BackendPlugin(_create_as_plugin, True)
    torch.cuda.nccl.version = lambda: (2, 30, 7)
    nccl.default_backend = lambda: "meta:gloo,cpu:nccl"
    if bug:
        getattr(planted_bugs, bug)()


def _install_device():
    vars(torch.cpu).update(
        Stream=Stream,
        Event=Event,
        current_stream=current_stream,
        stream=on_stream,
        synchronize=lambda device=None: backend.synchronize(),
        empty_cache=backend.synchronize,  # cudaFree() waits for the device
        mem_get_info=lambda device=None: (1 << 30, 1 << 30),
        memory_stats=lambda device=None: defaultdict(int),
        device_count=lambda: 8,
        init=lambda: None,
    )
    torch.cuda.CUDAGraph = Graph
    device_buffer.DEVICE_TYPES = ("cpu",)
    for name in ("numpy", "tolist", "item"):
        setattr(torch.Tensor, name, after_the_stream(getattr(torch.Tensor, name)))
