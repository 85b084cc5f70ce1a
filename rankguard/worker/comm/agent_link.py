"""The worker's end of the socket to its agent. No gRPC runs in a worker, because workers fork loaders."""

import os
import select
import socket
import threading
from typing import Any

from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import receive_frame, send_frame
from rankguard.proto.status_page import StatusPage


class AgentLink:
    def __init__(self, fd: int, page: StatusPage) -> None:
        self._socket = socket.socket(fileno=os.dup(fd))
        self._socket.setblocking(True)  # whatever default timeout the script has set
        self._page = page
        self._closed = False
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, **fields: Any) -> None:
        with self._sending:
            send_frame(self._socket, pb.Report(**{"generation": self._page.generation, **fields}))

    def receive(self, timeout: float) -> pb.Order | None:
        if not self._poll.poll(timeout * 1000):
            return None
        try:
            return receive_frame(self._socket, pb.Order)[0]
        except ConnectionError:
            if not self._closed:
                os._exit(1)  # the agent is gone, and no process outlives its launcher
            return None

    def close(self) -> None:
        """Takes no more orders, and wakes the thread that waits for one."""
        self._closed = True
        self._socket.shutdown(socket.SHUT_RD)
