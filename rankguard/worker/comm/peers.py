"""Our own connections between the ranks of one generation, for votes and for state.

The ranks of a host vote in shared memory, and send each other what is large through Unix sockets. The first of them,
the host's leader, speaks for them in a tree of TLS connections. A vote through gloo costs many times as much, since it
goes round a ring and through three threads a rank, and a socket can be aborted at once.
"""

import contextlib
import errno
import os
import select
import selectors
import socket
import struct
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import cast

from rankguard.errors import PeerConnectionError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import family_of
from rankguard.proto.security.session import Send, Session, Steps, asks_for_encryption, perform, receive_bytes
from rankguard.proto.sockets import left_to_fill, receive_into
from rankguard.state.format.tree import Raw
from rankguard.state.memory.snapshot_client import SnapshotClient
from rankguard.worker.comm.exchange import UnequalRows
from rankguard.worker.comm.host_memory import DESCRIPTORS, HostMemory, close_all, new_descriptors
from rankguard.worker.comm.host_sockets import HostSockets, is_same_user
from rankguard.worker.comm.runs import Run, by_rank, decode, encode, runs_of

_HELLO = struct.Struct("<III?")  # the generation, the caller's rank, the callee's, and whether it calls to vote
_HOST_HELLO = struct.Struct("<IIII")  # the same three, and the size of the host if its leader calls to vote
_WELCOME = b"\1"
_LENGTH = struct.Struct("<I")
_WAIT_SECONDS = timedelta(days=7).total_seconds()  # the controller finds hangs, and knows who is to blame
_MAX_UNAUTHENTICATED = 256
_SEND_BUFFER_BYTES = 4 << 20  # of a Unix socket, as far as the system allows


