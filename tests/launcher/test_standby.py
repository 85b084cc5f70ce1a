"""A standby in real jobs: how far it runs, that it harms nothing, and that it ends up a worker like any other."""

import http.server
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import psutil
import pytest
from launching import RANKGUARD, alive, wait_for

# Only a standby or a replacement runs AHEAD. The ranks train until the file `finish` is there.
JOB = """
import json, os, sys, time
import numpy
import rankguard
IMPORTS

def view():
    return {
        "rank": os.environ["RANK"],
        "start": [sys.argv, sys.path],
        "variables": sorted(os.environ),
        "environment": type(os.environ).__name__,
        "fork": repr(os.fork),
    }

if os.path.exists("training"):
    print("before", os.getpid())
AHEAD
    print("after", os.getpid())

@rankguard.resilient(framework="FRAMEWORK")
def train(job):
    state = job.protect(weights=numpy.ones(2))
    open("training", "w").close()
    for step in job.steps(10**9):
        time.sleep(0.02)
        with job.update(0.0):
            state.weights += 1
        if any(job.gather(os.path.exists("finish"))):
            break

train()
print(json.dumps(view()))
"""


class Job:
    def __init__(self, run):
        self.run = run
        self.folder = run.folder

    def notes(self, pattern):
        """The standbys of which the scheduler's log says so, each with the rest of its line."""
        path = self.folder / "logs/scheduler.log"
        text = path.read_text() if path.exists() else ""
        return [(int(pid), rest) for pid, rest in re.findall(rf"the standby, process (\d+), {pattern}(.*)\n", text)]

    def await_note(self, pattern="waits for a rank: ", count=1):
        wait_for(lambda: len(self.notes(pattern)) >= count or self.run.process.poll() is not None)
        assert len(self.notes(pattern)) >= count, self.run.console
        return self.notes(pattern)[count - 1]

    def replace(self, rank=1):
        """Kills it, and returns the id of its replacement once the job has recovered."""
        recoveries = len(self.run.recoveries())
        os.kill(self.run.pids()[rank], signal.SIGKILL)
        wait_for(lambda: len(self.run.recoveries()) > recoveries or self.run.process.poll() is not None)
        assert len(self.run.recoveries()) > recoveries, self.run.console
        return self.run.pids()[rank]

    def finish(self, kills=1):
        processes = self.run.descendants()
        (self.folder / "finish").touch()
        self.run.wait().assert_finished()
        assert [kind for kind, _ in self.run.blamed()] == ["exit"] * kills
        assert not alive(processes)


@pytest.fixture
def job(start, script, tmp_path):
    def start_job(ahead="", *flags, imports="", framework="numpy", ranks=2, **settings):
        source = JOB.replace("AHEAD", textwrap.indent(textwrap.dedent(ahead), "    "))
        path = script(source.replace("IMPORTS", imports).replace("FRAMEWORK", framework))
        (tmp_path / "run0/out").mkdir(parents=True)
        (tmp_path / "run0/out/latest").write_text("precious")
        (tmp_path / "temporary").mkdir()
        # Without torch, a job starts in a fraction of the time.
        is_fresh = framework == "numpy" and not any(flag.startswith("--preload") for flag in flags)
        flags = [f"--worker_num={ranks}", *(["--no_preload"] if is_fresh else []), *flags]
        return Job(start(*flags, path, TMPDIR=str(tmp_path / "temporary"), **settings))

    return start_job


