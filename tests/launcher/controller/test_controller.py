"""The controller's process, and jobs side by side."""

import grpc
import psutil
import pytest
from cluster import controller_of
from launching import alive, wait_for

from rankguard.proto import control_pb2 as pb
from rankguard.proto import control_pb2_grpc
from rankguard.proto.security.keys import derive_keys
from rankguard.proto.security.tls import Tls

WAITER = """
    import os, pathlib, subprocess, sys, time
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path(f"up_{os.environ['RANK']}").touch()
    while not os.path.exists("go"):
        time.sleep(0.01)
"""


@pytest.fixture
def waiting_job(start, script):
    def start_waiting(*flags):
        run = start("--worker_num=2", "--no_preload", *flags, script(WAITER))
        wait_for(lambda: len(list(run.folder.glob("up_*"))) == 2)
        return run, psutil.Process(run.process.pid).children(recursive=True)

    return start_waiting


def test_two_jobs_do_not_collide_and_leave_no_process(waiting_job):
    jobs = [waiting_job(), waiting_job()]
    for run, processes in jobs:
        (run.folder / "go").touch()
        run.wait().assert_finished()
        assert len(processes) >= 5
        assert alive(processes) == []


@pytest.mark.parametrize("action", ["kill", pytest.param("suspend", marks=pytest.mark.long)])
def test_a_dead_or_frozen_controller_is_replaced(waiting_job, action):
    run, processes = waiting_job()
    getattr(controller_of(run), action)()
    wait_for(lambda: run.events("controller_restarted"))
    (run.folder / "go").touch()
    assert run.wait().assert_finished().started() == [0, 1]
    assert alive(processes) == []


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer wrong")]])
def test_the_controller_binds_loopback_and_refuses_a_call_without_the_token(waiting_job, metadata):
    run, processes = waiting_job("--master_addr=0.0.0.0")
    controller = next(process for process in processes if "rankguard.supervisor" in process.cmdline())
    (address,) = [c.laddr for c in controller.net_connections() if c.status == psutil.CONN_LISTEN]
    assert address.ip.endswith("127.0.0.1")
    assert "test-token" not in " ".join(controller.cmdline())
    messages = [pb.AgentMessage(hello=pb.Hello(agent="stranger")), pb.AgentMessage(signalled=pb.Signalled(signal=15))]
    channel = Tls().channel(f"127.0.0.1:{address.port}", "127.0.0.1", derive_keys("test-token"))
    with channel, pytest.raises(grpc.RpcError) as caught:
        next(control_pb2_grpc.ControllerStub(channel).Attach(iter(messages), metadata=metadata, timeout=60))
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    (run.folder / "go").touch()
    run.wait().assert_finished()
