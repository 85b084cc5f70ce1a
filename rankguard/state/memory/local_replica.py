"""A rank's local buffers on their way to another host, which gets each segment only once."""

import struct
from collections.abc import Iterable
from itertools import chain

from rankguard.state.memory.files import LOCAL_BUFFERS
from rankguard.state.memory.local_records import CHECKSUM_BYTES, checksum_of

FILES = LOCAL_BUFFERS + 1  # the parts of an export before its segments: the buffers, and the generators of the set-up
_LENGTH = struct.Struct("<Q")


class LocalReplica:
    """What a host's buddy keeps of one rank."""

    def __init__(self) -> None:
        self._files: list[bytes] = []
        self._segments: dict[bytes, bytes] = {}  # by checksum

    def update(self, exported: bytes) -> bytes:
        """Returns what the next `LocalBuffers.export` takes as `held`."""
        parts = split_export(exported)
        segments = {
            checksum_of(part): bytes(part) if len(part) > CHECKSUM_BYTES else self._segments.get(bytes(part), b"")
            for part in parts[FILES:]
        }
        self._files = list(map(bytes, parts[:FILES]))
        self._segments = {checksum: segment for checksum, segment in segments.items() if segment}
        return b"".join(self._segments)

    def export(self) -> bytes:
        """For `LocalBuffers.take_over`."""
        return join_export([*self._files, *self._segments.values()])


def join_export(parts: Iterable[bytes | memoryview]) -> bytes:
    return b"".join(chain.from_iterable((_LENGTH.pack(len(part)), part) for part in parts))


def split_export(exported: bytes) -> list[memoryview]:
    parts = []
    rest = memoryview(exported)
    while len(rest) >= _LENGTH.size:
        (size,) = _LENGTH.unpack_from(rest)
        parts.append(rest[_LENGTH.size :][:size])
        rest = rest[_LENGTH.size + size :]
    return parts
