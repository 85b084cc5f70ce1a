"""Finds NaN and infinity in a saved state, from the bits: numpy lacks some of the types."""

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
    return [name for name, tensor in rank_file.tensors.items() if name in names and not is_finite(tensor)]


def is_finite(tensor: Tensor) -> bool:
    """A lone infinity passes: it may be a best score so far."""
    if tensor.dtype not in _FLOATS:
        return True
    width, infinity = _FLOATS[tensor.dtype]
    words = tensor.raw.view(f"<u{width}")
    magnitude = (1 << (8 * width - 1)) - 1  # all bits but the sign
    limit = infinity + 1 if len(words) == 1 else infinity
    return all(int((words[at : at + _CHUNK] & magnitude).max()) < limit for at in range(0, len(words), _CHUNK))
