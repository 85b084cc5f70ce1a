"""A forked worker beside a fresh one, and beside plain Python."""

import json
import signal
import subprocess
import sys

import pytest
from launching import environment_for

PROBE = """
    import atexit, json, multiprocessing, os, random, signal, sys, threading
    warm = "torch" in sys.modules
    environment = dict(os.environ)
    import numpy, torch

    class Result:
        pass

    def make():
        return Result()

    if __name__ == "__main__":
        view = {
            "argv": sys.argv,
            "path": sys.path,
            "flags": str(sys.flags),
            "names": sorted(name for name in globals() if name.startswith("__") or name == "main"),
            "main": [__file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__, __cached__],
            "signals": [str(signal.getsignal(number)) for number in signal.valid_signals()],
            "mask": [sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), signal.set_wakeup_fd(-1)],
            "streams": [(s.seekable(), s.reconfigure(encoding="utf-8")) for s in (sys.stdout, sys.stderr)],
            "threads": threading.active_count(),
            "import": repr(__import__),
            "process": [multiprocessing.current_process().name, multiprocessing.get_start_method(allow_none=True)],
        }
        if os.environ.get("RANK", "0") == "0":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                view["spawned"] = type(pool.apply(make)) is Result
        key = multiprocessing.current_process().authkey.hex()
        draws = [random.random(), numpy.random.rand(), torch.initial_seed(), key]
        atexit.register(lambda: print(json.dumps([warm, view, environment, draws])))
"""
BY_LAUNCH = ("MASTER_PORT", "MS_SCHED_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")


@pytest.mark.long
@pytest.mark.parametrize("task", [["./probe.py"], ["-m", "probe"]], ids=["script", "module"])
def test_a_forked_worker_is_like_a_fresh_one(launch, script, tmp_path, task):
    script(PROBE, "probe.py")
    (folder := tmp_path / "run0").mkdir()
    (folder / "probe.py").symlink_to(tmp_path / "probe.py")
    words = [*task, "--worker_num", "a b", "--", "-h"]
    run = launch("--worker_num=2", *words).assert_finished()
    (warm, view, _, draws), (_, _, _, other_draws) = (json.loads(run.log(rank)) for rank in range(2))
    plain = subprocess.run([sys.executable, *words], cwd=folder, env=environment_for(folder), capture_output=True)
    assert warm and view["spawned"]
    assert view == json.loads(plain.stdout)[1]
    assert all(ours != theirs for ours, theirs in zip(draws, other_draws, strict=True))


def test_the_environment_is_that_of_a_fresh_worker(launch, script):
    path = script("import json, os, sys; print(json.dumps(['torch' in sys.modules, dict(os.environ)]))")
    (warm, forked), (cold, fresh) = (json.loads(launch(*flags, path).log(0)) for flags in ([], ["--no_preload"]))
    assert (warm, cold) == (True, False)
    assert {name for name, _ in forked.items() ^ fresh.items()} <= {*BY_LAUNCH, "TEST_OUT"}


def test_every_way_to_end(launch, script):
    endings = [
        "sys.exit(7)",
        "sys.exit('why')",
        "raise KeyboardInterrupt",
        "import nothing_here",
        "raise GeneratorExit",
    ]
    path = script(f"""
        import atexit, os, sys, threading, time  # torch
        atexit.register(print, "atexit", file=sys.stderr)
        exec({endings}[int(os.environ["TORCHELASTIC_RESTART_COUNT"])])
    """)
    run = launch(f"--max_restarts={len(endings) - 1}", path)
    plain = [
        subprocess.run(
            [sys.executable, path], env={"TORCHELASTIC_RESTART_COUNT": str(n)}, capture_output=True, text=True
        )
        for n in range(len(endings))
    ]
    assert [done.returncode for done in plain] == [7, 1, -signal.SIGINT, 1, 1]
    log = "".join(line for line in run.log(0).splitlines(keepends=True) if not line.startswith("rankguard: "))
    assert log == "".join(done.stderr for done in plain)
    messages = [event["message"] for event in run.events("fault")]
    assert [message[:20] for message in messages[:3]] == [
        "exited with code 7, ",
        "exited with code 1, ",
        "was killed by SIGINT",
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("setting", "warm", "warning"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '2'", True, None),
        ("os.environ['OMP_NUM_THREADS'] = str(1 + 1)", False, "script.py:3 sets OMP_NUM_THREADS before importing"),
        ("exec('os.environ.update(OMP_NUM_THREADS=\"2\")')", False, "its lines up to there ran twice"),
    ],
    ids=["foreseen", "unforeseeable", "hidden"],
)
def test_a_variable_set_before_the_imports_counts(launch, script, setting, warm, warning):
    path = script(f"""
        import os, sys
        {setting}
        warm = "torch" in sys.modules
        os.chdir("/")
        import torch
        print(warm, torch.get_num_threads())
    """)
    run = launch(path, OMP_NUM_THREADS="1").assert_finished()
    assert run.log(0) == f"{warm} 2\n"
    assert [warning in said for said in run.warnings()] == ([True] if warning else [])


@pytest.mark.long
def test_the_compilers_variables_count_after_the_import(launch, script):
    path = script("""
        import os, torch
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        import torch._dynamo
        print(torch._dynamo.config.disable)
    """)
    assert launch(path).assert_finished().log(0) == "True\n"


def test_a_preloaded_module_sees_what_the_script_sets(launch, script):
    script("import os; PID, X64 = os.getpid(), os.environ.get('X64'); os.environ['MINE'] = 'set'", "library.py")
    path = script("""
        import os
        before = os.environ.get("MINE")
        os.environ["X64"] = "1"
        import library
        print(library.PID != os.getpid(), library.X64, before, os.environ["MINE"])
    """)
    assert launch("--preload=library", path).assert_finished().log(0) == "True 1 None set\n"


@pytest.mark.long
def test_a_preloaded_module_that_reads_the_rank_is_imported_afresh(launch, script):
    script("import os; RANK = os.environ.get('RANK')", "library.py")
    run = launch("--worker_num=2", "--preload=library", script("print('once'); import library; print(library.RANK)"))
    assert run.assert_finished().log(1) == "once\n1\n"
    assert ["library reads RANK" in warning for warning in run.warnings()] == [True]


def test_a_module_that_cannot_be_preloaded(launch, script):
    run = launch("--preload=no_such_module", script("pass"))
    assert (run.code, run.started()) == (2, [])
    assert "cannot preload no_such_module" in run.console.splitlines()[-1]


def test_a_script_saved_on_windows_runs(launch, tmp_path):
    (path := tmp_path / "my script.py").write_bytes("\ufeffprint(ascii('é'))  # torch\r\n".encode())
    assert launch(path).assert_finished().log(0) == "'\\xe9'\n"
