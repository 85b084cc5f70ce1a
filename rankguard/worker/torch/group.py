"""torch's process groups: forming, aborting and freeing them."""

import atexit
import gc
import os
import socket
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType

import torch
import torch.distributed as dist

from rankguard.errors import UsageError
from rankguard.worker import native
from rankguard.worker.framework import Rendezvous
from rankguard.worker.torch import nccl, private
from rankguard.worker.torch.gloo import GlooStopper

_TIMEOUT = timedelta(minutes=30)


class TorchGroup:
    def __init__(self, backend: str | None) -> None:
        self._rank = int(os.environ.get("RANK", "0"))
        self._size = int(os.environ.get("WORLD_SIZE", "1"))
        self._backend = backend or ("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        self.uses_nccl = self.aborts_silently = "nccl" in self._backend
        self._nccl_abort: threading.Thread | None = None
        self.device = _claim_device() if self.uses_nccl else torch.device("cpu")
        self._lock = threading.Lock()  # the side thread must never hold the last reference to a group
        self._store: dist.Store | None = None
        self._store_endpoint = ("", 0)
        self._held: list[dist.ProcessGroup] = []
        self._stopper: GlooStopper | None = None
        self._joined_before = False

    def join(self, rendezvous: Rendezvous | None) -> None:
        if rendezvous is not None:
            self._join_supervised(rendezvous)
        elif not dist.is_initialized():
            alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(self._backend, **alone)  # type: ignore[arg-type]
            atexit.register(self.leave)

    def abort(self, first: bool) -> None:
        if first or self._stopper is None:
            self._stopper = GlooStopper(self._size)
            with self._lock:
                self._held += private.all_groups()
            if self.uses_nccl and dist.is_initialized():
                self._nccl_abort = nccl.start_abort()
        forming = not first and _is_forming(sys._current_frames()[threading.main_thread().ident or 0])
        self._stopper.sweep(forming)
        for fd, inode in native.sockets():
            native.on_socket(fd, inode, self._cut_if_store_client)

    def leave(self) -> None:
        if self._nccl_abort:
            self._nccl_abort.join()
        # A group's destructor waits for gloo's threads, which may need the GIL. Freed by DDP's reducer,
        # it would hold the GIL meanwhile and freeze the process; freed from Python, it lets go of it.
        with self._lock:
            self._held += private.all_groups()
            if dist.is_initialized():
                dist.destroy_process_group()
            private.reset_group_names()
        gc.collect()
        with self._lock:
            last, self._held = self._held, []
        last.clear()
        self._store = None

    def exchange(self, numbers: Sequence[int], timeout: float) -> list[list[int]]:
        mine = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        gathered = [torch.empty_like(mine) for _ in range(self._size)]
        dist.all_gather(gathered, mine)
        return [row.tolist() for row in gathered]

    def collectives(self) -> tuple[int, int]:
        with self._lock:
            counts = [private.collectives_begun(group) for group in self._held or private.all_groups()]
        return counts[0] if counts else 0, sum(counts)  # the world group comes first

    def synchronize(self) -> None:
        if torch.cuda.is_initialized():  # a job may use gloo and a GPU
            torch.cuda.synchronize()

    def silent_failure(self) -> str | None:
        if not self.uses_nccl:
            return None
        with self._lock:
            errors = [private.backend_error(group, self.device) for group in private.all_groups()]
        return next((f"NCCL reports {error} on one of this rank's groups" for error in errors if error), None)

    def waits_for_peers(self, frame: FrameType) -> bool:
        places = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/")
        return any(place in frame.f_code.co_filename for place in places)

    def _join_supervised(self, rendezvous: Rendezvous) -> None:
        self._store_endpoint = (rendezvous.address, rendezvous.port)
        if not self._joined_before:
            self._joined_before = True
            if dist.is_initialized():
                raise UsageError("the script calls init_process_group() itself; remove that, rankguard forms the group")
            if self.uses_nccl:
                nccl.configure()
            atexit.register(self.leave)
        listener = rendezvous.listener
        if listener:
            listener.setblocking(False)
        self._store = dist.TCPStore(
            rendezvous.address,
            rendezvous.port,
            is_master=listener is not None,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,  # or it would listen on all interfaces
        )
        excepthook = sys.excepthook  # torch wraps it anew for each world group
        try:
            dist.init_process_group(
                self._backend, store=self._store, rank=self._rank, world_size=self._size, timeout=_TIMEOUT
            )
        finally:
            sys.excepthook = excepthook

    def _cut_if_store_client(self, sock: socket.socket) -> None:
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            address, port, *_ = sock.getpeername()
            if (address.removeprefix("::ffff:"), port) == self._store_endpoint:
                sock.shutdown(socket.SHUT_RDWR)


def _claim_device() -> torch.device:
    local_rank, devices = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if local_rank >= devices:
        raise UsageError(
            f"NCCL needs a CUDA device for each rank, and this host has {devices}; "
            "start fewer ranks, or pass backend='gloo' to rankguard.resilient"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _is_forming(frame: FrameType) -> bool:
    return frame.f_code.co_name == private.GROUP_MAKER
