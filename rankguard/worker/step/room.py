"""Whether there is room for a copy of the shared state. It is asked before anything is copied."""

import os
from collections.abc import Mapping

import numpy as np

from rankguard.common.memory import available_memory
from rankguard.state.format.device_copies import device_copies
from rankguard.state.format.tree import Packed

_HOST_SHARE = 0.5  # of the host's free memory, for all of its ranks


def has_room_for(items: Mapping[str, Packed]) -> bool:
    buffers = [buffer for packed in items.values() for buffer in packed.buffers]
    on_host = sum(len(buffer) for buffer in buffers if isinstance(buffer, np.ndarray))
    return _fits_on_host(on_host + device_copies.bytes_for_host(buffers))


def has_room_for_device_arrays(items: Mapping[str, Packed]) -> bool:
    """On their device, or else on the host. It is quick enough for each step of a job on CPUs."""
    return _fits_on_host(device_copies.bytes_for_host(buffer for packed in items.values() for buffer in packed.buffers))


def _fits_on_host(size: int) -> bool:
    return not size or size * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) < _HOST_SHARE * available_memory()
