"""A tensor's bytes in host memory as a numpy array, and the way back. Neither copies them."""

import numpy as np
import torch

from rankguard.state.format.device_buffer import Raw, SharedMemory
from rankguard.worker.frameworks.torch import private
from rankguard.worker.system import native


class _Memory(SharedMemory):
    """Shows numpy a tensor's bytes, and keeps them from being freed. `numpy()` would forbid `resize_` for good."""

    def __init__(self, data: torch.Tensor) -> None:
        self.storage = data.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": tuple(data.shape),
            "strides": data.stride(),
            "data": (data.data_ptr(), False),
        }

    def has_other_users(self) -> bool:
        return not _is_allocated_by_torch(self.storage) or private.has_tensors(self.storage)


def host_view(data: torch.Tensor) -> Raw:
    """Of a tensor of bytes in host memory."""
    return np.asarray(_Memory(data))


def allocate(size: int) -> Raw:
    """Memory that `adopted` can give to a tensor. It has a tensor's alignment, which a sum's bits may depend on."""
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    native.prefer_huge_pages(data.data_ptr(), size)
    return host_view(data)


def zeros_in_huge_pages(like: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_like(like)
    if tensor.is_cpu:
        native.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor.zero_()


def adopted(raw: Raw, layout: torch.Tensor) -> torch.Tensor | None:
    """A tensor like `layout`, which views `raw`, that owns those bytes. None unless they are a whole storage."""
    if not isinstance(raw.base, _Memory):
        return None
    storage = raw.base.storage
    if storage.nbytes() != len(raw) or not _is_allocated_by_torch(storage):
        return None
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.stride())


def _is_allocated_by_torch(storage: torch.UntypedStorage) -> bool:
    """Else it is a file's, numpy's or another process's too."""
    return storage.resizable() and not storage.is_shared()
