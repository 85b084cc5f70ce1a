"""Reads small buffers whole at each save, with no operator of torch for each."""

import ctypes
from typing import NamedTuple

import torch

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state import staging
from rankguard.worker.frameworks.torch.state.device_reads import Watch, device_reads
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, entry_header


class _View(NamedTuple):
    form: tuple[object, ...]  # it holds while the buffer has this address, shape, strides and type
    header: bytes
    on_host: "ctypes.Array[ctypes.c_char] | None"
    on_device: Watch | None


class SmallBuffers:
    def __init__(self, tensors: TensorCodec) -> None:
        self._tensors = tensors
        self._views: dict[str, _View] = {}

    def save(self, buffers: list[tuple[str, torch.Tensor]], local_state: LocalState) -> None:
        """They must be plain strided tensors. Those on a device come with the step's one copy."""
        views = self._views
        if len(views) > len(buffers):
            views.clear()
        on_devices: list[tuple[str, bytes, Watch, torch.Tensor]] = []
        for entry, buffer in buffers:
            form = (buffer.data_ptr(), buffer.shape, buffer.stride(), buffer.dtype)
            view = views.get(entry)
            # A watch follows its storage, and another storage may have got that one's address.
            if (
                view is None
                or view.form != form
                or (view.on_device is not None and view.on_device.storage() is not buffer.untyped_storage())
            ):
                view = self._view_of(buffer, form)
                views[entry] = view
            _, header, on_host, on_device = view
            if on_host is not None:
                local_state[entry] = header + on_host.raw
            elif on_device is not None:
                on_devices.append((entry, header, on_device, buffer))
            else:
                local_state[entry] = self._tensors.to_entry(buffer)
        if on_devices:
            entries, headers, watches, tensors = zip(*on_devices, strict=True)
            contents = device_reads.read(watches, private.version_counters(tensors), may_be_stale=True)
            local_state.update(zip(entries, map(bytes.__add__, headers, contents), strict=True))

    def _view_of(self, buffer: torch.Tensor, form: tuple[object, ...]) -> _View:
        # A complex tensor, or a part of one, may be conjugated only in name.
        is_as_it_lies = buffer.is_contiguous() and buffer.data_ptr() and not (buffer.is_complex() or buffer.is_neg())
        if not (is_as_it_lies and (converted := self._tensors.to_raw(buffer))):
            return _View(form, b"", None, None)
        description, data = converted
        header = entry_header(description)
        if isinstance(data, staging.DeviceBytes):
            return _View(form, header, None, device_reads.watch(data.flat))
        on_host = (ctypes.c_char * len(data)).from_address(buffer.data_ptr()) if buffer.is_cpu else None
        return _View(form, header, on_host, None)
