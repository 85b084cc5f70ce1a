"""A wrong command gets one message, before any worker starts."""

import socket
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        (["--workers=4"], {}, "unknown option --workers"),
        (["--bind_core={\x1b[2J"], {}, "--bind_core='{\\x1b[2J' is not valid JSON"),
        (["--join=False", "--log_dir=/dev/null/logs"], {}, "--log_dir"),
        (["--log_dir=/dev/null/logs"], {}, "--log_dir"),
        ([], {"MS_ENABLE_TFT": "{ARF:1,UCF:1}"}, "'UCF:1'"),
        ([], {"RANKGUARD_TOKEN": "naïve"}, "RANKGUARD_TOKEN"),
    ],
)
def test_wrong_usage(launch, script, flags, variables, named):
    run = launch(*flags, script("pass"), **variables)
    (line,) = run.console.splitlines()
    assert (run.code, run.events()) == (2, [])
    assert named in line


def test_a_missing_script(launch):
    run = launch("trian.py")
    assert (run.code, run.console) == (
        2,
        "rankguard: error: cannot read the script trian.py: No such file or directory\n",
    )


def test_a_syntax_error(launch, script):
    run = launch("--worker_num=4", script("x = 1\ndef broken(:\n"))
    assert (run.code, run.events()) == (1, [])
    assert run.console.count("SyntaxError") == 1
    assert 'script.py", line 2' in run.console
    assert "Traceback" not in run.console


def test_a_taken_port(launch, script):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = launch(f"--master_port={port}", script("pass"))
    assert run.code == 2
    assert f"127.0.0.1:{port}: Address already in use; choose another --master_port" in run.console


def test_help_loads_no_framework():
    code = "import sys, rankguard.cli.main as cli\ntry: cli.main(['run', '--help'])\nfinally: print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--no_preload" in words
    assert not {"torch.nn", "jax", "numpy", "grpc"} & set(words)
