"""How each contender is started, and what its ranks have logged."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).absolute().parent
RANKS, STRUCK_RANK, STRUCK_STEP, HANG_SECONDS = 4, 2, 29, 5

_ENVIRONMENT = {
    "PYTHONPATH": f"{HERE}:{HERE.parent}",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
# The peers listen on every interface, and some leave processes behind. Namespaces of their own contain both.
_CONTAINED = [
    *("unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && hostname localhost && "$@"', "sh"),
]
_RENDEZVOUS = ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:29400", "--local_addr=127.0.0.1"]


def rankguard(*flags, ranks=RANKS, job="job_rankguard.py"):
    return ["-m", "rankguard", "run", f"--worker_num={ranks}", *flags, HERE / job]


def torchrun(*flags, ranks=RANKS, module="torch.distributed.run"):
    return ["-m", module, f"--nproc_per_node={ranks}", *_RENDEZVOUS, *flags, HERE / "job_restarted.py"]


_RESTART = ["--max_restarts=3", "--monitor_interval=0.05"]
CONTENDERS = {
    "rankguard": rankguard(f"--hang_timeout={HANG_SECONDS}"),
    "torchrun": torchrun(*_RESTART),
    "torchrun, forking": torchrun(*_RESTART, "--run_path", "--start_method=fork"),
    "torchft": [HERE / "unmanaged.py", "torchft", f"--replicas_needed={RANKS}"],
    # Its survivors go on alone, so the job must last until the replacement has joined them.
    "torchft, 3 replicas suffice": [HERE / "unmanaged.py", "torchft", f"--replicas_needed={RANKS - 1}", "--steps=400"],
    "NVRx ft_launcher": torchrun(
        *_RESTART,
        f"--ft-rank-heartbeat-timeout={HANG_SECONDS}",
        *("--ft-workload-check-interval=0.1", "--workers-stop-timeout=0.1", "--ft-enable-nic-monitor=false"),
        module="nvidia_resiliency_ext.fault_tolerance.launcher",
    ),
    "NVRx in-process": [HERE / "unmanaged.py", "inprocess"],
}


def start(words, folder):
    """Killing the process that this returns ends the whole job."""
    with (folder / "console.txt").open("wb") as console:
        command = [*_CONTAINED, sys.executable, *words]
        return subprocess.Popen(command, cwd=folder, env=os.environ | _ENVIRONMENT, stdout=console, stderr=console)


def run(words, folder, seconds=300):
    job = start(words, folder)
    try:
        if job.wait(seconds):
            raise failure(folder)
    finally:
        job.kill()


def failure(folder):
    return RuntimeError(f"the job failed:\n{(folder / 'console.txt').read_text()[-3000:]}")


def steps_of(folder, rank):
    """Each step that the rank has finished, and when."""
    path = folder / f"steps_{rank}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def downtimes(folder, ranks=RANKS, struck_step=STRUCK_STEP):
    """For each rank, from the fault until it had finished the struck step, or a later one if it never ran that."""
    struck = float((folder / "struck").read_text())
    return [
        min(time for step, time in steps_of(folder, rank) if step >= struck_step and time > struck) - struck
        for rank in range(ranks)
    ]
