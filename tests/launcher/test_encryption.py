"""With no flag but the token, the controller and its callers prove themselves, and nobody else can read the calls."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cluster import PORT
from launching import RANKGUARD, environment_for, wait_for
from relay import Relay

from rankguard.proto import control_pb2 as pb
from rankguard.proto.addresses import CHANNEL_OPTIONS
from rankguard.proto.control_pb2_grpc import ControllerStub
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.tls import Tls

WAITER = """
    import os, pathlib, time
    while not pathlib.Path(os.environ["TEST_OUT"], "go").exists():
        time.sleep(0.01)
"""


def command(folder, *words):
    return subprocess.run([*RANKGUARD, *words], env=environment_for(folder), capture_output=True, text=True)


def test_a_relay_sees_neither_the_token_nor_what_is_said(cluster, script):
    controller = cluster.start_controller("controller", f"{cluster.address}:{PORT}")
    wait_for(lambda: "listens on" in controller.console)
    with contextlib.closing(Relay(cluster.address, PORT)) as relay:
        cluster.plan(script(WAITER, "private_name.py"), flags=[f"--controller=127.0.0.1:{relay.port}"])
        runs = [cluster.start(f"host{node}", f"--node_rank={node}", size=1, total=2) for node in (0, 1)]
        wait_for(runs[1].started)
        assert "private_name.py" in command(cluster.folder, "status", f"127.0.0.1:{relay.port}", "--json").stdout
        assert "resilient function" in command(cluster.folder, "pause", f"127.0.0.1:{relay.port}").stderr
        cluster.release()
        assert [run.wait().code for run in (*runs, controller)] == [0, 0, 0]
    secrets = ["test-token", derive_keys("test-token").call_key, "PRIVATE KEY"]
    assert len(relay.recorded) > 4000
    for text in (*secrets, "Bearer", "private_name", "resilient function", "rankguard.v1", "PRI * HTTP"):
        assert text.encode() not in relay.recorded
    for path in filter(lambda path: path.is_file(), cluster.folder.rglob("*")):
        assert not any(text in path.read_text() for text in secrets)
    assert all(line.startswith("rankguard: ") for line in controller.console.splitlines())


@pytest.mark.parametrize(("has_tls", "cause"), [(True, "another token"), (False, "no rankguard controller")])
def test_a_controller_without_the_token_is_told_nothing(cluster, script, has_tls, cause):
    class Recorder(grpc.GenericRpcHandler):
        def service(self, details):
            calls.append(details)

    calls = []
    endpoint = f"{cluster.address}:{PORT}"
    server = grpc.server(ThreadPoolExecutor(1), [Recorder()])
    if has_tls:
        server.add_secure_port(endpoint, Tls().server_credentials(derive_keys("another")))
    else:
        server.add_insecure_port(endpoint)
    server.start()
    try:
        cluster.plan(script(WAITER))
        run = cluster.start("host", "--node_rank=1").wait()
        stop = command(cluster.folder, "stop", endpoint)
    finally:
        server.stop(None).wait()
    assert run.code == 2 and cause in run.console
    assert stop.returncode == 1 and (cause if has_tls else "no job answers") in stop.stderr
    assert calls == []
    if has_tls:
        assert len(stop.stderr.splitlines()) == 1


def test_a_client_of_ones_own_gets_in_with_the_printed_credentials(cluster):
    controller = cluster.start_controller("controller", endpoint := f"{cluster.address}:{PORT}")
    given = json.loads(command(cluster.folder, "credentials").stdout)
    wait_for(lambda: "listens on" in controller.console)
    tls = grpc.ssl_channel_credentials(given["root_certificate"].encode())
    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", given["server_name"])]
    with grpc.secure_channel(endpoint, tls, options) as channel:
        describe = ControllerStub(channel).Describe
        assert describe(pb.Question(), metadata=[("authorization", given["authorization"])]).state == "joining"
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):  # else a guess would cost no key derivation
            describe(pb.Question(), metadata=[("authorization", "Bearer test-token")])
    with grpc.insecure_channel(endpoint, CHANNEL_OPTIONS) as channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        ControllerStub(channel).Describe(pb.Question(), metadata=[("authorization", given["authorization"])])


def test_the_flag_to_encrypt_state_reaches_the_ranks(cluster, script):
    spy = """
        import pathlib, os, rankguard, torch
        from rankguard.proto.security.session import Session

        def handshake(session, shake=Session.handshake):
            yield from shake(session)
            pathlib.Path(os.environ["TEST_OUT"], f"{os.environ['RANK']}.{session._encrypts_state()}").touch()

        Session.handshake = handshake

        @rankguard.resilient
        def train(job):
            job.protect(model=torch.nn.BatchNorm1d(1))
            for _ in job.steps(1):
                pass

        train()
    """
    cluster.plan(script(spy), flags=["--encrypt_state"])
    runs = [cluster.start(f"host{node}", f"--node_rank={node}", size=1, total=2) for node in (0, 1)]
    assert [run.wait().code for run in runs] == [0, 0], runs[0].console
    assert sorted(found.name for found in cluster.folder.glob("[01].*")) == ["0.True", "1.True"]
