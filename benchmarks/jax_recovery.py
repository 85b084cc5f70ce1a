"""rankguard beside plain multi-process JAX, in alternation: what a kill costs, and what a step with no fault costs.

Both use a compilation cache. When a plain process dies, the others are killed at once and all start again.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from kill_and_step import RANKS, main

WORKLOAD = Path(__file__).with_name("jax_workload.py")


def run_plainly(command, environment, console):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [*command, f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
    ranks = ({"RANK": str(rank), "WORLD_SIZE": str(RANKS)} for rank in range(RANKS))
    processes = [subprocess.Popen(command, env=environment | own, stdout=console, stderr=console) for own in ranks]
    failed = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_status
    for process in processes if failed else ():
        process.kill()
    return any([process.wait() for process in processes])  # noqa: C419 (each must be reaped)


def run(launcher, folder, *arguments):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "OMP_NUM_THREADS": "1",
    }
    with (folder / "console.txt").open("wb") as console:
        if launcher == "rankguard":
            command = [sys.executable, "-m", "rankguard", "run", f"--worker_num={RANKS}", WORKLOAD, folder, *arguments]
            failed = subprocess.run(command, cwd=folder, env=environment, stdout=console, stderr=console).returncode
        else:
            failed = all(
                run_plainly([sys.executable, WORKLOAD, folder, *arguments], environment, console) for _ in "12"
            )
    if failed:
        sys.exit(f"{launcher} failed:\n{(folder / 'console.txt').read_text()[-3000:]}")


if __name__ == "__main__":
    main(__doc__, run, "plain JAX", step_target=1.05)
