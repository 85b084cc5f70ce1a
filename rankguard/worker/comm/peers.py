"""Our own connections between the ranks of one generation, for votes and for state.

They are sockets with TLS, whatever the framework. A vote through gloo costs several times as much, since it
goes round a ring and through three threads a rank, and a socket can be aborted at once.
"""

import contextlib
import selectors
import socket
import struct
import time
from array import array
from collections.abc import Iterator, Sequence
from datetime import timedelta

from rankguard.errors import PeerConnectionError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import family_of
from rankguard.proto.security.session import Send, Session, Steps, perform, receive_bytes
from rankguard.proto.sockets import left_to_fill
from rankguard.state.format.tree import Raw
from rankguard.state.memory.snapshot_client import SnapshotClient
from rankguard.worker.comm.exchange import UnequalRows

_FAN_OUT = 32  # votes go up a tree and come back down
_HELLO = struct.Struct("<III?")  # the generation, the caller's rank, the callee's, and whether it calls to vote
_WELCOME = b"\1"
_LENGTH = struct.Struct("<I")
_PIECE = struct.Struct("<II")  # a rank, and how many bytes of its own follow
_WAIT_SECONDS = timedelta(days=7).total_seconds()  # the controller finds hangs, and knows who is to blame
_MAX_UNAUTHENTICATED = 256


