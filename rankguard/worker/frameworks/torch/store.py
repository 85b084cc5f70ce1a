"""A generation's store: hosting it, connecting to it, and cutting that connection."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from rankguard.worker.frameworks.interface import GroupRendezvous
from rankguard.worker.system import native

_CONNECT_TIMEOUT = timedelta(seconds=5)


def open_store(rendezvous: GroupRendezvous, timeout: timedelta) -> dist.Store:
    address = rendezvous.address
    port = rendezvous.port
    listener = rendezvous.listener
    if listener:
        listener.setblocking(False)
        # Without a bound socket it would listen on all interfaces.
        return dist.TCPStore(
            address, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    tries_left = int(timeout / _CONNECT_TIMEOUT)
    while True:
        # torch calls a dead host again and again until its timeout, and nothing interrupts that. So another
        # thread does the calling, and a stop leaves it behind for the few seconds that it has left.
        caller = ThreadPoolExecutor(1, "rankguard-store")
        call = caller.submit(dist.TCPStore, address, port, timeout=_CONNECT_TIMEOUT)
        caller.shutdown(wait=False)
        tries_left -= 1
        if not (tries_left and isinstance(call.exception(), dist.DistError)):
            store = call.result()
            store.set_timeout(timeout)
            return store


def cut_store(rendezvous: GroupRendezvous) -> None:
    """Fails every wait on the store."""

    def cut_if_client(sock: socket.socket) -> None:
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            address, port, *_ = sock.getpeername()
            if (address.removeprefix("::ffff:"), port) == (rendezvous.address, rendezvous.port):
                sock.shutdown(socket.SHUT_RDWR)

    for fd, inode in native.sockets():
        native.on_socket(fd, inode, cut_if_client)
