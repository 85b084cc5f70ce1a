"""Votes and state between ranks, for each way in which they can be spread over hosts."""

import contextlib
import os
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from peer_maps import peer_maps

from rankguard.errors import PeerConnectionError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.session import Session, peer_secret
from rankguard.supervisor.cluster import vote_tree
from rankguard.worker.comm import host_sockets, peers
from rankguard.worker.comm.exchange import UnequalRows
from rankguard.worker.comm.peers import Peers

SECRET = peer_secret(derive_keys("secret").peer, encrypts_state=False)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def make(pool, monkeypatch):
    """`sizes` has the ranks of each host, and `machines` the last byte of each host's address."""
    made = []

    def make_ranks(sizes, machines=None):
        endpoints = []
        for host, size in enumerate(sizes):
            monkeypatch.setenv("GROUP_RANK", str(host))
            address = f"127.0.0.{machines[host] if machines else 1}"
            for _ in range(size):
                made.append(Peers(len(made), address, SECRET))
                endpoints.append(pb.Endpoint(address=address, port=made[-1].port))
        return made, peer_maps(endpoints, sizes)

    yield make_ranks
    for rank in made:
        rank.abort()
    pool.shutdown()
    for rank in made:
        rank.close()


@pytest.fixture
def connect(make, pool):
    def connect_ranks(sizes, machines=None):
        ranks, maps = make(sizes, machines)
        list(pool.map(lambda rank, peer_map: rank.connect(1, peer_map), ranks, maps))
        return ranks

    return connect_ranks


@pytest.fixture
def handshakes(monkeypatch):
    """Counts the calls with TLS."""
    calls = []

    def session(secret, accepts):
        calls.extend([] if accepts else [secret])
        return Session(secret, accepts)

    monkeypatch.setattr(peers, "Session", session)
    return calls


def wait_until_in(function):
    """Returns the innermost frame of a thread that has come there."""
    while True:
        for frame in sys._current_frames().values():
            if frame.f_code.co_name == function:
                return frame
        threading.Event().wait(0.001)


LAYOUTS = [([1], None), ([4], None), ([2, 1, 3], None), ([2, 2, 1, 3, 2, 1, 2], [1, 1, 2, 3, 1, 4, 4])]


@pytest.mark.parametrize(("sizes", "machines"), LAYOUTS)
def test_all_ranks_get_all_bytes_and_only_one_of_each_host_uses_tls(
    connect, pool, handshakes, monkeypatch, sizes, machines
):
    monkeypatch.setattr(vote_tree, "_FAN_OUT", 2)
    ranks = connect(sizes, machines)
    assert len(handshakes) == len(sizes) - 1
    lengths = [0, 1, 120, 65_528, 65_529, 300_000]
    generator = np.random.default_rng(0)
    rounds = [[os.urandom(generator.choice(lengths[: 1 + turn % 6])) for _ in ranks] for turn in range(36)]
    rounds += [[bytes([turn, rank]) for rank in range(len(ranks))] for turn in range(200)]
    results = pool.map(lambda rank: [ranks[rank].share(pieces[rank]) for pieces in rounds], range(len(ranks)))
    assert all(result == rounds for result in results)


def test_equal_votes_take_as_many_bytes_as_one(connect, pool, monkeypatch):
    monkeypatch.setattr(vote_tree, "_FAN_OUT", 2)
    ranks = connect([2] * 7)
    sizes = []
    send_frame = peers.PeerConnection.send_frame
    monkeypatch.setattr(
        peers.PeerConnection, "send_frame", lambda to, data: send_frame(to, data) or sizes.append(len(data))
    )
    assert list(pool.map(lambda rank: rank.exchange([7] * 15), ranks)) == [[[7] * 15] * 14] * 14
    assert sizes == [8 + 15 * 8] * 12  # up and down each of the tree's six edges
    rows = [[int(rank in (0, 5, 6))] for rank in range(14)]
    assert list(pool.map(lambda rank, row: rank.exchange(row), ranks, rows)) == [rows] * 14