class Peers:
    """Binds its listener at once, so that the port can be reported before the group forms."""

    def __init__(self, rank: int, address: str, secret: bytes) -> None:
        self._rank = rank
        self._secret = secret
        self._listener = listen_on(address)
        self._listener.settimeout(_WAIT_SECONDS)
        self.port: int = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        self._callers: dict[tuple[int, bool], PeerConnection] = {}
        self._unauthenticated: dict[socket.socket, _Admission] = {}
        self._endpoints: Sequence[pb.Endpoint] = ()
        self._generation = 0
        self._parent: PeerConnection | None = None
        self._children: list[PeerConnection] = []
        self._snapshot_clients: dict[tuple[str, int], SnapshotClient] = {}

    def connect(self, generation: int, endpoints: Sequence[pb.Endpoint]) -> None:
        self._generation = generation
        self._endpoints = endpoints
        if self._rank > 0:
            self._parent = self._call((self._rank - 1) // _FAN_OUT, to_vote=True)
        first_child = self._rank * _FAN_OUT + 1
        children = range(first_child, min(first_child + _FAN_OUT, len(endpoints)))
        self._children = [self._answer(child, to_vote=True) for child in children]

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's 64-bit numbers, by rank. All must give equally many."""
        rows = [array("q", piece).tolist() for piece in self.share(array("q", numbers).tobytes())]
        if others := [rank for rank, row in enumerate(rows) if len(row) != len(numbers)]:
            raise UnequalRows(others)
        return rows

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, by rank."""
        gathered = self._all_gather(_PIECE.pack(self._rank, len(data)) + data)
        pieces = {}
        offset = 0
        while offset < len(gathered):
            rank, size = _PIECE.unpack_from(gathered, offset)
            offset += _PIECE.size + size
            pieces[rank] = gathered[offset - size : offset]
        return [pieces[rank] for rank in sorted(pieces)]

    def sender_to(self, rank: int) -> "PeerConnection":
        return self._call(rank, to_vote=False)

    def receiver_from(self, rank: int) -> "PeerConnection":
        return self._answer(rank, to_vote=False)

    def snapshot_client_to(self, snapshot_server: pb.Endpoint) -> SnapshotClient:
        return self._snapshot_clients.setdefault(
            (snapshot_server.address, snapshot_server.port),
            SnapshotClient(snapshot_server, self._secret, _WAIT_SECONDS),
        )

    def abort(self) -> None:
        """From the monitor thread: wakes the main thread, whichever of these sockets it waits on."""
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for snapshot_client in list(self._snapshot_clients.values()):
            snapshot_client.abort()

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()
        while self._snapshot_clients:
            self._snapshot_clients.popitem()[1].close()

    def _all_gather(self, data: bytes) -> bytes:
        """All ranks' bytes in a row, in the tree's order."""
        with _as_peer_error():
            data += b"".join(child.receive_frame() for child in self._children)
            if self._parent:
                self._parent.send_frame(data)
                data = self._parent.receive_frame()
            for child in self._children:
                child.send_frame(data)
        return data

    def _call(self, rank: int, to_vote: bool) -> "PeerConnection":
        endpoint = self._endpoints[rank]
        with _as_peer_error():
            sock = self._track(socket.socket(family_of(endpoint.address)))
            sock.connect((endpoint.address, endpoint.port))
            session = Session(self._secret, accepts=False)
            perform(sock, session.handshake())
            perform(sock, session.send(_HELLO.pack(self._generation, self._rank, rank, to_vote)))
            receive_bytes(sock, session, len(_WELCOME))
        return PeerConnection(sock, session)

    def _answer(self, rank: int, to_vote: bool) -> "PeerConnection":
        deadline = time.monotonic() + _WAIT_SECONDS
        with _as_peer_error():
            while (rank, to_vote) not in self._callers:
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
                with selectors.PollSelector() as selector:  # a silent caller must not hold up a peer
                    for sock in (self._listener, *self._unauthenticated):
                        selector.register(sock, selectors.EVENT_READ, sock)
                    ready = [key.data for key, _ in selector.select(_WAIT_SECONDS)]
                for sock in ready:
                    if sock is self._listener:
                        self._accept()
                    else:
                        self._advance(sock)
        return self._callers[rank, to_vote]

    def _accept(self) -> None:
        sock = self._track(self._listener.accept()[0])
        self._unauthenticated[sock] = _Admission(sock, self._admit(sock))
        if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
            self._drop(next(iter(self._unauthenticated)))

    def _admit(self, sock: socket.socket) -> Steps:
        session = Session(self._secret, accepts=True)
        yield from session.handshake()
        hello = memoryview(bytearray(_HELLO.size))
        yield from session.receive(hello)
        generation, caller, callee, to_vote = _HELLO.unpack(hello)
        if (generation, callee) != (self._generation, self._rank):
            raise ConnectionError("it has called another rank, which once had this port")
        yield from session.send(_WELCOME)
        self._callers[caller, to_vote] = PeerConnection(sock, session)

    def _advance(self, sock: socket.socket) -> None:
        try:
            if sock in self._unauthenticated and self._unauthenticated[sock].advance():  # it may just have been dropped
                del self._unauthenticated[sock]
        except OSError:  # not one of this job's ranks, or a peer that has died since
            self._drop(sock)

    def _drop(self, sock: socket.socket) -> None:
        self._unauthenticated.pop(sock, None)
        self._sockets = [kept for kept in self._sockets if kept is not sock]
        sock.close()

    def _track(self, sock: socket.socket) -> socket.socket:
        self._sockets.append(sock)
        sock.settimeout(_WAIT_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return sock


class _Admission:
    """Takes the steps of an admission as the bytes come, so that it never waits for them."""

    def __init__(self, sock: socket.socket, steps: Steps) -> None:
        self._socket = sock
        self._steps = steps
        self._wanted = memoryview(b"")

    def advance(self) -> bool:
        """Call it when the socket can be read. Says whether all steps are taken."""
        if self._wanted:
            self._wanted = left_to_fill(self._wanted, self._socket.recv_into(self._wanted))
        while not self._wanted:
            if (step := next(self._steps, None)) is None:
                return True
            if isinstance(step, Send):
                self._socket.sendall(step.data)  # a handshake fits the socket's buffer
            else:
                self._wanted = step.view
        return False


class PeerConnection:
    """To one other rank: frames for votes, or raw state from a donor's buffers to a receiver's."""

    def __init__(self, sock: socket.socket, session: Session) -> None:
        self._socket = sock
        self._session = session

    def send(self, buffers: Sequence[Raw]) -> None:
        with _as_peer_error():
            for buffer in buffers:
                perform(self._socket, self._session.send_state(buffer.data))

    def receive(self, buffers: Sequence[Raw]) -> None:
        with _as_peer_error():
            for buffer in buffers:
                perform(self._socket, self._session.receive_state(buffer.data))

    def send_frame(self, data: bytes) -> None:
        perform(self._socket, self._session.send(_LENGTH.pack(len(data)) + data))

    def receive_frame(self) -> bytes:
        (length,) = _LENGTH.unpack(receive_bytes(self._socket, self._session, _LENGTH.size))
        return receive_bytes(self._socket, self._session, length)


def listen_on(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)


@contextlib.contextmanager
def _as_peer_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerConnectionError(f"the connection to another rank failed: {error}") from None
