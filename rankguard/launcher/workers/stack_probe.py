"""What can be seen of ranks from outside: their sockets, and their stacks, which py-spy reads.

A signal would be cheaper, but it breaks the very wait that we want to see: torch's store client fails on EINTR.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePath

import psutil

from rankguard.faults.classify import PACKAGE_PATH, clip
from rankguard.proto import control_pb2 as pb

_PY_SPY_SECONDS = 10.0
_PY_SPY_PROCESSES = 4
_STACK_FRAMES = 40
_JOINS = (("/torch/distributed/", "init_process_group"), ("/jax/_src/distributed.py", "initialize"))
_WAITS_FOR_PEERS = (
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    f"{PACKAGE_PATH}worker/comm/peers.py",
    f"{PACKAGE_PATH}worker/frameworks/torch/collectives.py",
    f"{PACKAGE_PATH}proto/security/session.py",
    f"{PACKAGE_PATH}proto/sockets.py",
)


@dataclass(frozen=True)
class _Frame:
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return "/lib/python" not in self.file and not self.file.startswith("<")


def probe_ranks(leaders: Mapping[int, int], store_port: int, all_stacks: bool) -> list[pb.ProbeResult]:
    """`leaders` maps ranks to process ids. This takes a while, so call it in a thread."""
    trees = {rank: tree for rank, pid in leaders.items() if (tree := _tree(pid))}
    connected, at_store = _connections(trees, store_port)
    results = {rank: pb.ProbeResult(rank=rank, connected=rank in connected) for rank in trees}

    def read(rank: int) -> None:
        _describe(results[rank], trees[rank], rank in at_store)

    if all_stacks or len(connected) < len(trees):
        # While nobody waits, ranks that are at work need not be looked into.
        first = [rank for rank, tree in trees.items() if all_stacks or not any(map(_is_busy, tree))]
        with ThreadPoolExecutor(_PY_SPY_PROCESSES) as threads:
            list(threads.map(read, first))
            if any(seen.joining for seen in results.values()):
                list(threads.map(read, results.keys() - first))
    return list(results.values())


def group_by_stack(results: Iterable[pb.ProbeResult]) -> list[pb.StackGroup]:
    ranks_at = defaultdict(list)
    for result in results:
        unread = "with no Python stack that py-spy can read"
        if result.stopped:
            unread = f"stopped by a signal, {unread}"
        place = result.place if result.stack else unread
        ranks_at[place, result.stack].append(result.rank)
    return [pb.StackGroup(ranks=ranks, place=place, stack=stack) for (place, stack), ranks in ranks_at.items()]


def _tree(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        leader = psutil.Process(pid)
        return [leader, *leader.children(recursive=True)]
    return []


def _connections(trees: Mapping[int, list[psutil.Process]], store_port: int) -> tuple[set[int], set[int]]:
    """The ranks that are connected to the store or to each other, and those of them that use MASTER_PORT."""
    owners = {process.pid: rank for rank, tree in trees.items() for process in tree}
    sockets = [(owners[c.pid], c) for c in psutil.net_connections("tcp") if c.pid in owners]
    listeners = {c.laddr[1]: rank for rank, c in sockets if c.status == psutil.CONN_LISTEN and c.laddr}
    connected = set()
    at_store = set()
    for rank, connection in sockets:
        if connection.status == psutil.CONN_ESTABLISHED and connection.raddr:
            port = connection.raddr[1]
            if port == store_port:
                at_store.add(rank)
            if listeners.get(port, rank) != rank:  # the script may have chosen a port of its own
                connected |= {rank, listeners[port]}
    return connected | at_store, at_store


def _is_busy(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def _describe(result: pb.ProbeResult, tree: list[psutil.Process], at_store: bool) -> None:
    with contextlib.suppress(psutil.Error):
        process = next((p for p in tree if "python" in PurePath(p.exe()).name), tree[-1])
        stack = _main_stack(process.pid)
        if frames := [frame for frame in stack if not frame.file.startswith((PACKAGE_PATH, "<string>"))]:
            frame = next((frame for frame in reversed(frames) if frame.is_users), frames[-1])
            place = f"in {frame.function} ({PurePath(frame.file).name}:{frame.line})"
            lines = (f'  File "{f.file}", line {f.line}, in {f.function}' for f in frames[-_STACK_FRAMES:])
            result.stack = clip("\n".join(["Stack (most recent call last):", *lines]), 20_000)
            result.joining = any(file in f.file and f.function == name for f in frames for file, name in _JOINS)
            result.in_collective = any(folder in stack[-1].file for folder in _WAITS_FOR_PEERS)
        else:
            place = f"in process {process.pid} ({process.name()})"
            result.joining = at_store
        if process.status() == psutil.STATUS_STOPPED:
            place = f"stopped by a signal {place}"
            result.stopped = True
            # It is as good as absent.
            result.joining = False
            result.in_collective = False
            result.connected = False
        result.place = clip(place, 300)


def _main_stack(pid: int) -> list[_Frame]:
    """Outermost first. Empty if the process is not Python, or the system does not let us read it."""
    spy = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    command = [spy or "py-spy", "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PY_SPY_SECONDS, check=False
        )
        threads = json.loads(done.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    if not threads:
        return []
    # Python lists its newest thread first.
    main = next((thread for thread in threads if thread["thread_name"] == "MainThread"), threads[-1])
    return [_Frame(frame["filename"], frame["line"], frame["name"]) for frame in reversed(main["frames"])]
