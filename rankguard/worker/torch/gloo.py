"""Stops gloo, whose own `abort()` does nothing.

Shutting its sockets down fails most operations. It does not wake a thread whose message was half sent or
half received, one that receives from any rank, or one that waits for a dead peer to connect. Those would
sit out the group's timeout, so each gets a push of its own.
"""

import contextlib
import socket
import struct
import time

from rankguard.worker import native
from rankguard.worker.torch import private

_DRAIN_SECONDS = 0.2  # for gloo to notice the cut, and close the sockets
_SEQUENCE_NUMBER = struct.Struct("n")


class GlooStopper:
    """One stop. Call `sweep` until the groups are gone: sockets and waits may appear while they form."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._cut: dict[int, float] = {}  # when, by inode
        self._waiting: set[int] = set()
        self._answered: set[int] = set()

    def sweep(self, forming: bool) -> None:
        pair, listener = private.gloo_type(private.GLOO_PAIR), private.gloo_type(private.GLOO_LISTENER)
        now, drained = time.monotonic(), True
        with native.Memory() as memory:
            # A socket is gloo's exactly if its epoll handler is one of gloo's objects.
            for fd, inode, handler in native.polled_descriptors():
                owner = memory.type_of(handler)
                if owner == pair:
                    if inode not in self._cut:
                        self._cut[inode] = now
                        native.on_socket(fd, inode, lambda sock: sock.shutdown(socket.SHUT_RDWR))
                    drained &= now - self._cut[inode] > _DRAIN_SECONDS
                elif owner == listener and forming and inode not in self._answered:
                    self._answered.add(inode)
                    native.on_socket(fd, inode, self._connect_for_every_peer)
            # Once no socket can wake them, the sleepers' buffers cannot be freed under us.
            if drained:
                self._wake_sleepers(memory)

    def _wake_sleepers(self, memory: native.Memory) -> None:
        before, self._waiting = self._waiting, set(native.futex_waits())
        for futex in before & self._waiting:
            if buffer := _buffer_around(memory, futex):
                self._waiting.remove(futex)
                private.abort_gloo_waits(buffer)

    def _connect_for_every_peer(self, listener: socket.socket) -> None:
        """A peer's connection opens with its rank. Ours then closes, which fails the pair."""
        for rank in range(self._world_size):
            with contextlib.suppress(OSError), socket.socket(listener.family) as stand_in:
                stand_in.settimeout(1.0)
                stand_in.connect(listener.getsockname())
                stand_in.sendall(_SEQUENCE_NUMBER.pack(rank))


def _buffer_around(memory: native.Memory, futex: int) -> int | None:
    """The live UnboundBuffer that a condition variable lies in.

    It starts with its vtable pointer, and after its conditions comes a pointer to itself, which its
    destructor clears. Both together tell it from what a freed one has left in reused memory.
    """
    size, wanted = private.GLOO_BUFFER_WORDS, private.gloo_type(private.GLOO_BUFFER)
    middle = futex - futex % native.WORD
    for start in memory.words(middle, size // 2):
        if 0 < middle - start < size * native.WORD and memory.type_of(start) == wanted:
            return start
    return None
