import contextlib
import os
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from peer_maps import peer_maps

from rankguard.errors import PeerConnectionError, UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import FrameBuffer, receive_frame, send_frame
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.session import peer_secret
from rankguard.proto.security.token import load_token
from rankguard.proto.status_page import StatusPage
from rankguard.worker.comm.peers import Peers


def test_frames_survive_being_cut_anywhere():
    messages = [pb.Report(), pb.Report(rank=3, warning=pb.WorkerWarning(text="x" * 300)), pb.Report(rank=1)]
    near, far = socket.socketpair()
    with near, far:
        for message in messages:
            send_frame(near, message)
        data = far.recv(4096)
        frames = FrameBuffer(pb.Report)
    assert [message for byte in data for message in frames.feed(bytes([byte]))] == messages


def test_a_frame_over_the_limit_is_refused_before_it_is_read():
    near, far = socket.socketpair()
    with near, far, pytest.raises(ValueError, match="over the limit"):
        near.sendall(b"\xff\xff\xff\x7f")
        receive_frame(far, pb.Report)


def test_the_page_reports_each_step_once():
    page = StatusPage()
    since = 0
    seen = []
    for step in range(20_000):
        page.record_step(step, 0.1, 2.0)
        if step % 5000 == 4999:
            health, since = page.health(0, since)
            seen += [report.step for report in health.steps]
    assert seen == list(range(20_000))


def test_the_token_file_is_private_and_reads_the_same_however_it_was_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RANKGUARD_TOKEN", raising=False)
    token = load_token()
    path = tmp_path / ".rankguard/token"
    assert len(token) >= 32
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(b"\xef\xbb\xbf" + token.encode() + b" \r\n")
    assert load_token() == token
    path.write_text("")
    with pytest.raises(UsageError, match=str(path)):
        load_token()


def secret(token="secret"):
    return peer_secret(derive_keys(token).peer, encrypts_state=False)


@pytest.fixture
def connect():
    made = []

    def connect_ranks(size, before=lambda endpoints: None):
        made.extend(Peers(rank, "127.0.0.1", secret()) for rank in range(size))
        endpoints = [pb.Endpoint(address="127.0.0.1", port=peers.port) for peers in made]
        before(endpoints)
        list(pool.map(lambda peers: peers.connect(1, peer_maps(endpoints)[0]), made))
        return made, pool

    with ThreadPoolExecutor(80) as pool:
        yield connect_ranks
        for peers in made:
            peers.abort()
            peers.close()


@pytest.mark.parametrize("size", [1, 2, 70])
def test_every_rank_gets_every_vote(connect, size):
    ranks, pool = connect(size)
    for turn in range(3):
        tallies = pool.map(lambda rank, turn=turn: ranks[rank].exchange([rank * 2**50, -turn]), range(size))
        assert list(tallies) == [[[rank * 2**50, -turn] for rank in range(size)]] * size


def test_a_caller_from_another_generation_or_job_is_not_let_in():
    strangers = [Peers(1, "127.0.0.1", secret()), Peers(1, "127.0.0.1", secret("other"))]

    def call(endpoints):
        for generation, peers in enumerate(strangers):
            with pytest.raises(PeerConnectionError), contextlib.closing(peers):
                peers.connect(generation, peer_maps(endpoints)[1])

    host = Peers(0, "127.0.0.1", secret())
    guest = Peers(1, "127.0.0.1", secret())
    endpoints = [pb.Endpoint(address="127.0.0.1", port=peers.port) for peers in (host, guest)]
    with ThreadPoolExecutor(1) as pool, contextlib.closing(host), contextlib.closing(guest):
        pool.submit(host.connect, 1, peer_maps(endpoints)[0])
        vote = pool.submit(host.exchange, [7])
        try:
            call(endpoints)
            guest.connect(1, peer_maps(endpoints)[1])
            assert guest.exchange([8]) == vote.result() == [[7], [8]]
        finally:
            host.abort()


def test_callers_that_say_nothing_hold_up_no_rank(connect):
    with contextlib.ExitStack() as idle:

        def crowd(endpoints):
            for index in range(300):
                sock = idle.enter_context(socket.create_connection((endpoints[0].address, endpoints[0].port)))
                sock.sendall(b"x" * (index % 2))

        ranks, pool = connect(2, crowd)
        assert list(pool.map(lambda rank: ranks[rank].exchange([7]), range(2))) == [[[7], [7]]] * 2


def test_state_moves_and_an_abort_ends_a_wait(connect):
    ranks, pool = connect(3)
    sent = np.frombuffer(os.urandom(5_000_000), np.uint8)
    received = np.empty(5_000_000, np.uint8)
    pool.submit(lambda: ranks[1].sender_to(2).send([sent[:0], sent]))
    ranks[2].receiver_from(1).receive([received])
    assert np.array_equal(sent, received)
    vote = pool.submit(ranks[1].exchange, [1])
    ranks[1].abort()
    assert isinstance(vote.exception(60), PeerConnectionError)
