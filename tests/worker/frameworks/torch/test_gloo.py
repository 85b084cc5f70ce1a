"""The waits that cutting gloo's sockets does not end, and that GlooStopper does.

Two ranks live in this process, each with a group of its own, so that the test can hold one of them still.
"""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from launching import wait_for

from rankguard.worker.comm.gloo_abort import GlooStopper
from rankguard.worker.frameworks.torch import private
from rankguard.worker.system import native

TIMEOUT = timedelta(seconds=200)
SO_MAX_PACING_RATE = 47


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture
def groups(pool):
    store = dist.HashStore()
    return list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2, TIMEOUT), range(2)))


def gloo_sockets(kind):
    with native.Memory() as memory:
        polled = native.polled_descriptors()
        return [(fd, inode) for fd, inode, handler in polled if private.gloo_kind(memory, handler) == kind]


def sweep_until(done, forming=False):
    stopper = GlooStopper(private, world_size=2)
    wait_for(lambda: stopper.sweep(forming) or done(), seconds=60)


def test_a_collective_fails_and_other_sockets_live(pool, groups):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
        waiting = pool.submit(groups[0].allreduce([torch.ones(4)]).wait)
        groups[0].abort()  # does nothing
        assert len(gloo_sockets("pair")) == 2
        sweep_until(waiting.done)
        assert "Connection closed by peer" in str(waiting.exception())
        near.sendall(b"x")
        with server.accept()[0] as far:
            assert far.recv(1) == b"x"


def test_a_receive_from_any_rank_ends(pool, groups):
    waiting = pool.submit(groups[0].recv_anysource([torch.ones(4)], 0).wait)
    sweep_until(waiting.done)
    assert waiting.result() is False  # aborted, not failed: the cut did not reach it


def test_a_message_that_is_half_sent_and_half_received_ends(pool, groups):
    sent = torch.ones(1 << 28, dtype=torch.uint8)
    received = torch.zeros(1 << 28, dtype=torch.uint8)
    for fd, inode in gloo_sockets("pair"):  # 1 MB/s, so that the message cannot finish
        native.on_socket(
            fd, inode, lambda sock: sock.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, struct.pack("I", 10**6))
        )
    waiting = [pool.submit(groups[1].recv([received], 0, 0).wait), pool.submit(groups[0].send([sent], 1, 0).wait)]
    wait_for(lambda: received[0] == 1)
    sweep_until(lambda: all(wait.done() for wait in waiting))
    assert received[-1] == 0
    assert False in [wait.result() for wait in waiting if not wait.exception()]


@pytest.mark.parametrize("attempt", range(6))  # which side calls and which listens depends on their ports
def test_waiting_for_a_peer_that_died_after_publishing_its_address_ends(pool, attempt):
    store = dist.HashStore()
    with pytest.raises(RuntimeError):
        store.set_timeout(timedelta(milliseconds=1))
        dist.ProcessGroupGloo(store, 1, 2, timedelta(milliseconds=50))
    forming = pool.submit(dist.ProcessGroupGloo, store, 0, 2, TIMEOUT)
    sweep_until(forming.done, forming=True)
    if not forming.exception():
        with pytest.raises(RuntimeError):
            forming.result().barrier().wait()
