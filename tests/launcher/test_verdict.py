"""Who is blamed for a script without the API, and in which words."""

import json
import socket
import sys

import pytest

DDP = """
    import atexit, os, sys, threading, time
    import torch, torch.distributed as dist
    from datetime import timedelta
    from torch.distributed.elastic.multiprocessing.errors import record

    RANK = int(os.environ["RANK"])

    def read_shard():
        threading.Event().wait()

    def main():
        {before}
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=timedelta(seconds={timeout}))
        dist.barrier()
        try:
            if RANK == 1:
                {fault}
            dist.all_reduce(torch.ones(1), group=group)
        {cleanup}

    {call}
"""


@pytest.fixture
def ddp(script):
    def write(fault="pass", before="pass", timeout=600, cleanup="finally: pass", call="main()"):
        return script(DDP.format(fault=fault, before=before, timeout=timeout, cleanup=cleanup, call=call))

    return write


def assert_blames(run, kind, cause, rank=1):
    assert (run.code, run.blamed()) == (1, [(kind, rank)]), run.console
    assert run.verdict_line("culprit") == f"rank {rank} on {socket.gethostname()}"
    assert cause in run.verdict_line("cause")
    assert run.verdict_line("log") == str(run.folder / f"logs/worker_{rank}.log")


def test_a_rank_that_dies_at_the_start_is_named_though_its_output_goes_to_files(launch, script):
    path = script("""
        import os, signal, time
        if os.environ["RANK"] == "1":
            raise RuntimeError("aclrtSetDevice failed, ret[507033] \\x1b[2J")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    """)
    run = launch("--worker_num=3", "--redirects=3", path)
    assert_blames(run, "device", "RuntimeError: aclrtSetDevice failed, ret[507033] \\x1b[2J")
    assert (run.verdict_line("hint"), run.verdict_line("others")) == (
        "the device cannot be opened",
        "ranks 0, 2 only stood by",
    )
    assert "\x1b" not in run.console
    assert run.verdict_line("cause") in (run.folder / "logs/scheduler.log").read_text()


def test_a_rank_that_fails_before_it_joins_is_named_under_pytest(launch, script):
    path = script(
        """
        import os, torch.distributed as dist

        def test_all_reduce():
            if os.environ["RANK"] == "1":
                raise RuntimeError("Call aclrtSetDevice failed, ret[507033]. Got device count[8] and device id[1]")
            dist.init_process_group("gloo")
        """,
        "test_distributed.py",
    )
    run = launch("--worker_num=8", "--local_worker_num=8", "--join=True", "pytest", "-s", path)
    assert_blames(run, "device", "::test_all_reduce: RuntimeError: Call aclrtSetDevice failed, ret[507033]. Got device")
    assert run.verdict_line("others") == "ranks 0, 2-7 only stood by"
    assert len(run.console) < 10_000


def test_peers_that_fail_or_abort_after_a_kill_are_bystanders(launch, ddp):
    cleanup = "except RuntimeError: os.abort() if RANK == 2 else sys.excepthook(*sys.exc_info()); sys.exit(1)"
    run = launch("--worker_num=4", ddp("os.kill(os.getpid(), 9)", cleanup=cleanup))
    assert_blames(run, "exit", "was killed by SIGKILL")
    assert run.verdict_line("others") == "ranks 0, 2, 3 only stood by"
    assert "OOM" not in run.verdict and "Traceback" not in run.console


@pytest.mark.long
def test_a_culprit_that_outlives_its_bystanders(launch, ddp):
    path = ddp(
        "atexit.register(read_shard); raise ValueError('bad batch')", cleanup="finally: cut()", call=CUT + "main()"
    )
    run = launch("--worker_num=3", path)
    assert_blames(run, "user", "ValueError: bad batch")
    assert any("peer" in run.log(rank) for rank in (0, 2)) and "peer" not in run.console


CUT = """import psutil, socket
    def cut():
        for c in psutil.Process().net_connections() if RANK == 1 else ():
            c.raddr and socket.socket(fileno=os.dup(c.fd)).shutdown(socket.SHUT_RDWR)
    """


@pytest.mark.long
def test_a_rank_that_leaves_early_without_an_error(launch, ddp):
    assert_blames(launch("--worker_num=3", ddp("os._exit(0)")), "exit", "exited with code 0 while rank")


@pytest.mark.long
def test_a_timeout_blames_the_rank_that_did_not_report_it(launch, ddp):
    run = launch("--worker_num=2", ddp("read_shard()", timeout=3))
    assert_blames(run, "hang", "is in read_shard (script.py:10), and rank 0 gave up waiting")


