"""The fork server: imports the framework once, never touches a device, and forks workers."""

import atexit
import contextlib
import gc
import importlib
import importlib.util
import os
import socket
import sys
from collections.abc import Iterable, Sequence

from rankguard.faults import classify
from rankguard.launcher.bootstrap import libraries
from rankguard.launcher.bootstrap.backup import try_with_backup
from rankguard.launcher.bootstrap.drivers import started_driver
from rankguard.launcher.bootstrap.fork_check import ForkCheck
from rankguard.launcher.bootstrap.library_loader import LibraryLoader
from rankguard.launcher.bootstrap.runner import set_argv_and_path
from rankguard.launcher.bootstrap.worker_main import AGENT_FD, LOG_FD, become_worker
from rankguard.launcher.system.linux import die_with_parent
from rankguard.proto import control_pb2 as pb
from rankguard.proto.frames import receive_frame, send_frame

_AUTHKEY_BYTES = 32


def main() -> None:
    die_with_parent()
    for standard in (1, 2):
        os.dup2(LOG_FD, standard)
    os.close(LOG_FD)
    command = sys.argv[1:]
    os.set_inheritable(AGENT_FD, False)
    with socket.socket(fileno=AGENT_FD) as agent:
        preload, _ = receive_frame(agent, pb.Preload)
        set_argv_and_path(command)
        fork_check = ForkCheck(preload.presets)
        worker_socket = _serve(agent, preload, fork_check)
    if worker_socket is not None:
        become_worker(worker_socket, command, fork_check)


def _serve(agent: socket.socket, preload: pb.Preload, fork_check: ForkCheck) -> int | None:
    """Returns a new worker's socket in that worker, and None in the fork server once the agent is done."""
    refusal = _preload(preload, fork_check)
    loader = LibraryLoader(preload, fork_check)
    if refusal is None:
        loader.load_foreseen()
    classify.compile_patterns()
    # Other packages may read RANK when they are imported, so only these are imported on request with no check.
    packages = {"numpy", "jaxlib", *(name.partition(".")[0] for name in preload.modules), *preload.frameworks}
    if not (preload.compiler or "torch" in preload.modules):
        packages.discard("torch")
    while True:
        gc.freeze()  # keeps the workers' collections cheap, and these pages shared
        try:
            request, fds = receive_frame(agent, pb.ForkServerRequest)
        except EOFError:
            return None
        if request.HasField("import_modules"):
            names = [name for name in request.import_modules.names if name.partition(".")[0] in packages]
            _import_until_driver([name for name in names if name not in sys.modules], fork_check)
            loader.load_reported(request.import_modules.names)
            send_frame(agent, pb.ForkServerReply())
        elif refusal is not None:
            send_frame(agent, refusal)
        elif pid := _fork_orphan():
            os.close(fds[0])
            send_frame(agent, pb.ForkServerReply(pid=pid))
        else:
            _reseed()
            _unfreeze_at_exit_for_nanobind()
            return fds[0]


def _preload(preload: pb.Preload, fork_check: ForkCheck) -> pb.ForkServerReply | None:
    """Returns the answer to every request for a worker, if none can be forked."""
    frameworks = list(filter(importlib.util.find_spec, preload.frameworks))
    modules = ["numpy", *frameworks, *preload.modules] if frameworks else preload.modules
    for name in modules:
        try:
            fork_check.preload(name)
        except Exception as error:
            problem = f"cannot preload {name}: {type(error).__name__}: {error} (see --preload and --no_preload)"
            return pb.ForkServerReply(error=problem)
        if driver := started_driver():
            return pb.ForkServerReply(cold_start=f"importing {name} starts {driver}")
    if "jax" in frameworks:
        _try_importing(["rankguard.worker.frameworks.jax.adapter"], fork_check)
    if "torch" in frameworks:
        _try_importing(["rankguard.worker.frameworks.torch.adapter"], fork_check)
        if preload.compiler:  # the first optimizer imports it, which takes as long as torch itself
            _try_importing(["torch._dynamo"], fork_check)
    if driver := started_driver():
        return pb.ForkServerReply(cold_start=f"importing the framework's modules starts {driver}")
    return None


def _import_until_driver(modules: Sequence[str], fork_check: ForkCheck) -> None:
    """Leaves out the first module that starts a driver, and those after it, which may import that one."""

    def first_to_start_driver() -> str:
        with fork_check.script_environment():
            for name in modules:
                if name not in sys.modules:
                    _try_import(name)
                    if started_driver():
                        return name
        return ""

    if modules and (name := try_with_backup(first_to_start_driver)):
        print(f"the fork server leaves the import of {name} to each worker, since it starts a driver", file=sys.stderr)
        _import_until_driver(modules[: modules.index(name)], fork_check)


def _try_importing(modules: Iterable[str], fork_check: ForkCheck) -> None:
    with fork_check.script_environment():
        for name in modules:
            _try_import(name)


def _try_import(module: str) -> None:
    with contextlib.suppress(Exception):  # some are made at run time and cannot be imported by name
        importlib.import_module(module)


def _fork_orphan() -> int:
    """Forks twice, so that the agent adopts the worker and sees its exit. Returns 0 in the worker."""
    reader, writer = os.pipe()
    if intermediate := os.fork():
        os.close(writer)
        os.waitpid(intermediate, 0)
        with os.fdopen(reader, "rb") as pipe:
            return int(pipe.read())
    os.close(reader)
    if os.fork():
        os._exit(0)
    os.setsid()  # before the agent hears of it, which may change the priority of its session
    os.write(writer, b"%d" % os.getpid())
    os.close(writer)
    return 0


def _unfreeze_at_exit_for_nanobind() -> None:
    """nanobind, which triton is built with, prints each frozen object as a leak. Without it, the exit stays quick."""
    if any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
        atexit.register(gc.unfreeze)


def _reseed() -> None:
    """A fresh process has seeds of its own. Python's `random` sees to that itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    for name in ("multiprocessing", "multiprocess"):  # datasets uses the second
        if module := sys.modules.get(name):
            module.current_process().authkey = os.urandom(_AUTHKEY_BYTES)
    libraries.reseed()
