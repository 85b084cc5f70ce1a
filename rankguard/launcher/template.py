"""The warm template: imports the framework once, never touches a device, and forks workers.

python -m rankguard.launcher.template MODULES SOCKET_FD SCRIPT [ARGS...]
"""

import contextlib
import gc
import importlib
import importlib.util
import os
import socket
import sys

from rankguard.launcher.bootstrap import become_worker, pose_as_script
from rankguard.launcher.linux import die_with_parent
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import receive_frame, send_frame

# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_TORCH_MODULES = ("torch", "torch._dynamo", "rankguard.worker.torch.adapter")


def serve(agent: socket.socket, listed: list[str]) -> int | None:
    """Returns a new worker's socket in that worker, and None in the template once the agent is done."""
    modules = [*(_TORCH_MODULES if importlib.util.find_spec("torch") else ()), *listed]
    problem = _preload(modules)
    # Other packages may read RANK when they are imported, so only these are ever learnt.
    packages = {"numpy", *(name.partition(".")[0] for name in modules)}
    while True:
        gc.freeze()  # keeps the workers' collections cheap, and these pages shared
        try:
            request, fds = receive_frame(agent, pb.TemplateRequest)
        except EOFError:
            return None
        if request.HasField("learn"):
            _learn([name for name in request.learn.names if name.partition(".")[0] in packages])
            send_frame(agent, pb.TemplateReply())
        elif problem:
            send_frame(agent, pb.TemplateReply(error=problem))
        elif pid := _fork_orphan():
            os.close(fds[0])
            send_frame(agent, pb.TemplateReply(pid=pid))
        else:
            _reseed()
            os.set_inheritable(fds[0], False)
            return fds[0]


def _preload(modules: list[str]) -> str:
    for name in modules:
        try:
            importlib.import_module(name)
        except Exception as error:
            return f"cannot preload {name}: {type(error).__name__}: {error} (see --preload and --no_preload)"
    return ""


def _learn(modules: list[str]) -> None:
    for name in modules:
        with contextlib.suppress(Exception):  # some are made at run time and cannot be imported by name
            importlib.import_module(name)


def _fork_orphan() -> int:
    """Forks twice, so that the agent adopts the worker and sees its exit. Returns 0 in the worker."""
    reader, writer = os.pipe()
    if go_between := os.fork():
        os.close(writer)
        os.waitpid(go_between, 0)
        with os.fdopen(reader, "rb") as pipe:
            return int(pipe.read())
    os.close(reader)
    if worker := os.fork():
        os.write(writer, b"%d" % worker)
        os._exit(0)
    os.setsid()
    os.close(writer)
    return 0


def _reseed() -> None:
    """A fresh process has seeds of its own. Python's `random` sees to that itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


if __name__ == "__main__":
    die_with_parent()
    listed = sys.argv.pop(1).split()
    with socket.socket(fileno=pose_as_script()) as agent:
        worker_socket = serve(agent, listed)
    if worker_socket is not None:
        become_worker(worker_socket)
