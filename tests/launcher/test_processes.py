"""The launcher with scripts that do not use the API."""

import json
import os
import signal
import socket

import grpc
import psutil
import pytest
from launching import wait_for

from rankguard.proto import control_pb2 as pb
from rankguard.proto import control_pb2_grpc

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


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


@pytest.mark.parametrize("flag", ["--no_preload", "--preload=helper"])
def test_a_worker_sees_what_python_would_show_it(launch, script, flag):
    script("import os; PID = os.getpid()", "helper.py")
    path = script("""
        import atexit, json, os, random, sys
        import helper, numpy
        torch = sys.modules.get("torch")
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS", "RANKGUARD_TOKEN")
        atexit.register(lambda: print(json.dumps({
            "view": [__name__, sys.modules["__main__"].__file__, sys.argv[1:], sys.path[0]],
            "variables": [os.environ.get(name) for name in names],
            "preloaded": helper.PID != os.getpid(),
            "draws": [random.random(), numpy.random.rand(), torch and torch.initial_seed()],
        })))
    """)
    run = launch("--worker_num=2", flag, path, "--worker_num", "a b", "--", "-h").assert_finished()
    reports = [json.loads((run.folder / f"logs/worker_{rank}.log").read_text()) for rank in range(2)]
    for rank, report in enumerate(reports):
        assert report["view"] == ["__main__", str(path), ["--worker_num", "a b", "--", "-h"], str(path.parent)]
        assert report["variables"] == [str(rank), str(rank), "2", os.environ.get("OMP_NUM_THREADS", "1"), None]
        assert report["preloaded"] == (flag != "--no_preload")
    assert all(ours != theirs for ours, theirs in zip(*(report["draws"] for report in reports), strict=True) if ours)
    assert run.console.count('"view"') == 2


def test_a_module_that_cannot_be_preloaded(launch, script):
    run = launch("--preload=no_such_module", script("pass"))
    assert run.code == 2
    assert "cannot preload no_such_module" in run.console.splitlines()[-1]


def test_a_script_saved_on_windows_runs(launch, tmp_path):
    (path := tmp_path / "my script.py").write_bytes("\ufeffprint(ascii('é'))\r\n".encode())
    assert "'\\xe9'" in launch("--no_preload", path).assert_finished().console


def test_a_rank_that_dies_at_the_start_is_named_with_its_error_and_log(launch, script):
    path = script("""
        import os, time
        if os.environ["RANK"] == "1":
            raise RuntimeError("aclrtSetDevice failed, ret[507033] \\x1b[2J")
        time.sleep(600)
    """)
    run = launch("--worker_num=3", "--no_preload", path)
    assert (run.code, run.blamed()) == (1, [("device", 1)])
    *_, culprit, cause, _, log = run.console.splitlines()
    assert f"rank 1 on {socket.gethostname()}" in culprit
    assert cause.endswith("RuntimeError: aclrtSetDevice failed, ret[507033] \\x1b[2J")
    assert log.endswith(str(run.folder / "logs/worker_1.log"))
    assert "bootstrap" not in run.console
    assert cause in (run.folder / "logs/scheduler.log").read_text()


def test_a_plain_ddp_script_is_restarted_whole(launch, script):
    path = script("""
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if (os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank()) == ("0", 1):
            os.kill(os.getpid(), 9)
        dist.all_reduce(total := torch.ones(1))
        print("sum", total.item())
        dist.destroy_process_group()
    """)
    run = launch("--worker_num=3", "--max_restarts=1", path).assert_finished()
    assert (run.blamed(), sorted(run.started())) == ([("exit", 1)], [0, 0, 1, 1, 2, 2])
    assert run.console.count("sum 3.0") == 3


def test_two_jobs_do_not_collide_and_leave_no_process(waiting_job):
    jobs = [waiting_job(), waiting_job()]
    for run, processes in jobs:
        (run.folder / "go").touch()
        run.wait().assert_finished()
        assert len(processes) >= 5
        assert alive(processes) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_job(waiting_job, number):
    run, processes = waiting_job()
    run.process.send_signal(number)
    assert run.wait().code == run.events("job_ended")[0]["exit_code"] == 128 + number
    assert (alive(processes), run.blamed()) == ([], [])


def test_workers_and_controller_die_with_a_killed_launcher(waiting_job):
    run, processes = waiting_job()
    ours = psutil.Process(run.process.pid).children()
    run.process.kill()
    wait_for(lambda: not alive(ours))
    for process in alive(processes):  # the script's own children
        process.kill()
    assert len(ours) >= 3


def test_a_dead_controller_ends_the_job(waiting_job):
    run, processes = waiting_job()
    next(process for process in processes if "rankguard.supervisor" in process.cmdline()).kill()
    assert run.wait().code == 1
    assert "controller" in run.events("job_ended")[0]["reason"]
    assert "Traceback" not in run.console
    assert alive(processes) == []


@pytest.mark.parametrize("metadata", [[], [("authorization", "Bearer wrong")]])
def test_the_controller_binds_loopback_and_refuses_a_call_without_the_token(waiting_job, metadata):
    run, processes = waiting_job("--master_addr=0.0.0.0")
    controller = next(process for process in processes if "rankguard.supervisor" in process.cmdline())
    (address,) = [c.laddr for c in controller.net_connections() if c.status == psutil.CONN_LISTEN]
    assert address.ip.endswith("127.0.0.1")
    assert "test-token" not in " ".join(controller.cmdline())
    messages = [pb.AgentMessage(hello=pb.Hello(ranks=[5])), pb.AgentMessage(signalled=pb.Signalled(signal=15))]
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{address.port}", options) as channel, pytest.raises(grpc.RpcError) as caught:
        next(control_pb2_grpc.ControllerStub(channel).Attach(iter(messages), metadata=metadata, timeout=60))
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    (run.folder / "go").touch()
    run.wait().assert_finished()
