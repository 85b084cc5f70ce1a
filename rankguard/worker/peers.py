"""Our own connections between the ranks of one generation, for votes and for state.

They are plain sockets, whatever the framework. A vote through gloo costs several times as much, since it
goes round a ring and through three threads a rank, and a socket can be aborted at once.
"""

import contextlib
import hmac
import selectors
import socket
import struct
import time
from array import array
from collections.abc import Iterator, Sequence

from rankguard.checkpoint.courier import Courier, fill
from rankguard.checkpoint.tree import Raw
from rankguard.errors import PeerError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import family_of

_FAN_OUT = 32  # votes go up a tree and come back down
_HELLO = struct.Struct("<I?32s")  # the caller's rank, whether it calls to vote, and its proof
_LENGTH = struct.Struct("<I")
_PIECE = struct.Struct("<II")  # a rank, and how many bytes of its own follow
_WAIT_SECONDS = 7 * 86400.0  # the controller finds hangs, and knows who is to blame
_MAX_UNPROVEN = 256


class Peers:
    """Binds its listener at once, so that the port can be reported before the group forms."""

    def __init__(self, rank: int, address: str, secret: bytes) -> None:
        self._rank = rank
        self._secret = secret
        self._listener = listen_on(address)
        self._listener.settimeout(_WAIT_SECONDS)
        self.port: int = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        self._callers: dict[tuple[int, bool], socket.socket] = {}
        self._unproven: dict[socket.socket, bytes] = {}  # with what each has sent
        self._endpoints: Sequence[pb.Endpoint] = ()
        self._generation = 0
        self._parent: socket.socket | None = None
        self._children: list[socket.socket] = []
        self._couriers: dict[tuple[str, int], Courier] = {}

    def connect(self, generation: int, endpoints: Sequence[pb.Endpoint]) -> None:
        self._generation, self._endpoints = generation, endpoints
        if self._rank:
            self._parent = self._call((self._rank - 1) // _FAN_OUT, to_vote=True)
        children = range(len(endpoints))[self._rank * _FAN_OUT + 1 :][:_FAN_OUT]
        self._children = [self._answer(child, to_vote=True) for child in children]

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's 64-bit numbers, by rank. All must give equally many."""
        rows = self._pool(array("q", [self._rank, *numbers]).tobytes())
        flat, width = array("q", rows).tolist(), len(numbers) + 1
        return [row[1:] for row in sorted(flat[start : start + width] for start in range(0, len(flat), width))]

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, by rank."""
        pooled, pieces, offset = self._pool(_PIECE.pack(self._rank, len(data)) + data), {}, 0
        while offset < len(pooled):
            rank, size = _PIECE.unpack_from(pooled, offset)
            offset += _PIECE.size + size
            pieces[rank] = pooled[offset - size : offset]
        return [pieces[rank] for rank in sorted(pieces)]

    def sender_to(self, rank: int) -> "Stream":
        return Stream(self._call(rank, to_vote=False))

    def receiver_from(self, rank: int) -> "Stream":
        return Stream(self._answer(rank, to_vote=False))

    def courier_to(self, depot: pb.Endpoint) -> Courier:
        return self._couriers.setdefault((depot.address, depot.port), Courier(depot, self._secret, _WAIT_SECONDS))

    def abort(self) -> None:
        """From the side thread: wakes the main thread, whichever of these sockets it waits on."""
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for courier in list(self._couriers.values()):
            courier.abort()

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()
        while self._couriers:
            self._couriers.popitem()[1].close()

    def _pool(self, data: bytes) -> bytes:
        """All ranks' bytes in a row, in the tree's order."""
        with _as_peer_error():
            data += b"".join(map(_receive_frame, self._children))
            if self._parent:
                self._parent.sendall(_LENGTH.pack(len(data)) + data)
                data = _receive_frame(self._parent)
            for child in self._children:
                child.sendall(_LENGTH.pack(len(data)) + data)
        return data

    def _call(self, rank: int, to_vote: bool) -> socket.socket:
        endpoint = self._endpoints[rank]
        with _as_peer_error():
            sock = self._own(socket.socket(family_of(endpoint.address)))
            sock.connect((endpoint.address, endpoint.port))
            sock.sendall(_HELLO.pack(self._rank, to_vote, self._proof(self._rank, rank)))
        return sock

    def _answer(self, rank: int, to_vote: bool) -> socket.socket:
        deadline = time.monotonic() + _WAIT_SECONDS
        with _as_peer_error():
            while (rank, to_vote) not in self._callers:
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                with selectors.PollSelector() as selector:  # a silent stranger must not hold up a peer
                    for sock in (self._listener, *self._unproven):
                        selector.register(sock, selectors.EVENT_READ, sock)
                    ready = [key.data for key, _ in selector.select(_WAIT_SECONDS)]
                for sock in ready:
                    self._accept() if sock is self._listener else self._hear(sock)
        return self._callers[rank, to_vote]

    def _accept(self) -> None:
        self._unproven[self._own(self._listener.accept()[0])] = b""
        if len(self._unproven) > _MAX_UNPROVEN:
            self._drop(next(iter(self._unproven)))

    def _hear(self, sock: socket.socket) -> None:
        piece = b""
        with contextlib.suppress(OSError, KeyError):  # a peer that has died since, or one that was just dropped
            piece = sock.recv(_HELLO.size - len(self._unproven[sock]))
            self._unproven[sock] += piece
        if piece and len(self._unproven[sock]) < _HELLO.size:
            return
        caller, calls_to_vote, proof = _HELLO.unpack(self._unproven.pop(sock, b"").ljust(_HELLO.size, b"\0"))
        if hmac.compare_digest(proof, self._proof(caller, self._rank)):
            self._callers[caller, calls_to_vote] = sock
        else:
            self._drop(sock)

    def _drop(self, sock: socket.socket) -> None:
        self._unproven.pop(sock, None)
        self._sockets = [kept for kept in self._sockets if kept is not sock]
        sock.close()

    def _own(self, sock: socket.socket) -> socket.socket:
        self._sockets.append(sock)
        sock.settimeout(_WAIT_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return sock

    def _proof(self, caller: int, callee: int) -> bytes:
        return hmac.digest(self._secret, f"{self._generation} {caller} {callee}".encode(), "sha256")


class Stream:
    """Raw bytes from a donor to a receiver, straight between the socket and the buffers."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def send(self, buffers: Sequence[Raw]) -> None:
        with _as_peer_error():
            for buffer in buffers:
                self._socket.sendall(buffer.data)

    def receive(self, buffers: Sequence[Raw]) -> None:
        with _as_peer_error():
            for buffer in buffers:
                fill(self._socket, buffer.data)


def listen_on(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)


@contextlib.contextmanager
def _as_peer_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerError(f"the connection to another rank failed: {error}") from None


def _receive_frame(sock: socket.socket) -> bytes:
    """No second frame follows before this one is answered, so it is safe to read ahead."""
    data = bytearray()
    while len(data) < _LENGTH.size or len(data) < _LENGTH.size + _LENGTH.unpack_from(data)[0]:
        if not (chunk := sock.recv(1 << 14)):
            raise ConnectionError("it was closed")
        data += chunk
    return bytes(data[_LENGTH.size :])
