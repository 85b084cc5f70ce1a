"""Sums up bytes on their device, for hashes and for checks of finiteness. It needs a few times 16 MiB there."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch

from rankguard.state.format import hashing
from rankguard.state.format.hashing import HALF_BITS, ROW_BYTES, WORD_BYTES

_CHUNK_BYTES = 64 * ROW_BYTES
_LOWER_HALF = (1 << HALF_BITS) - 1
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def row_sums(flats: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Of tensors of bytes, as `hashing.row_sums` gives them. Small ones of one size share their kernels."""
    sums: list[list[torch.Tensor]] = [[] for _ in flats]
    by_size: defaultdict[int, list[tuple[int, torch.Tensor]]] = defaultdict(list)
    for index, flat in enumerate(flats):
        whole = len(flat) - len(flat) % ROW_BYTES
        for chunk in flat[:whole].split(_CHUNK_BYTES) if whole else ():
            sums[index].append(_sums_of(_aligned(chunk, WORD_BYTES).view(-1, ROW_BYTES)))
        if whole < len(flat):
            by_size[len(flat) - whole].append((index, flat[whole:]))
    for size, last_rows in by_size.items():
        for start in range(0, len(last_rows), _CHUNK_BYTES // size):
            indices, rows = zip(*last_rows[start : start + _CHUNK_BYTES // size], strict=True)
            matrix = torch.stack(rows)
            if padding := -size % WORD_BYTES:
                matrix = torch.nn.functional.pad(matrix, (0, padding))
            for index, pair in zip(indices, _sums_of(matrix).view(len(rows), -1), strict=True):
                sums[index].append(pair)
    return [parts[0] if len(parts) == 1 else torch.cat([*parts, flats[0][:0]]) for parts in sums]


def largest_magnitudes(flats: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    """One for each tensor of bytes, none of which may be empty."""
    magnitude = (1 << (8 * width - 1)) - 1
    largest = []
    for flat in flats:
        chunks = (_aligned(chunk, width).view(_INTEGERS[width]) for chunk in flat.split(_CHUNK_BYTES))
        largest.append(functools.reduce(torch.maximum, ((words & magnitude).max() for words in chunks)))
    return torch.stack(largest).long()


def _sums_of(rows: torch.Tensor) -> torch.Tensor:
    """The bytes of two sums for each row of bytes. torch shifts only signed words, so a mask drops the sign."""
    words = rows.view(torch.int32)
    keys = _keys_on(rows.device)[: words.shape[1]]
    for _ in range(2):
        words = _upper_halves(words).bitwise_xor_(words).mul_(keys)
    sums = [summed.sum(1, dtype=torch.int32) for summed in (words, _upper_halves(words))]
    return torch.stack(sums, 1).view(torch.uint8).view(-1)


def _upper_halves(words: torch.Tensor) -> torch.Tensor:
    return (words >> HALF_BITS).bitwise_and_(_LOWER_HALF)


def _aligned(flat: torch.Tensor, width: int) -> torch.Tensor:
    return flat.clone() if flat.storage_offset() % width else flat


@functools.cache
def _keys_on(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(hashing.keys().view("<i4")).to(device)
