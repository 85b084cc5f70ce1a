"""The two kinds of all-gather that the worker uses, whichever connections carry them."""

import struct
from collections.abc import Callable, Sequence

import numpy as np

from rankguard.errors import PeerFailed

# Takes this rank's 64-bit numbers, and returns every rank's. All ranks must give equally many.
Exchange = Callable[[Sequence[int]], list[list[int]]]

# Takes this rank's bytes, and returns every rank's.
Share = Callable[[bytes], list[bytes]]

_WORD = struct.calcsize("q")


class UnequalRows(PeerFailed):
    """The ranks have come to different exchanges. `others` gave another number of numbers than this rank."""

    def __init__(self, others: list[int]) -> None:
        super().__init__("the ranks are at different points of the script")
        self.others = others


def as_int64(digest: int) -> int:
    """Makes an unsigned 64-bit digest fit into an exchange, whose numbers are signed."""
    return digest >> 1


def share_over(exchange: Exchange) -> Share:
    """For a job with no connections of its own."""

    def share(data: bytes) -> list[bytes]:
        sizes = [size for (size,) in exchange([len(data)])]
        longest = max(sizes)
        padding = -longest % _WORD
        rows = exchange(np.frombuffer(data.ljust(longest + padding, b"\0"), np.int64).tolist())
        return [np.array(row, np.int64).tobytes()[:size] for row, size in zip(rows, sizes, strict=True)]

    return share
