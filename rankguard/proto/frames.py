"""Protobuf messages on a Unix stream socket, each behind its length."""

import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from google.protobuf.message import Message

from rankguard.proto.sockets import receive_into

MAX_FRAME_BYTES = 16 << 20
_MAX_DESCRIPTORS = 16
_LENGTH = struct.Struct("<I")

M = TypeVar("M", bound=Message)


def send_frame(sock: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    body = message.SerializeToString()
    frame = _LENGTH.pack(len(body)) + body
    if fds:
        frame = frame[socket.send_fds(sock, [frame], fds) :]
    if frame:
        sock.sendall(frame)


def receive_frame(sock: socket.socket, kind: type[M]) -> tuple[M, list[int]]:
    """Block for one frame and the descriptors sent with it. Raises EOFError once the far end has closed."""
    start, fds, _, _ = socket.recv_fds(sock, _LENGTH.size, _MAX_DESCRIPTORS)
    header = start + _read(sock, _LENGTH.size - len(start))
    return kind.FromString(_read(sock, _body_length(header))), fds


class FrameBuffer(Generic[M]):
    """Cuts frames out of bytes as they come, for a reader that must not block."""

    def __init__(self, kind: type[M]) -> None:
        self._kind = kind
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        self._pending += data
        while len(self._pending) >= _LENGTH.size:
            end = _LENGTH.size + _body_length(self._pending)
            if len(self._pending) < end:
                return
            body = bytes(self._pending[_LENGTH.size : end])
            del self._pending[:end]
            yield self._kind.FromString(body)


def _body_length(header: bytes | bytearray) -> int:
    length: int = _LENGTH.unpack_from(header)[0]
    if length > MAX_FRAME_BYTES:
        raise ValueError(f"a frame of {length} bytes is over the limit of {MAX_FRAME_BYTES}")
    return length


def _read(sock: socket.socket, count: int) -> bytes:
    data = bytearray(count)
    receive_into(sock, memoryview(data))
    return bytes(data)
