"""Finds NaN and infinity in a saved state, from the bits: numpy lacks some of the types."""

from rankguard.state.format.rank_file import RankFile, Tensor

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
    notes = rank_file.contents.notes
    names = {name for key in notes.compared for name in rank_file.contents.tensors.get(key, ())}.difference(
        notes.never_finite
    )
    return [name for name, tensor in rank_file.tensors.items() if name in names and not is_finite(tensor)]


def is_finite(tensor: Tensor) -> bool:
    """A lone infinity passes: it may be a best score so far."""
    if tensor.dtype not in _FLOATS:
        return True
    width, infinity = _FLOATS[tensor.dtype]
    words, magnitude = tensor.raw.view(f"<u{width}"), (1 << 8 * width - 1) - 1
    limit = infinity + (len(words) == 1)
    return all(int((words[at : at + _CHUNK] & magnitude).max()) < limit for at in range(0, len(words), _CHUNK))
