"""rankguard beside torchrun, in alternation: what a kill costs, and what a step with no fault costs."""

import os
import subprocess
import sys
from pathlib import Path

from kill_and_step import RANKS, main

WORKLOAD = Path(__file__).with_name("workload.py")

LAUNCHERS = {
    "torchrun": [
        *("-m", "torch.distributed.run", f"--nproc_per_node={RANKS}", "--max_restarts=1", "--monitor_interval=0.05"),
        *("--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", WORKLOAD, "plain"),
    ],
    "rankguard": ["-m", "rankguard", "run", f"--worker_num={RANKS}", WORKLOAD, "rankguard"],
}
ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run(launcher, folder, *arguments):
    command = [sys.executable, *LAUNCHERS[launcher], folder, *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{launcher} failed:\n{done.stderr[-3000:]}")


if __name__ == "__main__":
    main(__doc__, run, "torchrun", step_target=1.1)
