"""Tells whether a gloo group has lost a connection. gloo itself keeps no error that can be asked for."""

import contextlib
import socket
from collections.abc import Iterator

from rankguard.worker.comm.gloo_abort import Gloo
from rankguard.worker.system import native

_ESTABLISHED = b"\x01"  # the first byte of TCP_INFO


class GlooLinks:
    def __init__(self, gloo: Gloo) -> None:
        self._gloo = gloo
        self._sockets: set[tuple[int, int]] = set()  # descriptor and inode

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """The group is the one that connects in the block."""
        before = self._all()
        yield
        self._sockets = self._all() - before

    def any_lost(self) -> bool:
        states: list[bytes] = []
        for fd, inode in self._sockets:
            native.on_socket(fd, inode, lambda sock: states.append(sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 1)))
        return states.count(_ESTABLISHED) < len(self._sockets)

    def _all(self) -> set[tuple[int, int]]:
        with contextlib.suppress(OSError), native.Memory() as memory:  # some kernels lack these files
            polled = native.polled_descriptors()
            return {(fd, inode) for fd, inode, handler in polled if self._gloo.gloo_kind(memory, handler) == "pair"}
        return set()
