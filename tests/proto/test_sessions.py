"""Who gets into the connections between ranks and between agents, and what a relay between them sees."""

import asyncio
import contextlib
import os
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography import x509
from peer_maps import peer_maps
from relay import Relay

from rankguard.errors import PeerConnectionError
from rankguard.launcher.snapshots.server import SnapshotServer
from rankguard.launcher.system.background import Changes
from rankguard.proto import control_pb2 as pb
from rankguard.proto.security.keys import Identity, derive_keys
from rankguard.proto.security.session import Session, peer_secret, perform
from rankguard.state.memory.local_replica import join_export, split_export
from rankguard.state.memory.snapshot_client import SnapshotClient, local_state_key
from rankguard.worker.comm.peers import Peers

TOKEN = "the token of this job"
WORDS = b"the weights, 32 bytes at a time."
STATE = WORDS * 100_001


def secret(token=TOKEN, encrypts=False):
    """As another host would derive it."""
    return peer_secret(derive_keys.__wrapped__(token).peer, encrypts)


def impostor():
    """It has another token's key, and would accept the job's hosts."""
    own = derive_keys("another token").peer
    return peer_secret(Identity(derive_keys(TOKEN).peer.authority, own.certificate, own.key), False)


def at(port):
    return pb.Endpoint(address="127.0.0.1", port=port)


def spoil(data):
    """Flips a bit of state, since nothing else comes in such large reads."""
    return data[:-1] + bytes([data[-1] ^ 1]) if len(data) > 8192 else data


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def pool(stack):
    return stack.enter_context(ThreadPoolExecutor(4))


@pytest.fixture
def relay_to(stack):
    return lambda port, **settings: stack.enter_context(contextlib.closing(Relay("127.0.0.1", port, **settings)))


@pytest.fixture
def two_ranks(stack, pool, relay_to):
    def connect(secrets, **settings):
        ranks = [Peers(rank, "127.0.0.1", own) for rank, own in enumerate(secrets)]
        for peers in ranks:
            stack.callback(peers.close)
            stack.callback(peers.abort)
        relay = relay_to(ranks[0].port, **settings)
        endpoints = [at(relay.port), at(ranks[1].port)]
        return ranks, relay, [pool.submit(peers.connect, 1, peer_maps(endpoints)[0]) for peers in ranks]

    return connect


@pytest.fixture
def snapshot_server_with(stack):
    """A real snapshot server, which is the buddy of the agent "neighbour" with rank 0."""

    def start(own):
        async def serve():
            tasks = []
            stop = asyncio.Event()
            context = SimpleNamespace(
                tasks=SimpleNamespace(start=lambda work: tasks.append(asyncio.create_task(work))),
                placement=SimpleNamespace(replicated_host=pb.HostSlot(agent="neighbour", size=1)),
                regions=SimpleNamespace(fits=lambda *_: True),
                changes=Changes(),
            )
            snapshot_server = SnapshotServer(context, own)
            made.extend([snapshot_server, snapshot_server.listen("127.0.0.1")])
            stack.callback(asyncio.get_running_loop().call_soon_threadsafe, stop.set)
            listening.set()
            await stop.wait()

        made = []
        listening = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        stack.callback(thread.join)
        thread.start()
        assert listening.wait(60)
        return made

    return start


def deliver(port, own):
    with contextlib.closing(SnapshotClient(at(port), own)) as snapshot_client:
        exported = memoryview(join_export([STATE]))
        snapshot_client.deliver(pb.BuddyDelivery(agent="neighbour", rank=0).SerializeToString(), exported)
        return bytes(*split_export(snapshot_client.fetch(local_state_key(0)).tobytes()))


def repair(ranks, pool):
    received = np.zeros(len(STATE), np.uint8)
    pool.submit(lambda: ranks[1].sender_to(0).send([np.frombuffer(STATE, np.uint8)]))
    ranks[0].receiver_from(1).receive([received])
    return received.tobytes()


ENCRYPTION = [(False, False), (True, False), (False, True), (True, True)]


@pytest.mark.parametrize("asked", ENCRYPTION)
def test_votes_are_always_encrypted_and_a_repair_if_either_rank_asks(two_ranks, pool, asked):
    ranks, relay, connections = two_ranks([secret(encrypts=encrypts) for encrypts in asked])
    assert [connection.result() for connection in connections] == [None, None]
    shared = b"what job.broadcast() sends" * 10_000
    assert list(pool.map(lambda peers: peers.share(shared), ranks)) == [[shared, shared]] * 2
    assert repair(ranks, pool) == STATE
    assert len(relay.recorded) > len(STATE)
    assert TOKEN.encode() not in relay.recorded and b"job.broadcast" not in relay.recorded
    assert (WORDS not in relay.recorded) == any(asked)


