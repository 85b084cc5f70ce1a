"""TLS 1.3 for the connections between ranks and between agents. Both ends show a certificate made from the token.

A `Session` does no I/O. Its methods yield the steps that a socket must take, so one implementation serves blocking
sockets and asyncio, and another thread can shut the socket down at any time.

TLS cannot keep up with a fast network. So unless either end asks for encryption, state goes between its records as it
is, and nothing here keeps it from being read or changed on its way.
"""

import functools
import json
import os
import socket
import ssl
import struct
from collections.abc import Iterator
from typing import NamedTuple

from rankguard.common.syscalls import memfd_create
from rankguard.proto.security.keys import NAME, Identity
from rankguard.proto.sockets import receive_into

_BATCH_BYTES = 256 << 10  # of TLS at a time, which stays in the processor's cache
_PLAINTEXT_BYTES = 4 << 20  # at a time, since a socket's timeout is for a whole sendall
_RECORD = struct.Struct("!3xH")  # a TLS record's header, with the length of what follows
# ALPN names, by which the two ends agree on how state travels.
_ENCRYPTED = "rankguard-encrypted"
_PLAINTEXT = "rankguard-bare"


class Send(NamedTuple):
    data: bytes | memoryview


class Fill(NamedTuple):
    """The session goes on once all of it is filled."""

    view: memoryview


Steps = Iterator[Send | Fill]


def peer_secret(identity: Identity, encrypts_state: bool) -> bytes:
    """All that a session needs, in the form in which a worker gets it."""
    return json.dumps({"identity": vars(identity), "encrypts_state": encrypts_state}).encode()


def asks_for_encryption(secret: bytes) -> bool:
    return bool(json.loads(secret)["encrypts_state"])


class Session:
    """One end of a connection. Its steps raise OSError, and it is of no use after that."""

    def __init__(self, secret: bytes, accepts: bool) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        name = None if accepts else NAME
        self._tls = _context(secret, accepts).wrap_bio(self._incoming, self._outgoing, accepts, name)

    def handshake(self) -> Steps:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLCertVerificationError:
                raise ConnectionError("it does not have this job's token") from None
            except ssl.SSLWantReadError:
                pass
            if self._outgoing.pending:
                yield Send(self._outgoing.read())
            yield from self._read_records(0)
        if self._outgoing.pending:
            yield Send(self._outgoing.read())

    def send(self, data: bytes | memoryview) -> Steps:
        view = memoryview(data)
        for start in range(0, len(view), _BATCH_BYTES):
            self._tls.write(view[start : start + _BATCH_BYTES])
            yield Send(self._outgoing.read())

    def receive(self, view: memoryview) -> Steps:
        while view:
            try:
                count: int | None = self._tls.read(len(view), view)  # type: ignore[assignment]  # given a buffer
            except ssl.SSLWantReadError:
                count = None
            if count is None:
                yield from self._read_records(min(len(view), _BATCH_BYTES))
            elif count:
                view = view[count:]
            else:
                raise ConnectionError("it was closed")

    def send_state(self, view: memoryview) -> Steps:
        if self._encrypts_state():
            yield from self.send(view)
        else:
            for start in range(0, len(view), _PLAINTEXT_BYTES):
                yield Send(view[start : start + _PLAINTEXT_BYTES])

    def receive_state(self, view: memoryview) -> Steps:
        if self._encrypts_state():
            yield from self.receive(view)
        else:
            yield Fill(view)

    def _encrypts_state(self) -> bool:
        return self._tls.selected_alpn_protocol() != _PLAINTEXT

    def _read_records(self, at_least: int) -> Steps:
        """Whole records, with at least `at_least` bytes. It reads no further, since what follows may be plaintext."""
        data = bytearray(max(at_least, _RECORD.size))
        yield Fill(memoryview(data))
        self._incoming.write(data)
        end = 0
        while end + _RECORD.size <= len(data):
            end += _RECORD.size + _RECORD.unpack_from(data, end)[0]
        if end < len(data):  # it ends inside a header
            rest = bytearray(end + _RECORD.size - len(data))
            yield Fill(memoryview(rest))
            self._incoming.write(rest)
            end = len(data) + _RECORD.unpack(data[end:] + rest)[0]
        rest = bytearray(end - len(data))
        yield Fill(memoryview(rest))
        self._incoming.write(rest)


def perform(sock: socket.socket, steps: Steps) -> None:
    for step in steps:
        if isinstance(step, Send):
            sock.sendall(step.data)
        else:
            receive_into(sock, step.view)


def receive_bytes(sock: socket.socket, session: Session, size: int) -> bytes:
    data = bytearray(size)
    perform(sock, session.receive(memoryview(data)))
    return bytes(data)


@functools.cache
def _context(secret: bytes, accepts: bool) -> ssl.SSLContext:
    fields = json.loads(secret)
    identity = Identity(**fields["identity"])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if accepts else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=identity.authority)
    context.set_alpn_protocols([_ENCRYPTED] if fields["encrypts_state"] else [_PLAINTEXT, _ENCRYPTED])
    if accepts:
        context.num_tickets = 0  # no session is ever resumed
    with os.fdopen(memfd_create("rankguard-key"), "w") as file:  # ssl reads a key only from a file
        print(identity.certificate, identity.key, sep="", file=file, flush=True)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
