"""`rankguard status`, the metrics and the health check, on jobs that run."""

import json
import os
import pty
import socket
import subprocess

import grpc
import psutil
import pytest
from cluster import PORT, controller_of
from grpc_health.v1 import health_pb2, health_pb2_grpc
from launching import RANKGUARD, environment_for, wait_for
from monitoring import ENDLESS_JOB, free_port, status, wait_for_metrics

from rankguard.launcher.controller.address_file import running_jobs
from rankguard.proto import control_pb2 as pb
from rankguard.proto.control_pb2_grpc import ControllerStub
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.tls import Tls
from rankguard.proto.security.token import authorization


def listeners(process):
    return {tuple(c.laddr) for c in process.net_connections() if c.status == psutil.CONN_LISTEN}


def test_a_job_is_seen_through_a_fault_a_stall_a_new_controller_and_its_end(start):
    port = free_port()
    flags = ["--worker_num=3", "--inject=exit:2:5", "--checkpoint_dir=ckpt", "--checkpoint_every=10"]
    run = start(*flags, f"--metrics_port={port}", ENDLESS_JOB)
    wait_for_metrics(port, lambda found: found.get("checkpoint_step"))
    assert ("127.0.0.1", port) in listeners(controller_of(run))

    (run.folder / "hold").touch()
    wait_for_metrics(port, lambda found: found["unusual_ranks awaited"] == 1)
    live = status(run, "logs", "--json", "--stacks")
    assert (live["state"], live["generation"], live["faults"]) == ("training", 1, {"exit": 1})
    assert [(rank["rank"], rank["unusual"]) for rank in live["ranks"]] == [(1, "awaited"), (2, "faulted"), (0, None)]
    assert [(stack["ranks"], stack["place"].split()[1]) for stack in live["stacks"]] == [
        ([1], "stall"),
        ([0, 2], "train"),
    ]
    assert live["step_seconds"] >= 0.02 and 1 / live["step"] < live["loss"] < 1
    assert live["checkpoint"]["step"] == live["step"] // 10 * 10

    controller_of(run).kill()
    found = wait_for_metrics(port, lambda found: found.get("controller_restarts_total"))
    assert (found["faults_total exit"], found["recoveries_total replica"]) == (1, 1)
    assert found["checkpoint_timestamp_seconds"] == pytest.approx(run.events("checkpoint_saved")[-1]["time"], abs=5)

    watch = run.command("status", "logs", "--watch", "--json", "--interval=0.2")
    assert json.loads(watch.stdout.readline())["live"]
    (run.folder / "hold").unlink()
    run.stop()
    ended = json.loads(watch.stdout.readlines()[-1])
    assert (watch.wait(), ended["state"], ended["controller_restarts"]) == (0, "stopped", 1)
    assert ended["step"] == ended["checkpoint"]["step"] == run.events("progress")[-1]["step"]
    assert ended["incidents"] == [live["incidents"][0] | {"time": run.events("fault")[0]["time"]}]
    assert "rankguard: \n" not in run.console and not list(run.folder.glob("logs/.*.address"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--metrics_port={port}"], "--metrics_port): Address already in use"),
        (["--metrics_port=70000"], "--metrics_port=70000 is not a whole number"),
        (["--metrics_addr=127.0.0.1"], "needs --metrics_port"),
    ],
)
def test_metrics_that_cannot_be_served_are_refused_before_a_worker_starts(launch, cluster, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(port=taken.getsockname()[1]) for flag in flags]
        runs = [launch(*flags, "true"), cluster.start_controller("apart", f"{cluster.address}:{PORT}", *flags).wait()]
    for run in runs:
        assert (run.code, run.started()) == (2, []) and cause in run.console


@pytest.mark.long
def test_a_job_goes_on_if_a_new_controller_finds_the_metrics_port_taken(start):
    run = start(f"--metrics_port={(port := free_port())}", ENDLESS_JOB)
    wait_for_metrics(port, lambda found: found.get("step"))
    (agent := (controller := controller_of(run)).parent()).suspend()
    try:
        controller.kill()
        wait_for(lambda: controller.status() == psutil.STATUS_ZOMBIE and controller.num_threads() == 1)
        taken = socket.create_server(("127.0.0.1", port))
    finally:
        agent.resume()
    with taken:
        wait_for(lambda: run.events("controller_restarted"))
    assert "Address already in use; the job goes on" in run.warnings()[-1]
    assert status(run, "logs").startswith("TRAINING")


