"""A stand-in for a GPU, which sends CPU tensors the way of CUDA's and counts what rankguard does to the device.

Every tensor is on the device, but for those that come from numpy or a generator, or from a call that names "cpu".
A copy that does not block leaves garbage in its target until an event after it is awaited.
"""

import contextlib
import sys
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch

import rankguard
from rankguard.state.format import device_buffer
from rankguard.worker.frameworks.torch.group import TorchGroup
from rankguard.worker.frameworks.torch.state import host_memory

_OURS = str(Path(rankguard.__file__).parent) + "/"
_TORCH = str(Path(torch.__file__).parent) + "/"
_READERS_OF_MESHES = ("meshes.py", "replica_groups.py")  # a mesh's tensor is on the host
_READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")


@dataclass
class Counts:
    """Of rankguard's own calls."""

    copies: list = field(default_factory=list)  # to the host: the bytes, whether they were pinned, and the callers
    stalls: int = 0  # waits for a device that has been given work since the last
    device_syncs: int = 0


class StandInDevice(contextlib.ExitStack):
    def __init__(self, capacity=1 << 40):
        super().__init__()
        self.counts = Counts()
        self.capacity = capacity
        self.allocated = 0  # as the test says
        self.peak = 0
        self._is_busy = True
        self._pinned = weakref.WeakKeyDictionary()  # of each storage on the host
        self._under_way = []

    def __enter__(self):
        self._patch(device_buffer, "DEVICE_TYPES", ("cpu",))
        for name in _READS:
            self._wrap(torch.Tensor, name, self._read)
        self._wrap(torch.Tensor, "cpu", lambda _, tensor: tensor.to("cpu"))
        self._wrap(torch.Tensor, "to", self._to)
        self._wrap(torch.Tensor, "copy_", self._copy)
        self._wrap(torch, "empty", self._empty)
        self._wrap(torch, "arange", self._empty)
        for name in ("from_numpy", "frombuffer"):
            self._wrap(torch, name, lambda make, *args, **kwargs: self._on_host(make(*args, **kwargs)))
        self._wrap(host_memory._Memory, "__init__", self._view)
        self._wrap(TorchGroup, "synchronize", lambda wait, group: self._wait() or wait(group))
        self._wrap(torch.cpu.Event, "record", lambda _, event, stream=None: self._record(event))
        self._wrap(torch.cpu.Event, "synchronize", lambda _, event: self._wait(event.copies))
        for module in (torch.cpu, torch.cuda, torch.accelerator):
            self._wrap(module, "synchronize", self._synchronize)
        self._patch(torch.cpu, "mem_get_info", lambda device: (self.capacity - self.allocated, self.capacity))
        self._patch(torch.cpu, "memory_stats", lambda device: self._memory_stats())
        return self

    def note_work(self):
        """The script has given the device something to do."""
        self._is_busy = True

    def take_counts(self):
        counts = self.counts
        self.counts = Counts()
        return counts

    def is_on_host(self, tensor):
        return type(tensor) is torch.Tensor and not tensor.is_sparse and tensor.untyped_storage() in self._pinned

    def _patch(self, owner, name, value):
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def _wrap(self, owner, name, wrapper):
        original = getattr(owner, name)

        def wrapped(*args, **kwargs):
            return wrapper(original, *args, **kwargs) if _is_our_call() else original(*args, **kwargs)

        self._patch(owner, name, wrapped)

    def _memory_stats(self):
        names = ("allocated_bytes.all.current", "reserved_bytes.all.current")
        return dict.fromkeys(names, self.allocated) | {"allocated_bytes.all.peak": max(self.peak, self.allocated)}

    def _on_host(self, tensor, pinned=False):
        self._pinned[tensor.untyped_storage()] = pinned
        return tensor

    def _count_copy(self, source, pinned=False):
        self.counts.copies.append([source.nbytes, pinned, _callers()])
        if not pinned:
            self._wait()

    def _read(self, read, tensor, *args):
        if not (self.is_on_host(tensor) or _callers().startswith(_READERS_OF_MESHES)):
            self._count_copy(tensor)
        return read(tensor, *args)

    def _view(self, init, memory, tensor):
        self._read(lambda tensor: init(memory, tensor), tensor)

    def _to(self, to, tensor, *args, **kwargs):
        if args[:1] == ("cpu",) and not self.is_on_host(tensor):
            self._count_copy(tensor)
            return self._on_host(tensor.clone())
        is_upload = args and isinstance(args[0], torch.device) and self.is_on_host(tensor)
        return to(tensor.clone() if is_upload else tensor, *args, **kwargs)

    def _empty(self, make, *args, **kwargs):
        tensor = make(*args, **kwargs)
        return self._on_host(tensor, "pin_memory" in kwargs) if kwargs.get("device") == "cpu" else tensor

    def _copy(self, copy, target, source, non_blocking=False):
        if self.is_on_host(source) or not self.is_on_host(target):
            return copy(target, source)
        is_late = non_blocking and self._pinned[target.untyped_storage()]
        self._count_copy(source, is_late)
        if not is_late:
            return copy(target, source)
        data = source.clone()
        self._under_way.append(lambda: copy(target, data))
        return target.fill_(0x5A)

    def _record(self, event):
        event.copies = self._under_way
        self._under_way = []

    def _wait(self, copies=()):
        self.counts.stalls += self._is_busy
        self._is_busy = False
        for finish in copies:
            finish()

    def _synchronize(self, _, device=None):
        self.counts.device_syncs += 1


def _frames():
    frame = sys._getframe(1)
    while frame:
        if frame.f_code.co_filename != __file__ and not frame.f_code.co_filename.startswith(_TORCH):
            yield frame
        frame = frame.f_back


def _is_our_call():
    """Also through torch, as when we ask a GradScaler for its state."""
    return next(_frames()).f_code.co_filename.startswith(_OURS)


def _callers():
    ours = (frame.f_code for frame in _frames() if frame.f_code.co_filename.startswith(_OURS))
    return " < ".join(f"{Path(code.co_filename).name}:{code.co_name}" for code in ours)
