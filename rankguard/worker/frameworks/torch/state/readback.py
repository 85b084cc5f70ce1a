"""Brings small tensors from a device to the host: all in one pinned copy, which is awaited on an event."""

import io
from collections.abc import Sequence

import torch

from rankguard.state.format.device_buffer import is_device_type


def is_on_device(tensor: torch.Tensor) -> bool:
    return is_device_type("cpu") if tensor.is_cpu else is_device_type(tensor.device.type)


def copy_to_host(flats: Sequence[torch.Tensor]) -> list[bytes]:
    """Of tensors of bytes. It waits for the work on each device's current stream, and for no other."""
    devices = [flat.device for flat in flats]
    arrived = {
        device: _copy_from(device, [flat for flat, place in zip(flats, devices, strict=True) if place == device])
        for device in set(devices)
    }
    return [arrived[device].read(flat.numel()) for flat, device in zip(flats, devices, strict=True)]


def _copy_from(device: torch.device, flats: list[torch.Tensor]) -> io.BytesIO:
    gathered = torch.cat(flats)
    if not is_on_device(gathered):  # another kind of accelerator, which may have no streams
        return io.BytesIO(gathered.cpu().numpy().tobytes())
    api = torch.get_device_module(device)
    pinned = torch.empty(len(gathered), dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")
    pinned.copy_(gathered, non_blocking=True)
    arrival = api.Event()
    arrival.record(api.current_stream(device))
    arrival.synchronize()
    return io.BytesIO(pinned.numpy().tobytes())
