"""Reads an exact number of bytes from a stream socket."""

import socket


class ConnectionClosed(ConnectionError, EOFError):
    """The far end has closed the connection before all bytes came."""


def receive_into(sock: socket.socket, view: memoryview) -> None:
    """Blocks until all of `view` is filled. MSG_WAITALL would not do, since a signal or a timeout cuts it short."""
    while view:
        view = left_to_fill(view, sock.recv_into(view))


def left_to_fill(view: memoryview, received: int) -> memoryview:
    """The rest of `view` after one `recv_into`, for a reader that must not block."""
    if not received:
        raise ConnectionClosed("it was closed")
    return view[received:]
