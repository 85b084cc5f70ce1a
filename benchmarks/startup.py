"""The launcher beside torchrun, in alternation: how soon a job starts, and how soon a failure is named."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from comparison import alternate

RANKS = 8
HERE = Path(__file__).parent
# Both get the same command line, and the same script, which does not use rankguard's API.
FLAGS = [f"--nproc_per_node={RANKS}", "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1"]
LAUNCHERS = {"torchrun": ["-m", "torch.distributed.run"], "rankguard": ["-m", "rankguard", "run"]}
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
FAILING = """
import os, pathlib, time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    pathlib.Path("killed").write_text(str(time.monotonic()))
    os.kill(os.getpid(), 9)
dist.barrier()
"""
TALKATIVE = "import os, sys\nfor _ in range(int(sys.argv[1])): os.write(1, (b'x' * 127 + b'\\n') * 8192)"


def run(launcher, folder, *task):
    command = [sys.executable, *LAUNCHERS[launcher], *FLAGS, *task]
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)


def first_step_seconds(launcher, folder):
    began = time.monotonic()
    done = run(launcher, folder, HERE / "first_step.py")
    if done.returncode:
        sys.exit(f"{launcher} failed:\n{done.stderr[-3000:]}")
    return max(json.loads(path.read_text()) for path in folder.glob("finished_*")) - began


def verdict_seconds(launcher, folder):
    (folder / "failing.py").write_text(FAILING)
    if not run(launcher, folder, "failing.py").returncode:
        sys.exit(f"{launcher} missed the failure")
    return time.monotonic() - float((folder / "killed").read_text())


def peak_mebibytes(printed):
    """Of the parent process, the agent and the controller together, with a console that is never read."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *LAUNCHERS["rankguard"], sys.executable, "-c", TALKATIVE, str(printed)]
        job = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        peak = 0
        parent = psutil.Process(job.pid)
        while job.poll() is None:
            try:
                family = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(p.memory_info().rss for p in family if "-c" not in p.cmdline()[:3]))
            except psutil.Error:
                pass
            time.sleep(0.02)
    return peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each launcher for each figure")
    rounds = parser.parse_args().rounds
    print(f"{RANKS} ranks on {len(os.sched_getaffinity(0))} cores; medians and ranges of {rounds} runs each")
    alternate("From the command until every rank has finished its first step", first_step_seconds, rounds, target=0.5)
    alternate("From a rank's SIGKILL until the launcher has given its verdict and exited", verdict_seconds, rounds)
    print("The launcher's peak memory, with a console that is never read")
    for printed in (1, 100, 1024):
        print(f"  a worker prints {printed:4} MiB: {peak_mebibytes(printed):6.1f} MiB")


if __name__ == "__main__":
    main()