def files_in(folder):
    return {path: (path.stat().st_mode, path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def precedence_of(pid):
    autogroup = Path(f"/proc/{pid}/autogroup")
    nice = int(autogroup.read_text().split()[-1]) if autogroup.exists() else None
    return nice, int(Path(f"/proc/{pid}/oom_score_adj").read_text()), os.getpriority(os.PRIO_PROCESS, pid)


def is_traced(pid):
    return any("TracerPid:\t0\n" not in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))


def test_it_runs_into_the_function_and_becomes_a_worker_like_the_others(job, tmp_path):
    job = job("""
        import ctypes.util, getpass, multiprocessing, platform, tempfile
        os.makedirs("out", exist_ok=True)
        open(os.devnull, "w").write("nothing")
        ctypes.util.find_library("m"), platform.processor(), getpass.getuser()
        multiprocessing.get_context("fork").Lock()
        with tempfile.TemporaryDirectory() as folder:
            open(f"{folder}/a", "w").close()
            os.rename(f"{folder}/a", f"{folder}/b")
        kept = tempfile.NamedTemporaryFile()
        print("x" * 2_000_000, file=sys.stderr)
    """)
    for count, rank in enumerate((1, 0), 1):
        standby, reason = job.await_note(count=count)
        assert "the script needs its rank" in reason
        normal = precedence_of(job.run.pids()[rank])
        assert is_traced(standby) and precedence_of(standby)[1] == 1000
        assert str(standby) not in job.run.console + job.run.log(rank)
        assert job.replace(rank) == standby
        wait_for(lambda pid=standby, normal=normal: precedence_of(pid) == normal and not is_traced(pid))
        assert f"before {standby}\nafter {standby}\n" in job.run.log(rank)
        assert 100_000 < len(job.run.log(rank)) < 300_000
    job.await_note(count=3)
    job.finish(kills=2)
    view = json.loads(job.run.log(1).splitlines()[-1])
    assert (view["rank"], view["environment"], view["fork"]) == ("1", "_Environ", repr(os.fork))
    assert view["start"][0] == [str(tmp_path / "script.py")] and view["start"][1][0] == str(tmp_path)
    assert not [name for name in view["variables"] if name in ("RANKGUARD_SEAT", "RANKGUARD_REJOINS")]
    assert not list((tmp_path / "temporary").iterdir())


def test_no_thread_has_an_effect_until_the_rank_is_there(job):
    """Each thread marks its start in its name, which the test can read."""
    effects = [
        "open('out/latest', 'a')",
        "open('out/new', 'x')",
        "os.truncate('out/latest', 0)",
        "os.rename('out/latest', 'out/old')",
        "os.unlink('out/latest')",
        "shutil.rmtree('out')",
        "os.mkdir('out/folder')",
        "os.chmod('out/latest', 0)",
        "os.utime('out/latest')",
        "os.symlink('latest', 'out/link')",
        "os.link('out/latest', 'out/hard')",
        "os.mkfifo('out/pipe')",
        "tempfile.mkstemp(dir='out')",
        "fcntl.flock(os.open('script', os.O_RDONLY), fcntl.LOCK_SH)",
        "fcntl.lockf(os.open('script', os.O_RDONLY), fcntl.LOCK_SH)",
        "ctypes.CDLL(None).fopen(b'out/latest', b'w')",
        "sqlite3.connect('out/database').execute('create table t (a)')",
        "socket.socket(socket.AF_UNIX).connect('out/socket')",
        "socket.socket().bind(('127.0.0.1', 0))",
        "ctypes.CDLL(None).kill(os.getpid(), int(signal.SIGWINCH))",
        "os.read(0, 1)",
        "subprocess.run(['sh', '-c', 'echo $RANK > child'])",
        "os.system('true')",
        "os.environ['RANK']",
        "os.getenv('LOCAL_RANK')",
        "os.environb[b'MASTER_PORT']",
        "'RANK_ID' in os.environ",
        "os.environ.copy()",
        "list(os.environ.items())",
        "os.environ.setdefault('MASTER_ADDR', 'mine')",
    ]
    job = job(
        f"""
        import contextlib, ctypes, fcntl, shutil, signal, socket, sqlite3, subprocess, tempfile, threading
        def attempt(effect):
            ctypes.CDLL(None).prctl(15, b"began")
            with contextlib.suppress(OSError, sqlite3.Error):
                eval(effect.replace("'script'", "__file__"))
            print("passed", effect, "\\n", end="")
            ctypes.CDLL(None).prctl(15, b"passed")
        threads = [threading.Thread(target=attempt, args=[effect]) for effect in {effects}]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        """,
        popen={"stdin": subprocess.DEVNULL},
    )
    before = files_in(job.folder / "out")
    standby, _ = job.await_note()

    def states():
        stats = [path.read_text().split() for path in Path(f"/proc/{standby}/task").glob("*/stat")]
        return [(words[2], words[13:15]) for words in stats if words[1] == "(began)" and words[2] in "St"]

    wait_for(lambda: len(first := states()) == len(effects) and first == states(), 20)
    assert files_in(job.folder / "out") == before
    assert job.replace() == standby
    assert job.run.log(1).count("passed") == len(effects)
    assert (job.folder / "child").read_text() == "1\n"
    job.finish()


def test_a_native_write_that_holds_the_gil_waits(job):
    job = job("import ctypes; ctypes.PyDLL(None).fopen(b'out/latest', b'w')")
    standby, reason = job.await_note()
    assert reason == f"the script calls openat on {job.folder}/out/latest"
    assert (job.folder / "out/latest").read_text() == "precious"
    assert job.replace() == standby
    assert (job.folder / "out/latest").read_text() == ""
    job.finish()


def test_callbacks_run_on_the_main_thread_even_if_that_is_asleep(job):
    job = job("""
        import threading
        from rankguard.proto import standby

        def wake():
            print("woken", threading.current_thread().name, os.environ["RANK"], standby.current())
            raise KeyboardInterrupt

        ahead = standby.current()
        assert ahead.assignment.address and ahead.assignment.stop_signals
        ahead.when_assigned(wake)
        with ahead.unguarded():
            assert "RANK" not in os.environ
            open("asleep", "w").write(str(os.getpid()))
        try:
            time.sleep(1000)
        except KeyboardInterrupt:
            pass
    """)
    standby = int(wait_for(lambda: (path := job.folder / "asleep").exists() and path.read_text()))
    assert job.replace() == standby
    assert "woken MainThread 1 None\n" in job.run.log(1)
    job.finish()


@pytest.mark.parametrize(
    "ending",
    [
        "raise ValueError",
        pytest.param("sys.exit(0)", marks=pytest.mark.long),
        pytest.param("import ctypes; ctypes.string_at(0)", marks=pytest.mark.long),
    ],
)
def test_one_that_ends_is_no_fault_and_the_next_waits_before_the_first_line(job, ending):
    job = job(f"""
        import atexit
        from rankguard.proto import standby
        if standby.current():
            atexit.register(os.unlink, "out/latest")
            {ending}
    """)
    standby, _ = job.await_note("is gone")
    assert standby not in (job.replace(), job.replace())
    job.finish(kills=2)
    assert (len(job.notes("is gone")), job.notes("waits")) == (1, [])
    assert (job.folder / "out/latest").exists()
    assert str(standby) not in job.run.console


@pytest.mark.long
@pytest.mark.parametrize(
    ("ahead", "expected"),
    [
        ("torch.save(torch.ones(1), 'out/latest')", "calls openat on"),
        ("torch.distributed.init_process_group('gloo')", "uses RANK"),
        ("torch.optim.AdamW(torch.nn.Linear(2, 2).parameters())", "needs its rank"),
        ("with contextlib.suppress(AssertionError, RuntimeError): torch.cuda.init()", "needs a device"),
    ],
    ids=["save", "group", "optimizer", "device"],
)
def test_a_forked_one_with_torch(job, ahead, expected):
    job = job(ahead, imports="import contextlib, torch", framework="torch")
    standby, reason = job.await_note()
    assert expected in reason
    assert (job.folder / "out/latest").read_text() == "precious"
    assert job.replace() == standby
    job.finish()


@pytest.mark.long
@pytest.mark.parametrize("library", ["torch, torch._dynamo", "jax, optax"])
def test_a_fresh_one_gets_through_the_imports(job, library):
    job = job(f"import {library}")
    assert "needs its rank" in job.await_note()[1]
    job.finish(kills=0)


@pytest.mark.jax
def test_it_waits_before_a_jax_backend(job):
    job = job("import jax; jax.numpy.ones(1)")
    standby, reason = job.await_note()
    assert "needs a device" in reason
    assert job.replace() == standby
    job.finish()


@pytest.mark.long
def test_it_can_still_start_afresh_after_it_has_its_rank(job):
    ahead = "os.environ['RANK']; exec('os.environ.update(OMP_' 'NUM_THREADS=\"2\")'); __import__('torch')"
    job = job(ahead, "--preload=json")
    standby, _ = job.await_note()
    assert job.replace() == standby
    assert job.run.log(1).count(f"before {standby}") == 2
    assert ["ran twice" in warning for warning in job.run.warnings()] == [True]
    job.finish()


@pytest.mark.long
def test_it_starts_over_if_a_file_that_it_has_picked_is_gone(job):
    job = job("(name,) = os.listdir('out'); os.environ['RANK']; print(open(f'out/{name}').name)")
    standby, _ = job.await_note()
    (job.folder / "out/latest").rename(job.folder / "out/newer")
    assert job.replace() == standby
    assert "out/newer" in job.run.log(1)
    job.finish()


@pytest.mark.long
def test_it_replaces_a_jobs_only_rank(job):
    job = job(ranks=1)
    standby, _ = job.await_note()
    assert job.replace(0) == standby
    assert job.run.recoveries() == [("snapshot", 0)]
    job.finish()


@pytest.mark.ecosystem
@pytest.mark.parametrize("offline", ["0", "1"])
def test_it_loads_a_pretrained_model_and_waits_before_it_saves_that(job, offline):
    from huggingface_hub import snapshot_download

    name = "distilbert/distilgpt2"
    snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    ahead = f"""
        from transformers import AutoModel, AutoTokenizer
        AutoTokenizer.from_pretrained("{name}")(["some text"] * 100)
        model = AutoModel.from_pretrained("{name}")
        import safetensors.torch
        safetensors.torch.save_file({{"weight": model.ln_f.weight}}, "out/latest")
    """
    job = job(ahead, imports="import torch", framework="torch", HF_HUB_OFFLINE=offline)
    standby, reason = job.await_note()
    assert f"on {job.folder}/out/" in reason
    assert (job.folder / "out/latest").read_text() == "precious"
    assert job.replace() == standby
    job.finish()


@pytest.mark.ecosystem
def test_a_connection_to_the_hub_that_is_open_carries_no_upload(job):
    methods = []

    class Hub(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            methods.append(self.command)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        calls = f"get_session().get('{address}'); get_session().post('{address}')"
        job = job(f"from huggingface_hub import get_session; {calls}", no_proxy="127.0.0.1")
        standby, reason = job.await_note()
        assert ("writes to the model hub" in reason, methods) == (True, ["GET"])
        assert job.replace() == standby
        assert methods == ["GET", "POST"]
        job.finish()
        hub.shutdown()


@pytest.mark.long
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_threads_that_it_has_started_get_the_ranks_cpus(job):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    binding = json.dumps({"device0": [str(first)], "device1": [str(second)]})
    ahead = "import threading; threading.Thread(target=time.sleep, args=[1000], daemon=True).start()"
    job = job(ahead, f"--bind_core={binding}")
    standby, _ = job.await_note()
    assert job.replace() == standby
    assert {cpu for thread in psutil.Process(standby).threads() for cpu in os.sched_getaffinity(thread.id)} == {second}
    job.finish()


@pytest.mark.long
def test_it_does_not_outlive_a_killed_launcher_or_its_tracer(job):
    job = job("os.unlink('out/latest')")
    standby, _ = job.await_note()
    tracer = int(re.search(r"TracerPid:\t(\d+)", Path(f"/proc/{standby}/status").read_text())[1])
    os.kill(tracer, signal.SIGKILL)
    job.await_note("is gone")
    processes = job.run.descendants()
    job.run.process.kill()
    wait_for(lambda: not alive(processes))
    assert (job.folder / "out/latest").exists()


@pytest.mark.long
def test_it_can_be_turned_off(job):
    job = job("from rankguard.proto import standby; assert not standby.current()", "--no_standby")
    wait_for((job.folder / "training").exists)
    job.replace()
    job.finish()
    assert not job.notes("")


@pytest.mark.long
def test_it_runs_ahead_only_while_there_is_memory(job, tmp_path):
    (room := tmp_path / "room").write_text(str(10**12))
    entry = f"""if True:
        import pathlib, runpy
        from rankguard.common import memory
        memory.available_memory = lambda: int(pathlib.Path("{room}").read_text() or 0)
        runpy.run_module("{RANKGUARD[-1]}", run_name="__main__")
    """
    job = job(launcher=[sys.executable, "-c", entry])
    standby, _ = job.await_note()
    room.write_text("0")
    waiting, reason = job.await_note("does not run ahead")
    assert "too little memory" in reason
    wait_for(lambda: not psutil.pid_exists(standby))
    assert job.replace() == waiting
    job.finish()


def test_a_ranks_variable_in_the_launchers_own_environment_does_not_hold_an_import(job):
    job = job("import fsspec", GLOO_SOCKET_IFNAME="lo", LOCAL_RANK="7")
    _, reason = job.await_note()
    assert "the script needs its rank" in reason
    job.replace()
    job.finish()
