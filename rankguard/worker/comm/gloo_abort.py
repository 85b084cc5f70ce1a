"""Stops gloo, whose own `abort()` does nothing.

Shutting its sockets down fails most operations. It does not wake a thread whose message was half sent or
half received, one that receives from any rank, or one that waits for a dead peer to connect. Those would
sit out the group's timeout, so each is woken in a way of its own.
"""

import contextlib
import socket
import struct
import time
from typing import Literal, Protocol

from rankguard.worker.system import native

_DRAIN_SECONDS = 0.2  # for gloo to notice the cut, and close the sockets
_CONNECT_SECONDS = 1.0
_SEQUENCE_NUMBER = struct.Struct("n")
_BUFFER_WORDS = 64  # an UnboundBuffer is smaller than this

Kind = Literal["pair", "listener", "buffer"]


class Gloo(Protocol):
    """The copy of gloo that a framework is linked with."""

    def gloo_kind(self, memory: native.Memory, address: int) -> Kind | None:
        """Of the C++ object at an address, which may be any number."""

    def abort_gloo_waits(self, buffer: int) -> None: ...


class GlooStopper:
    """One stop. Call `sweep` until the groups are gone: sockets and waits may appear while they form."""

    def __init__(self, gloo: Gloo, world_size: int) -> None:
        self._gloo = gloo
        self._world_size = world_size
        self._cut: dict[int, float] = {}  # when, by inode
        self._waiting: set[int] = set()
        self._answered: set[int] = set()

    def sweep(self, forming: bool) -> None:
        now = time.monotonic()
        drained = True
        with native.Memory() as memory:
            # A socket is gloo's exactly if its epoll handler is one of gloo's objects.
            for fd, inode, handler in native.polled_descriptors():
                owner = self._gloo.gloo_kind(memory, handler)
                if owner == "pair":
                    if inode not in self._cut:
                        self._cut[inode] = now
                        native.on_socket(fd, inode, lambda sock: sock.shutdown(socket.SHUT_RDWR))
                    if now - self._cut[inode] <= _DRAIN_SECONDS:
                        drained = False
                elif owner == "listener" and forming and inode not in self._answered:
                    self._answered.add(inode)
                    native.on_socket(fd, inode, self._connect_for_every_peer)
            # Once no socket can wake them, the waiting threads' buffers cannot be freed under us.
            if drained:
                self._wake_waiting_threads(memory)

    def _wake_waiting_threads(self, memory: native.Memory) -> None:
        before = self._waiting
        self._waiting = set(native.futex_waits())
        for futex in before & self._waiting:
            if buffer := _buffer_around(self._gloo, memory, futex):
                self._waiting.remove(futex)
                self._gloo.abort_gloo_waits(buffer)

    def _connect_for_every_peer(self, listener: socket.socket) -> None:
        """A peer's connection opens with its rank. Ours then closes, which fails the pair."""
        for rank in range(self._world_size):
            with contextlib.suppress(OSError), socket.socket(listener.family) as fake_peer:
                fake_peer.settimeout(_CONNECT_SECONDS)
                fake_peer.connect(listener.getsockname())
                fake_peer.sendall(_SEQUENCE_NUMBER.pack(rank))


def waits_in(gloo: Gloo) -> bool:
    """Whether any thread waits for a message. It takes some milliseconds."""
    with native.Memory() as memory:
        return any(_buffer_around(gloo, memory, futex) for futex in native.futex_waits())


def _buffer_around(gloo: Gloo, memory: native.Memory, futex: int) -> int | None:
    """The live UnboundBuffer that a condition variable lies in.

    It starts with its vtable pointer, and after its conditions comes a pointer to itself, which its
    destructor clears. Both together tell it from what a freed one has left in reused memory.
    """
    middle = futex - futex % native.WORD
    for start in memory.words(middle, _BUFFER_WORDS // 2):
        if 0 < middle - start < _BUFFER_WORDS * native.WORD and gloo.gloo_kind(memory, start) == "buffer":
            return start
    return None
