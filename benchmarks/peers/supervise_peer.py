"""Starts and replaces the processes of the two peers that leave this to their user."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from contenders import HANG_SECONDS, HERE, RANKS

peer, *arguments = sys.argv[1:]


def start(rank, **variables):
    environment = os.environ | {"RANK": str(rank)} | variables
    return subprocess.Popen(
        [sys.executable, HERE / f"job_{peer}.py", *arguments], env=environment, stdin=subprocess.PIPE
    )


def inprocess():
    variables = {"WORLD_SIZE": str(RANKS + 1), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    first, *_ = [start(rank, **variables) for rank in range(RANKS + 1)]
    return first.wait()


def torchft():
    """Gives a dead replica's rank to a waiting spare at once, and kills a frozen one after the hang timeout."""
    needed = next(word for word in arguments if word.startswith("--replicas_needed")).partition("=")[2]
    timing = ["--heartbeat_timeout_ms=300", "--join_timeout_ms=500", "--quorum_tick_ms=10"]
    lighthouse = Path(sys.executable).with_name("torchft_lighthouse")
    subprocess.Popen([lighthouse, "--bind=127.0.0.1:29510", f"--min_replicas={needed}", *timing])
    variables = {
        "TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510",
        "TORCHFT_USE_OTEL": "false",
        "OTEL_SDK_DISABLED": "true",
    }
    ranks = {start(rank, **variables).pid: rank for rank in range(RANKS)}
    spare = start("", **variables)
    while ranks:
        pid, status = os.waitpid(-1, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            time.sleep(float(Path("fault_time").read_text()) + HANG_SECONDS - time.monotonic())
            os.kill(pid, signal.SIGKILL)
        elif os.WIFSIGNALED(status) and not Path(f"weights_{ranks[pid]}").exists():
            ranks[spare.pid] = ranks.pop(pid)
            os.write(spare.stdin.fileno(), b"%d\n" % ranks[spare.pid])
        elif os.WIFEXITED(status) and status:
            return 1
        else:
            del ranks[pid]
    return 0


sys.exit({"inprocess": inprocess, "torchft": torchft}[peer]())
