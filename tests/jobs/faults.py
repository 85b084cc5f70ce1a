"""Injects faults into a test job at named points, each once, and records what each rank did."""

import ctypes
import hashlib
import json
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

OUT = Path(os.environ["TEST_OUT"])
PLANNED = json.loads(os.environ.get("TEST_FAULTS", "[]"))

ERRORS = {
    "device": lambda: RuntimeError("UCEError: device memory, error_code=507053"),
    "sticky": lambda: RuntimeError("CUDA error: an illegal memory access was encountered"),
    "communication": lambda: RuntimeError("HCCEError: retry failed"),
    "memory": lambda: RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "result": lambda: RuntimeError("TREError: the gradient norm spiked"),
    "user": lambda: ValueError("a passing mistake"),
}
SIGNALS = {"exit": signal.SIGKILL, "segfault": signal.SIGSEGV, "freeze": signal.SIGSTOP}

weights_to_corrupt = []
optimizers = []


def own_rank():
    return int(os.environ.get("RANK", "0"))


def __getattr__(name):
    """RANK is read late, since a standby would wait there."""
    if name != "RANK":
        raise AttributeError(name)
    return own_rank()


def due(point, step=None):
    """The kind of fault that is due on this rank here and now, if any."""
    for index, (kind, rank, planned_point, planned_step) in enumerate(PLANNED):
        if planned_point == point and planned_step in (None, step) and rank == own_rank():
            try:
                (OUT / f"injected_{index}").touch(exist_ok=False)
            except FileExistsError:
                continue
            return kind
    return None


def at(point, step=None):
    kind = due(point, step)
    if kind in SIGNALS:
        os.kill(os.getpid(), SIGNALS[kind])
    elif kind == "cut":
        cut_links()
    elif kind in ("make_aborts_hang", "die_in_next_init"):
        getattr(sys.modules["fake_nccl_backend"], kind)()
    elif kind == "sleep":
        threading.Event().wait()
    elif kind == "greedy":
        _hoard = b"x" * (200 << 20)
        (OUT / "grown").touch()
        threading.Event().wait()
    elif kind == "block_signals":
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        threading.Event().wait()
    elif kind == "hold_gil":
        ctypes.PyDLL(None).sleep(3600)  # keeps the GIL
    elif kind == "hold":
        while not (OUT / "go").exists():
            time.sleep(0.005)
    elif kind == "delay":
        time.sleep(float(os.environ["TEST_DELAY"]))
    elif kind == "nan_weight":
        weights_to_corrupt[-1].data[0] = float("nan")
    elif kind in ("flip", "flip_moment"):
        weight = weights_to_corrupt[-1]
        tensor = weight.data if kind == "flip" else optimizers[-1].state[weight]["exp_avg_sq"]
        tensor.view(sys.modules["torch"].int32)[0] ^= 1 << 12
    elif kind:
        if kind == "device":
            for tensor in weights_to_corrupt:
                tensor.data.fill_(123.0)
        raise ERRORS[kind]()


def cut_links():
    """A real link failure: this process's own TCP connections all break."""
    import psutil

    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            with socket.socket(fileno=os.dup(connection.fd)) as sock:
                sock.shutdown(socket.SHUT_RDWR)


def trace(what, **fields):
    with (OUT / "trace.jsonl").open("a") as file:
        file.write(json.dumps({"what": what, "rank": own_rank(), "pid": os.getpid(), **fields}) + "\n")


def digest(value):
    torch = sys.modules.get("torch")  # a JAX job has none
    if hasattr(value, "state_dict"):
        return digest(value.state_dict())
    if torch and isinstance(value, torch.Tensor):
        data = value.detach().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, dict):
        data = repr(sorted((str(key), digest(item)) for key, item in value.items())).encode()
    elif isinstance(value, list | tuple):
        data = repr([digest(item) for item in value]).encode()
    else:
        data = repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def save_result(name, items):
    result = {key: digest(value) for key, value in items.items()}
    (OUT / f"result_{name}_{own_rank()}.json").write_text(json.dumps(result))


def end_without_shutdown():
    """For a reference run. Under torchrun, a group that a library still holds may abort as Python shuts down."""
    import psutil

    if "RANK" in os.environ and "MS_ROLE" not in os.environ:
        sys.modules["torch"].distributed.barrier()
        for child in psutil.Process().children():
            child.kill()
        os._exit(0)
