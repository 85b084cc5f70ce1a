"""Hosts finding each other, and who may not join. These scripts need no torch."""

import json
import signal
import socket
import subprocess

import grpc
import pytest
from cluster import PORT, controller_of
from launching import wait_for

from rankguard.proto import control_pb2 as pb
from rankguard.proto import control_pb2_grpc
from rankguard.proto.addresses import CHANNEL_OPTIONS
from rankguard.proto.constants import MAX_MESSAGE_BYTES, PROTOCOL
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.tls import Tls
from rankguard.proto.security.token import authorization

long = pytest.mark.long
REPORTER = """
    import json, os, pathlib, time
    out = pathlib.Path(os.environ["TEST_OUT"])
    (out / f"up_{os.environ['RANK']}").touch()
    while os.environ.get("WAIT") and not (out / "go").exists():
        time.sleep(0.01)
    (out / f"result_seen_{os.environ['RANK']}.json").write_text(json.dumps(dict(os.environ)))
"""


@pytest.fixture
def hosts(cluster, script):
    cluster.plan(script(REPORTER))
    return cluster


def seen(hosts, runs, *names):
    return [tuple(variables[name] for name in names) for variables in hosts.results(*runs, name="seen")]


def test_unequal_hosts_come_in_any_order(hosts):
    last = hosts.start("last", "--node_rank=2", size=1, total=6)
    assert "waiting for the controller" in wait_for(lambda: last.events("waiting"))[0]["message"]
    runs = [last, hosts.start("any", size=3, total=6), hosts.start("first", "--node_rank=0", size=2, total=6)]
    places = seen(hosts, runs, "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert ["".join(place) for place in places] == ["002", "012", "103", "113", "123", "201"]
    assert len(set(seen(hosts, runs, "MASTER_ADDR", "MASTER_PORT", "GROUP_WORLD_SIZE", "TORCHELASTIC_RUN_ID"))) == 1
    assert [path.name for path in last.folder.glob("logs/worker*")] == ["worker_5.log"]


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_torchruns_flags_and_one_log_folder(hosts, backend):
    flags = [
        "--nnodes=2",
        "--nproc-per-node=2",
        f"--rdzv-backend={backend}",
        f"--rdzv-endpoint={hosts.address}",
        "--rdzv-id=7",
    ]
    runs = [hosts.start(f"host{n}", *flags, f"--node-rank={n}", "--log-dir=../logs", total=None) for n in (1, 0)]
    assert seen(hosts, runs, "RANK", "TORCHELASTIC_RUN_ID") == [(str(rank), "7") for rank in range(4)]
    events = [json.loads(line)["event"] for line in (hosts.folder / "logs/events.jsonl").read_text().splitlines()]
    assert (events.count("worker_started"), events.count("job_ended")) == (4, 1)


def test_a_contradiction_is_refused_at_once_and_the_job_goes_on(hosts):
    first = hosts.start("first", "--node_rank=0", total=6)
    second = hosts.start("second", "--node_rank=1", total=6)
    wait_for(lambda: any("node 1) with" in event["message"] for event in first.events("waiting")))
    wrong = {
        "counts 8 ranks in the job": hosts.start("total", "--node_rank=2", total=8),
        "has --node_rank=1 already": hosts.start("twin", "--node_rank=1", total=6),
        "set RANKGUARD_TOKEN to the same secret": hosts.start("token", total=6, RANKGUARD_TOKEN="other-secret"),
        "failed its --health_check, which exited with code 3: no GPU": hosts.start(
            "ill", "--health_check=echo no GPU; exit 3", total=6
        ),
    }
    for words, run in wrong.items():
        assert run.wait().code == (1 if "health" in words else 2) and words in run.console
    assert len(seen(hosts, [first, second, hosts.start("third", "--health_check=true", total=6)], "RANK")) == 6
    for path in hosts.folder.rglob("*"):
        assert not (path.is_file() and any(token in path.read_text() for token in ("test-token", "other-secret")))


def test_the_deadline_lists_who_came_and_who_is_missing(hosts):
    hosts.flags = ["--cluster_time_out=6"]
    for run in [hosts.start(f"host{node}", f"--node_rank={node}", total=8) for node in (0, 2)]:
        assert run.wait().code == 1
        assert "node 0) with 2" in run.verdict and "node 2) with 2; missing: node 1, 3" in run.verdict


@pytest.mark.parametrize("node", [0, 1])
def test_a_launcher_that_is_interrupted_may_come_again(hosts, node):
    runs = [hosts.start(f"host{n}", f"--node_rank={n}", total=6) for n in (0, 1)]
    wait_for(lambda: any("node 1) with" in event["message"] for event in runs[0].events("waiting")))
    runs[node].process.send_signal(signal.SIGINT)
    assert runs[node].wait().code == 130
    runs.append(hosts.start("host2", "--node_rank=2", total=6))
    runs[node] = hosts.start("again", f"--node_rank={node}", total=6)
    assert len(seen(hosts, runs, "RANK")) == 6


def test_a_taken_port_is_named(hosts):
    with socket.create_server((hosts.address, PORT)):
        run = hosts.start("first", "--node_rank=0").wait()
    assert run.code == 2 and f"{hosts.address}:{PORT}" in run.console and "--master_port" in run.console


def test_a_script_without_the_api_starts_over_on_a_spare(hosts):
    hosts.flags = ["--spares=1", "--max_restarts=1", "--health_check=echo >> checks"]
    hosts.variables = {"WAIT": "1"}
    first, second = hosts.start_in_order("first", "second")
    wait_for(lambda: len(list(hosts.folder.glob("up_*"))) == 4)
    spare = hosts.start("spare")
    wait_for(lambda: first.events("spare_joined"))
    hosts.kill(second)
    wait_for(lambda: len(first.started()) == 8)
    hosts.release()
    assert seen(hosts, [first, spare], "TORCHELASTIC_RESTART_COUNT") == [("1",)] * 4
    assert first.blamed() == [("host", 2)] and (spare.folder / "checks").read_text() == "\n\n"


def test_an_unhealthy_first_host_runs_the_controller_for_the_others(hosts):
    hosts.flags = ["--spares=1"]
    unfit = hosts.start("first", "--node_rank=0", "--health_check=false")
    wait_for(lambda: "so it stays until the job ends" in unfit.console)
    assert len(seen(hosts, [hosts.start("second", "--node_rank=1"), hosts.start("spare")], "RANK")) == 4
    assert unfit.wait().code == 1 and not unfit.started()


def test_an_unhealthy_first_host_does_not_wait_for_ever_for_the_others(hosts):
    run = hosts.start("first", "--node_rank=0", "--spares=1", "--health_check=false", "--cluster_time_out=2").wait()
    assert run.code == 1 and "failed its --health_check" in run.console


def test_tls(hosts):
    def certificate(name):
        files = hosts.folder / f"{name}.pem", hosts.folder / f"{name}.key"
        request = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}".split()
        names = ["-addext", f"subjectAltName=IP:{hosts.address}"]
        subprocess.run([*request, *names, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
        return files

    (cert, key) = certificate("ours")
    (other, _) = certificate("other")
    hosts.variables = {"WAIT": "1"}
    first = hosts.start("first", "--node_rank=0", f"--tls_cert={cert}", f"--tls_key={key}")
    wait_for(lambda: first.events("waiting"))
    for run in (hosts.start("plain", "--node_rank=1"), hosts.start("misled", "--node_rank=1", f"--tls_ca={other}")):
        assert run.wait().code == 2 and "--tls" in run.console
    foreign = hosts.start("foreign", "--node_rank=1", f"--tls_ca={cert}", RANKGUARD_TOKEN="other")
    assert foreign.wait().code == 2 and "another token" in foreign.console
    second = hosts.start("second", "--node_rank=1", f"--tls_ca={cert}")
    wait_for(second.started)
    endpoint = f"{hosts.address}:{PORT}"
    assert "needs --tls_ca" in second.command("pause", endpoint).communicate()[0]
    with grpc.secure_channel(endpoint, grpc.ssl_channel_credentials(cert.read_bytes()), CHANNEL_OPTIONS) as channel:
        describe = control_pb2_grpc.ControllerStub(channel).Describe
        assert describe(pb.Question(), metadata=[authorization("test-token")]).job.world_size == 4
    assert "has not called a resilient function" in second.command("pause", "logs").communicate()[0]
    hosts.release()
    assert len(seen(hosts, [first, second], "RANK")) == 4


def test_what_a_caller_gets_from_the_controller(hosts):
    first = hosts.start("first", "--node_rank=0")
    wait_for(lambda: first.events("waiting"))
    assert "test-token" not in " ".join(controller_of(first).cmdline())
    keys = derive_keys("test-token")
    ours = [authorization(keys.call_key)]
    with Tls().channel(f"{hosts.address}:{PORT}", hosts.address, keys) as channel:
        stub = control_pb2_grpc.ControllerStub(channel)

        def failure(call):
            with pytest.raises(grpc.RpcError) as caught:
                call()
            return caught.value.code().name, caught.value.details()

        def refusal(*messages):
            def kept_open():
                yield from messages
                wait_for(lambda: orders)

            orders = []
            orders.extend(o for o in stub.Attach(kept_open(), metadata=ours, timeout=100) if o.HasField("refusal"))
            return orders[0].refusal.reason

        before = first.events()
        for metadata in ([], [authorization("wrong")]):
            told = ("UNAUTHENTICATED", "the token is missing or wrong")
            assert failure(lambda m=metadata: stub.Operate(pb.Command(verb="stop"), metadata=m)) == told
            assert failure(lambda m=metadata: next(stub.Attach(iter([pb.AgentMessage(hello={})]), metadata=m))) == told
        huge = pb.Command(verb="x" * MAX_MESSAGE_BYTES)
        assert failure(lambda: stub.Operate(huge, metadata=ours))[0] == "RESOURCE_EXHAUSTED"
        flood = lambda: [stub.Operate(pb.Command(verb="save"), metadata=ours) for _ in range(100_000)]  # noqa: E731
        assert failure(flood) == ("RESOURCE_EXHAUSTED", "the limit is 20 commands a second")
        assert first.events() == before
        future = pb.AgentMessage(hello=pb.Hello(agent="future", protocol=PROTOCOL + 1, version="7.1"))
        assert f"its rankguard 7.1 speaks protocol {PROTOCOL + 1}" in refusal(future)
    assert len(seen(hosts, [first, hosts.start("second")], "RANK")) == 4


@long
def test_a_plain_torch_script_forms_its_group_across_hosts_and_restarts(cluster, script):
    source = """
        import json, os, sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank()))
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 3:
            raise KeyError("label")
        dist.barrier()
        open(f"{os.environ['TEST_OUT']}/result_sum_{dist.get_rank()}.json", "w").write(json.dumps(total.item()))
        dist.destroy_process_group()
    """
    cluster.plan(script(source), flags=["--max_restarts=1"])
    runs = cluster.start_in_order("first", "second")
    assert cluster.results(*runs, name="sum") == [6] * 4
    assert runs[0].blamed() == [("user", 3)]