@pytest.mark.long
def test_a_controller_apart_from_its_first_moment_through_the_loss_of_a_host(cluster):
    port = free_port()
    address = f"{cluster.address}:{PORT}"
    controller = cluster.start_controller("controller", address, f"--metrics-port={port}")
    wait_for_metrics(port, lambda found: found.get("job_state joining"))
    assert status(controller, address).strip() == "JOINING: no host has come"

    cluster.plan(ENDLESS_JOB, flags=[f"--controller={address}"])
    first = cluster.start("first", "--node_rank=0", f"--metrics_port={port}")
    wait_for_metrics(port, lambda found: found["hosts working"] == 1)
    assert "missing: node 1 (2 ranks of 4)" in status(controller, address, "--stacks")
    assert "has no effect; give it to `rankguard controller`" in first.warnings()[0]
    second = cluster.start("second", "--node_rank=1")
    wait_for_metrics(port, lambda found: found.get("step"))
    assert status(controller, address, "--json")["hosts"] == {"working": 2, "spare": 0, "missing": 0}

    cluster.kill(second)
    wait_for_metrics(port, lambda found: found["hosts missing"] and found["ranks ready"] == 2)
    said = status(first, "logs", "--stacks")
    assert said.startswith("WAITING FOR HOST: to take ranks 2, 3") and "ranks 2, 3: not seen" in said
    assert status(second, "logs", "--json")["state"] == "killed"

    watch = first.command("status", address, "--watch", "--timeout=2s")
    assert watch.stdout.readline().startswith("WAITING FOR HOST")
    controller.process.kill()
    assert f"no job answers at {address}" in watch.stdout.read() and watch.wait() == 1
    assert status(first, "logs", code=1).startswith("UNREACHABLE")


@pytest.mark.long
def test_a_job_that_has_no_controller_yet_is_not_taken_for_killed(start):
    run = start("--health_check=while [ ! -e go ]; do sleep 0.01; done", "true")
    wait_for(run.events)
    assert status(run, "logs").startswith("JOINING")
    (run.folder / "go").touch()
    assert status(run.wait(), "logs").startswith("FINISHED")


@pytest.mark.long
def test_a_terminal_is_redrawn_in_place_until_the_job_ends(start):
    run = start(ENDLESS_JOB)
    wait_for(lambda: run.events("progress"))
    ours, theirs = pty.openpty()
    environment = environment_for(run.folder, TERM="xterm", COLUMNS="50", LINES="24")
    watch = subprocess.Popen([*RANKGUARD, "status", run.folder / "logs", "--watch"], stdout=theirs, env=environment)
    shown = bytearray()

    def await_text(text, times):
        wait_for(lambda: shown.extend(os.read(ours, 1 << 16)) or shown.count(text) >= times)

    await_text(b"TRAINING", 2)
    run.stop()
    await_text(b"\x1b[?25h", 1)  # the cursor is back
    assert watch.wait() == 0 and b"\x1b[1A\x1b[2K" in shown and b"STOPPED" in shown.rpartition(b"\x1b[2K")[2]
    os.close(ours)
    os.close(theirs)


def test_the_health_check_needs_no_token_and_a_question_does(start):
    run = start("--no_preload", "sleep", "600")
    (endpoint,) = wait_for(lambda: run.started() and running_jobs(run.folder / "logs"))
    assert len(listeners(controller_of(run))) == 1  # no metrics unless they are asked for
    said = status(run, "logs", code=1, RANKGUARD_TOKEN="another")
    assert said.startswith("UNREACHABLE: the job has another token")
    keys = derive_keys("test-token")
    with Tls().channel(endpoint, "", keys) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        describe = ControllerStub(channel).Describe
        for service in ("", "rankguard.v1.Controller"):
            answer = health.Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
        assert describe(pb.Question(), metadata=[authorization(keys.call_key)]).state == "running"
        with pytest.raises(grpc.RpcError, match="the limit is 10 questions a second"):
            for _ in range(100_000):
                describe(pb.Question(), metadata=[authorization(keys.call_key)])
        changes = health.Watch(health_pb2.HealthCheckRequest())
        assert next(changes).status == answer.SERVING
        run.process.terminate()
        assert next(changes).status == answer.NOT_SERVING