@pytest.mark.long
def test_the_earliest_error_file_wins_and_is_passed_up(launch, ddp, tmp_path):
    follow = "while RANK != 1 and not os.path.exists('raised'): time.sleep(0.01)"
    first = "atexit.register(read_shard); atexit.register(open, 'raised', 'w'); raise KeyError('first')"
    path = ddp(
        before=f"{follow}\n        if RANK == 1: sys.stderr = None; {first}\n        raise OSError('later')",
        call="record(main)()",
    )
    run = launch("--worker_num=2", path, TORCHELASTIC_ERROR_FILE=str(tmp_path / "up/error.json"))
    assert_blames(run, "user", "KeyError: 'first'")
    passed = json.loads((tmp_path / "up/error.json").read_text())["message"]
    assert (passed["message"], passed["errorCode"]) == ("KeyError: 'first'", 1)
    assert "in main" in passed["extraInfo"]["py_callstack"]


@pytest.mark.parametrize(
    ("line", "cause", "shown"),
    [
        ("print('heap is corrupt', file=sys.stderr); os.abort()", "SIGABRT: heap is corrupt", "line 3 in <module>"),
        ("ctypes.string_at(0)", "was killed by SIGSEGV", "in string_at"),
        ("os.kill(os.getpid(), 15)", "was killed by SIGTERM", ""),
        ("sys.exit('no data in /mnt')", "exited with code 1, after printing: no data in /mnt", ""),
    ],
)
def test_an_end_without_an_exception(launch, script, line, cause, shown):
    run = launch(
        "--worker_num=2", script(f"import ctypes, os, sys, time\nos.environ['RANK'] == '1' or time.sleep(600)\n{line}")
    )
    assert_blames(run, "exit", cause)
    assert shown in run.verdict.partition("job ended")[2]


def test_a_huge_error_on_all_ranks_still_fits(launch, script):
    path = script("""
        def descend(depth):
            return (lambda: descend(depth - 1))() if depth else int("line\\n" * 10_000 + "x")
        descend(200)
    """)
    run = launch("--worker_num=8", path)
    assert len(run.blamed()) == 1
    assert "job ended" in run.verdict and run.verdict_line("cause").startswith("ValueError: invalid literal")


def test_an_out_of_memory_kill_that_the_cgroup_confirms(launch, script, tmp_path):
    """The cgroup's files are made up: a test has no right to change the real ones."""
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "mountinfo").write_text(f"2 1 0:2 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    (events := tmp_path / "memory.events").write_text("oom_kill 2\n")
    launcher = script(
        f"""
        import pathlib, runpy, rankguard.launcher.system.oom as oom
        oom.OomWatch.__init__.__defaults__ = (pathlib.Path({str(tmp_path)!r}),)
        runpy.run_module("rankguard", run_name="__main__")
        """,
        "launcher.py",
    )
    run = launch("sh", "-c", f"echo oom_kill 3 > {events}; kill -9 $$", launcher=[sys.executable, launcher])
    assert_blames(run, "memory", "out-of-memory (OOM) killer", rank=0)


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_never_arrives(launch, ddp, late):
    run = launch(
        "--worker_num=4", "--cluster_time_out=3", "--max_restarts=2", ddp(before=f"RANK == {late} and read_shard()")
    )
    assert_blames(run, "hang", f"3 of 4 ranks are waiting for rank {late}, which ", late)
    assert "in read_shard (script.py:10)" in run.verdict_line("cause")
    assert f"waiting for rank {late}" in run.events("warning")[0]["message"]
    assert "--cluster_time_out" in run.events("job_ended")[0]["reason"]


@pytest.mark.long
def test_a_stopped_rank_below_a_shell_with_a_port_of_its_own(launch, ddp, script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = ddp(before="RANK == 1 and os.kill(os.getpid(), 19)")
    run = launch("--worker_num=2", "--cluster_time_out=5", script(f"MASTER_PORT={port} python {path}; true", "run.sh"))
    assert_blames(run, "hang", "stopped by a signal in main (script.py:13)")


@pytest.mark.long
def test_a_rank_that_never_calls_the_resilient_function(launch, script):
    path = script("""
        import os, time, rankguard
        def download():
            time.sleep(600)
        os.environ["RANK"] == "1" and download()
        rankguard.resilient(print)()
    """)
    run = launch("--worker_num=3", "--cluster_time_out=3", path)
    assert_blames(run, "hang", "2 of 3 ranks are waiting for rank 1, which ")
    assert "in download (script.py:4)" in run.verdict_line("cause")


@pytest.mark.long
def test_a_rank_that_exits_without_joining(launch, ddp):
    run = launch("--worker_num=2", ddp(before="RANK == 1 and sys.exit()"))
    assert_blames(run, "user", "rank 1 exited without joining the process group")


def test_ranks_that_fail_alike_are_not_called_bystanders(launch, script):
    path = script("""
        import os, sys, time
        print("train.py: error: --lr is required", file=sys.stderr)
        open("said_" + os.environ["RANK"], "w")
        while os.environ["RANK"] != "1" or not (os.path.exists("said_0") and os.path.exists("said_2")):
            time.sleep(0.01)
        sys.exit(2)
    """)
    assert launch("--worker_num=3", path).verdict_line("others") == "ranks 0, 2 failed in the same way"
