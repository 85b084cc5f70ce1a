"""A saved array that is read in blocks of rows, so that an export never holds much of it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rankguard.errors import CheckpointError
from rankguard.state.format.reader import SavedArray
from rankguard.state.format.shards import Spans, extent
from rankguard.state.format.tensor_file import DTYPES, Tensor
from rankguard.state.format.tree import Raw

BLOCK_BYTES = 32 << 20
_CUT_BYTES = 4 << 20
_CUT_ROWS = 1 << 17  # a cut makes several arrays with an index for each row


class Array:
    """It reads as one contiguous array, however it was sharded or laid out in memory."""

    def __init__(self, saved: SavedArray) -> None:
        self.name = saved.name
        self.type_name: str = saved.description["dtype"]  # as numpy and torch have it
        self.shape: list[int] = list(saved.description["shape"])
        self._saved = saved
        self._order = list(saved.description.get("order", range(len(self.shape))))

    @property
    def dtype(self) -> str:
        """As safetensors has it."""
        if self.type_name not in DTYPES:
            raise CheckpointError(f"safetensors has no type for {self.name}, which is {self.type_name}")
        return DTYPES[self.type_name]

    @property
    def size(self) -> int:
        if {"summed", "parts"} & self._saved.description.keys():
            raise CheckpointError(f"{self.name} is sparse, or the terms of a sum, and cannot be exported")
        for spans, tensor in self._saved.pieces:
            if elements := math.prod(self.shape if spans is None else extent(spans)):
                return tensor.size // elements * math.prod(self.shape)
        return 0

    def blocks(self) -> Iterator[range]:
        """A scalar counts as one row. An array whose rows do not lie one after another is one block."""
        rows = self.shape[0] if self.shape else 1
        if not self.size or not self._is_by_rows:
            yield range(rows)
        else:
            yield from _split(range(rows), BLOCK_BYTES * rows // self.size)

    def read(self, rows: range) -> Raw:
        if not self.size:
            return np.empty(0, np.uint8)
        row_bytes = self.size // (self.shape[0] if self.shape else 1)
        spans, first = self._saved.pieces[0]
        if not self.shape or (spans is None and self._order == sorted(self._order)):
            return first.part(rows.start * row_bytes, rows.stop * row_bytes).raw
        if not self._is_by_rows:
            return self._saved.cut(self._spans_of(rows))[1]
        block = np.empty((len(rows), row_bytes), np.uint8)
        for some in _split(rows, min(_CUT_ROWS, _CUT_BYTES // row_bytes)):
            _, data = replace(self._saved, pieces=list(self._pieces_in(some))).cut(self._spans_of(some))
            block[some.start - rows.start : some.stop - rows.start] = data.reshape(len(some), row_bytes)
        return block.reshape(-1)

    @property
    def _is_by_rows(self) -> bool:
        return self._order[:1] == [0]

    def _spans_of(self, rows: range) -> Spans:
        return [[(rows.start, rows.stop)], *([(0, size)] for size in self.shape[1:])]

    def _pieces_in(self, rows: range) -> Iterator[tuple[Spans, Tensor]]:
        """The parts of the saved pieces that hold these rows."""
        for spans, tensor in self._saved.pieces:
            spans = spans or self._spans_of(range(self.shape[0]))
            passed = 0  # rows of the piece
            for start, stop in spans[0] if tensor.size else ():
                if wanted := range(max(start, rows.start), min(stop, rows.stop)):
                    row_bytes = tensor.size // extent(spans)[0]
                    offset = (passed + wanted.start - start) * row_bytes
                    part = tensor.part(offset, offset + len(wanted) * row_bytes)
                    yield [[(wanted.start, wanted.stop)], *spans[1:]], part
                passed += stop - start


def _split(rows: range, most: int) -> Iterator[range]:
    step = max(most, 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))