@pytest.mark.parametrize("asked", ENCRYPTION)
def test_state_for_a_buddy_is_encrypted_if_either_agent_asks(snapshot_server_with, relay_to, asked):
    relay = relay_to(snapshot_server_with(secret(encrypts=asked[0]))[1])
    assert deliver(relay.port, secret(encrypts=asked[1])) == STATE
    assert len(relay.recorded) > 2 * len(STATE)
    assert TOKEN.encode() not in relay.recorded and b"local_state" not in relay.recorded
    assert (WORDS not in relay.recorded) == any(asked)


def test_an_encrypted_repair_that_was_changed_on_its_way_is_refused(two_ranks, pool):
    ranks, _, connections = two_ranks([secret(encrypts=True), secret()], change=spoil)
    assert [connection.result() for connection in connections] == [None, None]
    with pytest.raises(PeerConnectionError, match="SSL"):
        repair(ranks, pool)


def test_a_buddy_keeps_no_encrypted_state_that_was_changed_on_its_way(snapshot_server_with, relay_to):
    snapshot_server, port = snapshot_server_with(secret(encrypts=True))
    with pytest.raises(PeerConnectionError):
        deliver(relay_to(port, change=spoil).port, secret())
    assert snapshot_server.local_state_replicas == {}


def test_a_rank_refuses_a_callee_without_the_token(two_ranks):
    _, _, connections = two_ranks([impostor(), secret()])
    with pytest.raises(PeerConnectionError, match="does not have this job's token"):
        connections[1].result()


def test_a_rank_refuses_a_caller_without_the_token(two_ranks):
    _, _, connections = two_ranks([secret(), impostor()])
    assert isinstance(connections[1].exception(), PeerConnectionError)
    assert not connections[0].done()


def test_no_state_goes_to_a_snapshot_server_without_the_token(snapshot_server_with, relay_to):
    relay = relay_to(snapshot_server_with(impostor())[1])
    with pytest.raises(PeerConnectionError, match="does not have this job's token"):
        deliver(relay.port, secret())
    assert WORDS not in relay.recorded


def test_a_snapshot_server_refuses_a_caller_without_the_token(snapshot_server_with):
    snapshot_server, port = snapshot_server_with(secret())
    with pytest.raises(PeerConnectionError):
        deliver(port, impostor())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=derive_keys(TOKEN).peer.authority)
    with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 5), server_hostname="rankguard") as bare:
        assert bare.recv(1) == b""  # it has shown no certificate at all
    assert snapshot_server.local_state_replicas == {}
    assert deliver(port, secret()) == STATE


@pytest.mark.parametrize("encrypts", [False, True])
def test_state_of_any_size_arrives_whole(pool, encrypts):
    edges = [0, 16384, 16384 + 22, 1 << 18, 4 << 20]
    sizes = [edge + beyond for edge in edges for beyond in range(8)] + list(range(16400, 16412))
    sizes += range(3 * 16406 - 5, 3 * 16406 + 10)  # the first read ends in each byte of a record's header
    states = list(map(os.urandom, sizes))
    own = secret(encrypts=encrypts)

    def send(sock):
        session = Session(own, accepts=False)
        perform(sock, session.handshake())
        for state in states:
            perform(sock, session.send_state(memoryview(state)))
            perform(sock, session.send(b"next"))

    near, far = socket.socketpair()
    with near, far:
        pool.submit(send, far)
        session = Session(own, accepts=True)
        perform(near, session.handshake())
        for state in states:
            perform(near, session.receive_state(received := memoryview(bytearray(len(state)))))
            perform(near, session.receive(word := memoryview(bytearray(4))))
            assert (received, word) == (state, b"next")


def test_certificates_hold_whatever_a_hosts_clock_says():
    keys = derive_keys(TOKEN)
    for identity in (keys.controller, keys.peer):
        for certificate in x509.load_pem_x509_certificates((identity.authority + identity.certificate).encode()):
            assert certificate.not_valid_before_utc < datetime.fromtimestamp(0, UTC)
            assert certificate.not_valid_after_utc > datetime.now(UTC) + timedelta(days=365_000)


def test_a_worker_gets_nothing_that_the_controller_or_its_callers_accept():
    keys = derive_keys(TOKEN)
    given = peer_secret(keys.peer, False).decode()
    assert TOKEN not in given and keys.call_key not in given
    authority = x509.load_pem_x509_certificate(keys.controller.authority.encode())
    assert authority.public_key() != x509.load_pem_x509_certificate(keys.peer.authority.encode()).public_key()
    assert keys.call_key not in repr(keys) and "PRIVATE" not in repr(keys)
