"""The start of a worker process: wait for a rank, then run the script as `python SCRIPT` would.

python -m rankguard.launcher.bootstrap SOCKET_FD SCRIPT [ARGS...]
"""

import builtins
import faulthandler
import os
import socket
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

from rankguard.launcher.linux import die_with_parent
from rankguard.proto import control_pb2 as pb
from rankguard.proto import seat
from rankguard.proto.frames import receive_frame


def pose_as_script() -> int:
    """Gives `sys.argv` and `sys.path` the script's view, and returns the descriptor from the command line."""
    _, fd, *sys.argv = sys.argv
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    os.set_inheritable(int(fd), False)
    return int(fd)


def become_worker(socket_fd: int) -> None:
    link = socket.socket(fileno=socket_fd)
    try:
        assignment, fds = receive_frame(link, pb.Assignment)
    except (EOFError, ConnectionError):
        os._exit(0)  # a spare that was never needed
    die_with_parent()
    for fd in fds:
        os.set_inheritable(fd, False)
    stdout, stderr, page_fd, slots_fd, handover_fd = fds
    for fd, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    os.environ.update(assignment.environment)
    faulthandler.enable(all_threads=False)
    seat.current = seat.Seat(assignment, link.detach(), page_fd, slots_fd, handover_fd, os.getpid())
    _run_script(str(Path(sys.argv[0]).absolute()))


def _run_script(path: str) -> None:
    # Not runpy: it takes the module away again, and atexit handlers and pickle still need it.
    main = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    sys.modules["__main__"] = main
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    except Exception as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        sys.exit(1)


if __name__ == "__main__":
    become_worker(pose_as_script())
