"""The client of a snapshot server, which serves the saved state on its host and takes in replicas from another.

A connection is a `Session`, so both ends have proved themselves. A request is a header, a key, and for a delivery the
bytes. Each answer opens with a size, which is negative for a refusal.
"""

import contextlib
import socket
import struct

import numpy as np

from rankguard.errors import PeerConnectionError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import family_of
from rankguard.proto.security.session import Session, perform, receive_bytes
from rankguard.state.format.tree import Raw

REQUEST = struct.Struct("<?IQq")  # whether it delivers, bytes of the key, offset, size (negative for all)
SIZE = struct.Struct("<q")
STALL_SECONDS = 30.0
LOCATIONS_AT_ONCE = 64
LINEAGE_KEY = b"lineage"  # for what a host that joins a running job must record in its checkpoints


def rank_file_key(snapshot: int, rank_file: int) -> bytes:
    return b"rank_file %d %d" % (snapshot, rank_file)


def locations_key(generation: int, first: int) -> bytes:
    """For a SavedSnapshot that says where some rank files are, from that one on."""
    return b"locations %d %d" % (generation, first)


def local_state_key(rank: int) -> bytes:
    """For the replica of a rank's local buffers, which its host's buddy keeps."""
    return b"local_state %d" % rank


def copy_header_key(snapshot: int, rank: int) -> bytes:
    """For a rank's `StateCopy` without its tensors, which other hosts need for a final snapshot."""
    return b"copy_header %d %d" % (snapshot, rank)


class SnapshotClient:
    """Blocks, and raises PeerConnectionError. It connects at its first use, and again after a failure."""

    def __init__(self, snapshot_server: pb.Endpoint, secret: bytes, timeout: float = STALL_SECONDS) -> None:
        self.snapshot_server = snapshot_server
        self._secret = secret
        self._timeout = timeout
        self._socket: socket.socket | None = None
        self._session: Session | None = None
        self._aborted = False

    def fetch(self, key: bytes, offset: int = 0, size: int = -1) -> Raw:
        return self._call(REQUEST.pack(False, len(key), offset, size) + key, memoryview(b""))

    def deliver(self, key: bytes, data: memoryview) -> bytes:
        """For rank-local state, it returns the checksums of the segments that the server then holds."""
        return self._call(REQUEST.pack(True, len(key), 0, len(data)) + key, data).tobytes()

    def abort(self) -> None:
        """From any thread. It fails the call that is under way, and all later ones."""
        self._aborted = True
        if sock := self._socket:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        sock = self._socket
        self._socket = None
        self._session = None
        if sock:
            sock.close()

    def _call(self, request: bytes, data: memoryview) -> Raw:
        try:
            sock, session = (self._socket, self._session) if self._socket and self._session else self._connect()
            perform(sock, session.send(request))
            perform(sock, session.send_state(data))
            (size,) = SIZE.unpack(receive_bytes(sock, session, SIZE.size))
            if size < 0:
                raise ConnectionError("it refused")
            answer = np.empty(size, np.uint8)
            perform(sock, session.receive_state(answer.data))
            return answer
        except OSError as error:
            self.close()
            raise PeerConnectionError(
                f"the connection to the agent at {self.snapshot_server.address} failed: {error}"
            ) from None

    def _connect(self) -> tuple[socket.socket, Session]:
        sock = socket.socket(family_of(self.snapshot_server.address))
        self._socket = sock  # from here on, `abort` finds it
        if self._aborted:
            raise ConnectionError("it was given up")
        sock.settimeout(self._timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.connect((self.snapshot_server.address, self.snapshot_server.port))
        session = Session(self._secret, accepts=False)
        perform(sock, session.handshake())
        self._session = session
        return sock, session


class RemoteRankFile:
    """A rank file in another host's memory. Each slice of it is fetched when it is asked for."""

    def __init__(self, snapshot_client: SnapshotClient, key: bytes) -> None:
        self._snapshot_client = snapshot_client
        self._key = key

    def __getitem__(self, span: slice) -> Raw:
        start = span.start or 0
        return self._snapshot_client.fetch(self._key, start, -1 if span.stop is None else span.stop - start)