class Peers:
    """Binds its listeners at once, so that the port can be reported before the group forms."""

    def __init__(self, rank: int, address: str, secret: bytes) -> None:
        self._rank = rank
        self._secret = secret
        # Several launchers may share a machine. Each counts as a host, and gives its ranks another GROUP_RANK.
        host = os.environ.get("GROUP_RANK")
        self._host_sockets = None if host is None else HostSockets(secret, host)
        self._listener, self._host_listener = self._listen(address)
        self._listener.settimeout(_WAIT_SECONDS)
        self.port: int = self._listener.getsockname()[1]
        self._sockets = [sock for sock in (self._listener, self._host_listener) if sock]
        self._fds: list[int] = []
        self._is_aborted = False
        self._is_sharing = False
        self._callers: dict[tuple[int, bool], PeerConnection] = {}
        self._unauthenticated: dict[socket.socket, _Admission] = {}
        self._map = pb.PeerMap()
        self._world_size = 0
        self._generation = 0
        self._host = range(rank, rank + 1)  # its ranks
        self._memory: HostMemory | None = None
        self._leader: PeerConnection | None = None
        self._followers: list[PeerConnection] = []  # a leader's
        self._poll = select.poll()  # has the sockets of those, which tell of an abort or a death
        self._parent: PeerConnection | None = None
        self._children: list[PeerConnection] = []
        self._snapshot_clients: dict[tuple[str, int], SnapshotClient] = {}
        self._serving: list[threading.Lock] = []  # each is held until its thread has ended
        self._serving_errors: list[Exception] = []

    @property
    def encrypts_state(self) -> bool:
        return asks_for_encryption(self._secret)

    def connect(self, generation: int, peer_map: pb.PeerMap) -> None:
        """A rank that has died may make the others see other hosts. They then wait for it, until they are aborted."""
        self._generation = generation
        self._map = peer_map
        self._world_size = peer_map.world_size
        with _as_peer_error():
            if sock := self._call_on_host(self._rank - 1):
                self._drop(sock)
                while not self._leader:
                    self._accept_on_host()
            else:
                self._lead_host()
                self._join_tree()
            if len(self._host) > 1:
                self._memory = HostMemory(self._fds, self._host.index(self._rank), len(self._host), self._await_host)

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's 64-bit numbers, by rank. All must give equally many."""
        own = array("q", numbers).tobytes()
        runs = self._gather(own)
        if any(len(piece) != len(own) for piece, _ in runs):
            raise UnequalRows([rank for rank, piece in enumerate(by_rank(runs)) if len(piece) != len(own)])
        return by_rank((array("q", piece).tolist(), count) for piece, count in runs)

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, by rank."""
        return by_rank(self._gather(data))

    def sender_to(self, rank: int) -> "PeerConnection":
        if rank not in self._host:
            return self._call(rank, to_vote=False)
        with _as_peer_error():
            if not (sock := self._call_on_host(rank)):
                raise ConnectionError("it was refused")
            sock.sendall(_HOST_HELLO.pack(self._generation, self._rank, rank, 0))
        return PeerConnection(sock)

    def receiver_from(self, rank: int) -> "PeerConnection":
        if rank not in self._host:
            self._answer(rank, to_vote=False)
        with _as_peer_error():
            while (rank, False) not in self._callers:
                self._accept_on_host()
        return self._callers.pop((rank, False))  # it may call again

    def serve(self, connection: "PeerConnection", work: Callable[[], None]) -> None:
        """In a thread, which has the connection to itself."""

        def note(error: Exception) -> None:
            self._serving_errors.append(error)
            connection.shut_down()

        self._serving.append(_start_thread(work, note))

    def run_in_thread(self, work: Callable[[], None]) -> None:
        """Returns only once it has ended, also after a stop order, and raises its error."""
        errors: list[Exception] = []
        with _start_thread(work, errors.append):
            if errors:
                raise errors.pop()

    def check_open(self) -> None:
        """Raises after an abort. These connections are aborted before the group is."""
        if self._is_aborted:
            raise _peer_error("it was closed")

    def await_served(self) -> None:
        self._await_threads()
        if self._serving_errors:
            raise self._serving_errors.pop(0)

    def snapshot_client_to(self, snapshot_server: pb.Endpoint) -> SnapshotClient:
        return self._snapshot_clients.setdefault(
            (snapshot_server.address, snapshot_server.port),
            SnapshotClient(snapshot_server, self._secret, _WAIT_SECONDS),
        )

    def abort(self) -> None:
        """From the monitor thread: wakes the main thread, whichever of these sockets it waits on."""
        self._is_aborted = True
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for snapshot_client in list(self._snapshot_clients.values()):
            snapshot_client.abort()

    def close(self) -> None:
        self._is_aborted = True
        if self._serving:
            self.abort()
            self._await_threads()
        self._serving_errors.clear()  # their frames hold the state
        if self._memory:
            self._memory.close()
        close_all(self._fds)
        while self._sockets:
            self._sockets.pop().close()
        while self._snapshot_clients:
            self._snapshot_clients.popitem()[1].close()

    def _await_threads(self) -> None:
        """On locks, so that the innermost frame is in this file, as `_await_host` says."""
        while self._serving:
            with self._serving[-1]:
                self._serving.pop()

    # Votes

    def _gather(self, data: bytes) -> list[Run]:
        if self._is_aborted or self._is_sharing:  # after a failure, the ranks would count their rounds differently
            raise _peer_error("it was closed")
        self._is_sharing = True
        try:
            runs = list(self._share_on_host(self._memory, data) if self._memory else decode(self._all_gather([data])))
        except OSError as error:
            raise _peer_error(error) from None
        self._is_sharing = False
        return runs

    def _share_on_host(self, memory: HostMemory, data: bytes) -> Iterable[Run]:
        """What does not fit the memory goes through the sockets between the leader and its followers."""
        slots = memory.all_gather(data)
        if len(slots) == self._world_size and None not in slots:
            return runs_of(cast(list[bytes], slots))
        if self._leader:
            if slots[self._host.index(self._rank)] is None:
                self._leader.send_frame(data)
            gathered = memory.all_gather(b"")[0]
            return decode(self._leader.receive_frame() if gathered is None else gathered)
        pieces = [data]
        for follower, slot in zip(self._followers, slots[1:], strict=True):
            pieces.append(follower.receive_frame() if slot is None else slot)
        gathered = self._all_gather(pieces)
        if memory.all_gather(gathered)[0] is None:
            for follower in self._followers:
                follower.send_frame(gathered)
        return decode(gathered)

    def _await_host(self, fd: int) -> None:
        """It is in this file because the launcher's stack probe knows a waiting rank by its innermost frame."""
        self._poll.register(fd, select.POLLIN)
        ready = self._poll.poll(_WAIT_SECONDS * 1000)
        self._poll.unregister(fd)
        if (fd, select.POLLIN) in ready:
            return
        last_look = select.poll()  # poll() may have passed `fd` just before the round ended and a rank closed
        last_look.register(fd, select.POLLIN)
        if not last_look.poll(0):
            raise ConnectionError("it was closed" if ready else "timed out")

    def _all_gather(self, pieces: list[bytes]) -> bytes:
        """From those of this host's ranks, the runs of all. Each child speaks for the ranks that come next."""
        runs = runs_of(pieces)
        for child in self._children:
            runs += decode(child.receive_frame())
        data = encode(runs)
        if self._parent:
            self._parent.send_frame(data)
            data = self._parent.receive_frame()
        for child in self._children:
            child.send_frame(data)
        return data

    # Connections within the host

    def _listen(self, address: str) -> tuple[socket.socket, socket.socket | None]:
        while True:
            listener = listen_on(address)
            if not self._host_sockets:
                return listener, None
            try:
                return listener, self._host_sockets.listen(address, listener.getsockname()[1])
            except OSError as error:
                listener.close()
                if error.errno != errno.EADDRINUSE:  # a forked child may keep the name of a port that is free again
                    raise

    def _lead_host(self) -> None:
        """The ranks of a host are consecutive."""
        sockets: list[socket.socket] = []
        while sock := self._call_on_host(self._rank + len(sockets) + 1):
            sockets.append(sock)
        self._host = range(self._rank, self._rank + len(sockets) + 1)
        if sockets:
            self._fds = new_descriptors(len(self._host))
        for rank, sock in zip(self._host[1:], sockets, strict=True):
            socket.send_fds(sock, [_HOST_HELLO.pack(self._generation, self._rank, rank, len(self._host))], self._fds)
            self._poll.register(sock, select.POLLRDHUP)
            self._followers.append(PeerConnection(sock))

    def _call_on_host(self, rank: int) -> socket.socket | None:
        if not (self._host_sockets and 0 <= rank - self._map.first_rank < self._map.size):
            return None
        endpoint = self._map.endpoints[rank]
        sock = self._host_sockets.call(endpoint.address, endpoint.port)
        return self._track(sock) if sock else None

    def _accept_on_host(self) -> None:
        assert self._host_listener
        sock = self._track(self._host_listener.accept()[0])
        hello = b""
        fds: list[int] = []
        if is_same_user(sock):
            hello, fds, _, _ = socket.recv_fds(sock, _HOST_HELLO.size, DESCRIPTORS)
        for fd in fds:
            os.set_inheritable(fd, False)
        # The next rank calls only to see whether this one is on its host, and says nothing.
        generation, caller, callee, size = _HOST_HELLO.unpack(hello) if len(hello) == _HOST_HELLO.size else (-1,) * 4
        if (generation, callee) != (self._generation, self._rank):
            close_all(fds)
            self._drop(sock)
        elif size:
            self._fds = fds
            if len(fds) < DESCRIPTORS:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            self._host = range(caller, caller + size)
            self._poll.register(sock, select.POLLRDHUP)
            self._leader = PeerConnection(sock)
        else:
            self._callers[caller, False] = PeerConnection(sock)

    # Connections between hosts

    def _join_tree(self) -> None:
        """Ranks of one launcher that could not reach its first on the host become children of that."""
        place = self._map
        if self._rank != place.first_rank:
            self._parent = self._call(place.first_rank, to_vote=True)
            self._parent.send_frame(_LENGTH.pack(len(self._host)))
            return
        if place.HasField("parent"):
            self._parent = self._call(place.parent, to_vote=True)
        leader = self._host.stop
        while leader < place.first_rank + place.size:
            self._children.append(self._answer(leader, to_vote=True))
            leader += _LENGTH.unpack(self._children[-1].receive_frame())[0]
        for leader in place.children:
            self._children.append(self._answer(leader, to_vote=True))

    def _call(self, rank: int, to_vote: bool) -> "PeerConnection":
        endpoint = self._map.endpoints[rank]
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
        if self._is_aborted:  # abort() may have missed this one
            raise ConnectionError("it was closed")
        sock.settimeout(_WAIT_SECONDS)
        if sock.family == socket.AF_UNIX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        else:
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

    def __init__(self, sock: socket.socket, session: Session | None = None) -> None:
        """A connection within a host needs no session."""
        self._socket = sock
        self._session = session

    def send(self, buffers: Iterable[Raw]) -> None:
        with _as_peer_error():
            for buffer in buffers:
                if self._session:
                    perform(self._socket, self._session.send_state(buffer.data))
                elif len(buffer):  # the receiver may have all that it wants, and be gone
                    self._socket.sendall(buffer.data)

    def receive(self, buffers: Sequence[Raw]) -> None:
        with _as_peer_error():
            for buffer in buffers:
                if self._session:
                    perform(self._socket, self._session.receive_state(buffer.data))
                else:
                    receive_into(self._socket, buffer.data)

    def send_message(self, data: bytes) -> None:
        with _as_peer_error():
            self.send_frame(data)

    def receive_message(self) -> bytes:
        with _as_peer_error():
            return self.receive_frame()

    def shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send_frame(self, data: bytes) -> None:
        frame = _LENGTH.pack(len(data)) + data
        if self._session:
            perform(self._socket, self._session.send(frame))
        else:
            self._socket.sendall(frame)

    def receive_frame(self) -> bytes:
        (length,) = _LENGTH.unpack(self._receive_bytes(_LENGTH.size))
        return self._receive_bytes(length)

    def _receive_bytes(self, size: int) -> bytes:
        if self._session:
            return receive_bytes(self._socket, self._session, size)
        data = bytearray(size)
        receive_into(self._socket, memoryview(data))
        return bytes(data)


def listen_on(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)


def _start_thread(work: Callable[[], None], on_error: Callable[[Exception], None]) -> threading.Lock:
    """The lock is held until the work has ended."""
    done = threading.Lock()
    done.acquire()

    def run() -> None:
        try:
            work()
        except Exception as error:
            on_error(error)
        finally:
            done.release()

    threading.Thread(target=run, name="rankguard-transfer", daemon=True).start()
    return done


def _peer_error(reason: object) -> PeerConnectionError:
    return PeerConnectionError(f"the connection to another rank failed: {reason}")


@contextlib.contextmanager
def _as_peer_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _peer_error(error) from None
