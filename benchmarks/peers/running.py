"""Runs a contender's job, shut off from the rest of the machine."""

import os
import subprocess
import sys

from contenders import HERE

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


def start(words, folder):
    """Killing the process that this returns ends the whole job."""
    with (folder / "console.txt").open("wb") as console:
        command = [*_CONTAINED, sys.executable, *words]
        return subprocess.Popen(command, cwd=folder, env=os.environ | _ENVIRONMENT, stdout=console, stderr=console)


def run(words, folder):
    job = start(words, folder)
    try:
        if job.wait(300):
            raise failure(folder)
    finally:
        job.kill()


def failure(folder):
    return RuntimeError(f"the job failed:\n{(folder / 'console.txt').read_text()[-3000:]}")
