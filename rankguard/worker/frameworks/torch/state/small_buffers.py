"""Reads small buffers whole at each save, with no operator of torch for each."""

import ctypes
import io
from collections import defaultdict
from typing import NamedTuple

import torch

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch.state import staging
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, entry_header


class _View(NamedTuple):
    form: tuple[object, ...]  # it holds while the buffer has this address, shape, strides and type
    header: bytes
    on_host: "ctypes.Array[ctypes.c_char] | None"
    on_device: torch.Tensor | None


class SmallBuffers:
    def __init__(self, tensors: TensorCodec) -> None:
        self._tensors = tensors
        self._views: dict[str, _View] = {}

    def save(self, buffers: list[tuple[str, torch.Tensor]], local_state: LocalState) -> None:
        """They must be plain strided tensors. Those of one device are fetched with one copy."""
        views = self._views
        if len(views) > len(buffers):
            views.clear()
        on_devices: dict[torch.device, list[tuple[str, bytes, torch.Tensor]]] = defaultdict(list)
        for entry, buffer in buffers:
            form = (buffer.data_ptr(), buffer.shape, buffer.stride(), buffer.dtype)
            view = views.get(entry)
            # A view on a device follows its storage, which resize_() moves, and another may then get the address.
            if (
                view is None
                or view.form != form
                or (view.on_device is not None and view.on_device.data_ptr() != form[0])
            ):
                view = self._view_of(buffer, form)
                views[entry] = view
            _, header, on_host, on_device = view
            if on_host is not None:
                local_state[entry] = header + on_host.raw
            elif on_device is not None:
                on_devices[on_device.device].append((entry, header, on_device))
            else:
                local_state[entry] = self._tensors.to_entry(buffer)
        for waiting in on_devices.values():
            data = io.BytesIO(torch.cat([flat for _, _, flat in waiting]).cpu().numpy().tobytes())
            for entry, header, flat in waiting:
                local_state[entry] = header + data.read(flat.numel())

    def _view_of(self, buffer: torch.Tensor, form: tuple[object, ...]) -> _View:
        # A complex tensor, or a part of one, may be conjugated only in name.
        is_as_it_lies = buffer.is_contiguous() and buffer.data_ptr() and not (buffer.is_complex() or buffer.is_neg())
        if not (is_as_it_lies and (converted := self._tensors.to_raw(buffer))):
            return _View(form, b"", None, None)
        description, data = converted
        header = entry_header(description)
        if isinstance(data, staging.DeviceBytes):
            return _View(form, header, None, data.flat)
        on_host = (ctypes.c_char * len(data)).from_address(buffer.data_ptr()) if buffer.is_cpu else None
        return _View(form, header, on_host, None)
