"""The Unix sockets by which the ranks of one host find each other. Their names are abstract, so they leave no file."""

import hashlib
import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # process, user and group


class HostSockets:
    """A rank's name follows from its TCP endpoint. Only the ranks of the same job and host can work it out."""

    def __init__(self, secret: bytes, host: str) -> None:
        self._key = hashlib.blake2b(secret + f" {host} {os.geteuid()}".encode()).digest()

    def listen(self, address: str, port: int) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.settimeout(None)  # only a blocking accept() fails once the socket is shut down
            listener.bind(self._name(address, port))
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            raise
        return listener

    def call(self, address: str, port: int) -> socket.socket | None:
        """None unless a living rank of this host has that endpoint. It does not wait for that rank to accept."""
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            sock.connect(self._name(address, port))
        except OSError as error:
            sock.close()
            if isinstance(error, ConnectionRefusedError):
                return None
            raise
        if is_same_user(sock):
            return sock
        sock.close()
        return None

    def _name(self, address: str, port: int) -> str:
        return "\0rankguard-" + hashlib.blake2b(f"{address} {port}".encode(), key=self._key, digest_size=16).hexdigest()


def is_same_user(sock: socket.socket) -> bool:
    """An abstract name has no permissions, so each end asks the kernel who the other is."""
    _, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())
