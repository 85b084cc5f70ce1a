"""Passes TCP connections on, over loopback, and records what crosses."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, address, port, change=lambda data: data):
        """`change` may alter what the caller sends."""
        self._target = (address, port)
        self._change = change
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._recordings = []
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def recorded(self):
        return b"".join(bytes(recording) for recording in self._recordings)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._listener.accept()[0]], daemon=True).start()

    def _connect(self, caller):
        with contextlib.suppress(OSError), caller, socket.create_connection(self._target) as callee:
            back = threading.Thread(target=self._copy, args=[callee, caller, lambda data: data], daemon=True)
            back.start()
            self._copy(caller, callee, self._change)
            back.join()

    def _copy(self, source, sink, change):
        self._recordings.append(recording := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                recording += data
                sink.sendall(change(data))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