def test_unequal_rows_leave_the_ranks_connected(connect, pool):
    ranks = connect([3])
    votes = [pool.submit(rank.exchange, [7] * count) for rank, count in zip(ranks, [1, 1, 2], strict=True)]
    assert all(isinstance(vote.exception(60), UnequalRows) for vote in votes)
    assert [vote.exception().others for vote in votes] == [[2], [2], [0, 1]]
    assert list(pool.map(lambda rank: rank.exchange([-1]), ranks)) == [[[-1]] * 3] * 3


def test_state_needs_tls_only_between_hosts(connect, pool, handshakes):
    ranks = connect([3, 1])
    sent = np.frombuffer(os.urandom(5_000_000), np.uint8)
    for donor, receiver, expected in [(2, 1, 1), (0, 1, 1), (1, 0, 1), (1, 3, 2), (3, 2, 3)]:
        received = np.empty_like(sent)
        sending = pool.submit(lambda donor, to: ranks[donor].sender_to(to).send([sent[:0], sent]), donor, receiver)
        ranks[receiver].receiver_from(donor).receive([received[:0], received])
        sending.result(60)
        assert np.array_equal(sent, received)
        assert len(handshakes) == expected


@pytest.mark.parametrize("waiter", [0, 1])
@pytest.mark.parametrize("end", ["abort", "death"])
def test_a_wait_ends_with_an_abort_or_a_death_and_no_vote_follows(connect, pool, waiter, end):
    ranks = connect([2])
    vote = pool.submit(ranks[waiter].exchange, [1])
    assert wait_until_in("_await_host").f_code.co_filename.endswith("worker/comm/peers.py")  # for the stack probe
    if end == "abort":
        ranks[waiter].abort()
    else:
        ranks[1 - waiter].close()
    assert isinstance(vote.exception(60), PeerConnectionError)
    with pytest.raises(PeerConnectionError):
        ranks[waiter].exchange([1])


def test_an_abort_ends_the_wait_for_a_leader(make, pool):
    ranks, maps = make([2])
    connecting = pool.submit(ranks[1].connect, 1, maps[0])
    wait_until_in("accept")
    ranks[1].abort()
    assert isinstance(connecting.exception(60), PeerConnectionError)


@pytest.mark.parametrize("dead", range(3))
def test_no_vote_passes_without_a_rank_that_died_before_the_group_formed(make, pool, dead):
    ranks, maps = make([3])
    ranks[dead].close()
    living = ranks[:dead] + ranks[dead + 1 :]
    votes = [pool.submit(lambda rank: (rank.connect(1, maps[0]), rank.exchange([1])), rank) for rank in living]
    wait_until_in("_await_host" if dead == 0 else "select")
    for rank in living:
        rank.abort()
    assert all(isinstance(vote.exception(60), PeerConnectionError) for vote in votes)


def test_another_user_is_neither_called_nor_answered(monkeypatch):
    sockets = host_sockets.HostSockets(SECRET, "0")
    with sockets.listen("127.0.0.1", os.getpid()):
        with sockets.call("127.0.0.1", os.getpid()) as sock:
            assert host_sockets.is_same_user(sock)
            other = os.geteuid() + 1
            monkeypatch.setattr(os, "geteuid", lambda: other)
            assert not host_sockets.is_same_user(sock)
        assert sockets.call("127.0.0.1", os.getpid()) is None


def test_a_follower_takes_no_memory_from_another_user(make, pool, monkeypatch):
    ranks, maps = make([2])
    refused = threading.Event()
    monkeypatch.setattr(peers, "is_same_user", lambda _: refused.set())
    ranks[0].connect(1, maps[0])
    connecting = pool.submit(ranks[1].connect, 1, maps[0])
    with pytest.raises(PeerConnectionError):
        ranks[0].exchange([1])
    assert refused.is_set() and not connecting.done()


def test_a_limit_on_file_sizes_and_a_default_timeout_do_no_harm(connect, pool):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        stack.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        socket.setdefaulttimeout(1e-6)
        ranks = connect([4])
    assert list(pool.map(lambda rank: rank.share(bytes(20_000)), ranks)) == [[bytes(20_000)] * 4] * 4


def test_closing_leaves_no_descriptor_and_no_memory(connect):
    before = set(Path("/proc/self/fd").iterdir())
    for rank in connect([3, 2]):
        rank.close()
    assert set(Path("/proc/self/fd").iterdir()) <= before
    assert "rankguard-votes" not in Path("/proc/self/maps").read_text()
