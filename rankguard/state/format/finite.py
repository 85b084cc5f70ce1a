"""Finds NaN and infinity in a saved state, from the bits: numpy lacks some of the types."""

from collections.abc import Mapping
from functools import partial

from rankguard.state.format.device_buffer import DeviceBuffer, Raw, by_device
from rankguard.state.format.rank_file import RankFile
from rankguard.state.format.tensor_file import Tensor

_CHUNK = 1 << 18
# The width in bytes, and the smallest magnitude, as an integer, that is not finite.
_FLOATS = {
    "F64": (8, 0x7FF << 52),
    "F32": (4, 0xFF << 23),
    "C64": (4, 0xFF << 23),
    "F16": (2, 0x1F << 10),
    "BF16": (2, 0xFF << 7),
    "F8_E5M2": (1, 0x7C),
    "F8_E4M3": (1, 0x7F),
}


def not_finite(rank_file: RankFile) -> list[str]:
    """Those of the objects' tensors in this rank file that have ceased to be finite."""
    header = rank_file.header
    names = {name for key in header.metadata.compared for name in header.tensors.get(key, ())}
    names.difference_update(header.metadata.never_finite)
    return not_finite_among({name: tensor for name, tensor in rank_file.tensors.items() if name in names})


def not_finite_among(tensors: Mapping[str, Tensor]) -> list[str]:
    """A lone infinity passes: it may be a best score so far. Tensors on a device are looked at there."""
    found = set()
    for dtype, (width, infinity) in _FLOATS.items():
        buffers = {name: tensor.raw for name, tensor in tensors.items() if tensor.dtype == dtype and tensor.size}
        on_devices = by_device(list(buffers.values()), partial(_largest_on_device, width))
        for index, (name, buffer) in enumerate(buffers.items()):
            largest = on_devices[index] if index in on_devices else _largest_on_host(width, buffer)
            if largest >= (infinity + 1 if len(buffer) == width else infinity):
                found.add(name)
    return [name for name in tensors if name in found]


def _largest_on_device(width: int, kind: type[DeviceBuffer], buffers: list[DeviceBuffer]) -> list[int]:
    return kind.largest_magnitudes(buffers, width)


def _largest_on_host(width: int, buffer: Raw) -> int:
    words = buffer.view(f"<u{width}")
    magnitude = (1 << (8 * width - 1)) - 1  # all bits but the sign
    return max(int((words[at : at + _CHUNK] & magnitude).max()) for at in range(0, len(words), _CHUNK))
