"""A backend for CPU tensors that acts as NCCL does, so that a job takes the code that it takes on GPUs.

To run one job over it, pass `**fake_nccl.variables()` to `launch`, `start` or `train`. With TEST_NCCL=nccl or
TEST_NCCL=nccl2 in pytest's environment, every job that `launching.start` starts runs over it. gloo carries the data,
so the bits are those of the references, which run over gloo under torchrun.

It follows the source of torch's ProcessGroupNCCL and nccl2, and of NCCL itself:

- A call and its wait() return at once. The host waits where an operator needs the result, where it reads any tensor
  with numpy(), tolist() or item(), and where it synchronises. No signal handler runs during such a wait.
- A kernel runs after those that the stream was told to wait for, on whatever group.
- A kernel whose peer is gone never ends. The old backend raises nothing, and only get_error() shows it. nccl2 also
  raises from the next call or wait, with its own texts.
- An abort ends its group's kernels with finite garbage in their results. It then waits for all other kernels of the
  process, and for every graph that has captured one of its calls to be freed.
- The old backend makes a communicator in the first call, and one more for each pair that sends outside a batch. nccl2
  makes one in its constructor. Both block, and once the id has come through the store nothing ends that wait.
- Sends, receives and a graph's replay do not move the sequence number.
- A batch that was begun and never ended holds back all later calls of its thread.

A real device would also queue the operators that follow a collective, and let the host run further ahead.
"""

import fcntl
import functools
import hashlib
import os
import subprocess
import sysconfig
import tempfile
from importlib.metadata import distribution
from pathlib import Path

_FOLDER = Path(__file__).parent
_SOURCES = [_FOLDER / "backend.cpp", _FOLDER / "device.h"]


def variables(kind="nccl", errors="noted", peer_abort="stuck", bug=""):
    """
    `errors="unseen"` leaves a dead peer out of get_error(), as over NVLink.
    `peer_abort="garbage"` lets a peer's abort end this rank's kernels too.
    `bug` names one of planted_bugs.py.
    """
    path = [_FOLDER / "site", _FOLDER.parent, library().parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, path)), "TEST_FAKE_NCCL": f"{kind},{errors},{peer_abort},{bug}"}


@functools.cache
def library():
    """Compiled once for these sources and this torch, which takes about a minute."""
    torch = distribution("torch")
    root = Path(torch.locate_file("torch"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES) + os.fsencode(root / torch.version))
    folder = Path(tempfile.gettempdir(), f"rankguard-fake-nccl-{os.getuid()}-{digest.hexdigest()[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    target = folder / "fake_nccl_backend.so"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
            command += ["-DUSE_DISTRIBUTED", f"-I{root}/include", f"-I{sysconfig.get_path('include')}", _SOURCES[0]]
            command += [f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python", "-o", folder / "unfinished"]
            subprocess.run(command, check=True)
            (folder / "unfinished").rename(target)
    return target
