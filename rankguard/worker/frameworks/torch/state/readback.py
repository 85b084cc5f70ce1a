"""Brings small tensors from a device to the host: all in one pinned copy, which is awaited on an event."""

import io
from collections.abc import Sequence

import torch

from rankguard.state.format.device_buffer import is_device_type


def is_on_device(tensor: torch.Tensor) -> bool:
    return is_device_type("cpu") if tensor.is_cpu else is_device_type(tensor.device.type)


def copy_to_host(flats: Sequence[torch.Tensor]) -> list[bytes]:
    """Of tensors of bytes on one device. It waits for the work on the current stream, and for no other."""
    if not flats:
        return []
    device = flats[0].device
    api = torch.get_device_module(device)
    gathered = torch.cat(list(flats))
    pinned = torch.empty(len(gathered), dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")
    pinned.copy_(gathered, non_blocking=True)
    arrival = api.Event()
    arrival.record(api.current_stream(device))
    arrival.synchronize()
    data = io.BytesIO(pinned.numpy().tobytes())
    return [data.read(flat.numel()) for flat in flats]
