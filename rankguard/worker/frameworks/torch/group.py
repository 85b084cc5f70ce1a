"""torch's process groups: forming, aborting and freeing them."""

import atexit
import gc
import os
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would hold the first world group for good

from rankguard.common import rejoining
from rankguard.errors import UsageError
from rankguard.worker.comm import gloo_threads
from rankguard.worker.comm.gloo_abort import GlooStopper
from rankguard.worker.frameworks.interface import GroupRendezvous
from rankguard.worker.frameworks.torch import nccl, own_calls, private
from rankguard.worker.frameworks.torch.store import cut_store, open_store
from rankguard.worker.system.stacks import main_frame

R = TypeVar("R")

_TIMEOUT = timedelta(days=7)  # the controller finds hangs, and knows who is to blame


class TorchGroup:
    rejoins = True
    cannot_be_aborted = False

    def __init__(self, backend: str | None) -> None:
        self._rank = int(os.environ.get("RANK", "0"))
        self._size = int(os.environ.get("WORLD_SIZE", "1"))
        default = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        self._backend = backend or own_calls.backend_of_script() or default
        self._uses_nccl = "nccl" in self._backend
        self.aborts_silently = self._uses_nccl
        self._nccl_abort: threading.Thread | None = None
        self.device = _claim_device() if self._uses_nccl else torch.device("cpu")
        self._lock = threading.Lock()  # the monitor thread must never hold the last reference to a group
        self._store: dist.Store | None = None
        self._rendezvous: GroupRendezvous | None = None
        self._held: list[dist.ProcessGroup] = []
        self._stopper: GlooStopper | None = None
        self._calls: own_calls.CallsInFunction | None = None

    def join(self, rendezvous: GroupRendezvous | None) -> None:
        if rendezvous is not None:
            self._join_supervised(rendezvous)
            return
        if not dist.is_initialized():
            alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(self._backend, **alone)  # type: ignore[arg-type]
            atexit.register(self._leave_for_good)
        else:  # the script's own, which an exit handler of the script may still use
            atexit.register(gloo_threads.wait_until_idle)
        self._size = dist.get_world_size()

    def run_function(self, function: Callable[[], R]) -> R:
        self._calls = own_calls.CallsInFunction(self._destroy_sub_group)
        return self._calls.run(function)

    def release(self) -> None:
        assert self._calls
        if self._rendezvous:
            atexit.register(own_calls.allow_repeated_destroy)  # the last to be registered runs first
        if self._calls.destroys_world:
            self._leave_for_good()
            return
        for group in self._calls.put_off:
            self._destroy_sub_group(dist.destroy_process_group, group)
        self._calls = None

    def abort(self, first: bool) -> None:
        if first or self._stopper is None:
            self._stopper = GlooStopper(private, self._size)
            with self._lock:
                self._held += private.all_groups()
                if self._calls:
                    self._calls.show_world()
            if self._uses_nccl and dist.is_initialized():
                self._nccl_abort = nccl.start_abort()
        forming = not first and _is_forming(main_frame())
        self._stopper.sweep(forming)
        if self._rendezvous:
            cut_store(self._rendezvous)

    def leave(self) -> None:
        if self._nccl_abort:
            self._nccl_abort.join()
        # A group's destructor waits for gloo's threads, which may need the GIL. Freed by DDP's reducer,
        # it would hold the GIL meanwhile and freeze the process; freed from Python, it lets go of it.
        with self._lock:
            self._held += private.all_groups()
            if self._calls:
                self._calls.show_world()
            self._calls = None
            if dist.is_initialized():
                dist.destroy_process_group()
            private.reset_group_names()
        gc.collect()
        with self._lock:
            last = self._held
            self._held = []
        last.clear()
        self._store = None

    def finish_leaving(self) -> None:
        if self._uses_nccl:  # it allocates outside torch's cache, which has all memory after running out of it
            torch.cuda.empty_cache()

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        mine = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        gathered = [torch.empty_like(mine) for _ in range(self._size)]
        dist.all_gather(gathered, mine, private.all_groups()[0])  # the script may have destroyed the default group
        return [row.tolist() for row in gathered]

    def collectives(self) -> tuple[int, int]:
        with self._lock:
            counts = [private.collectives_begun(group) for group in self._held or private.all_groups()]
        on_world = counts[0] if counts else 0  # the world group comes first
        return on_world, sum(counts)

    def synchronize(self) -> None:
        if torch.cuda.is_initialized():  # a job may use gloo and a GPU
            torch.cuda.synchronize()

    def drain(self) -> None:
        self.synchronize()

    def silent_failure(self) -> str | None:
        if not self._uses_nccl:
            return None
        with self._lock:
            errors = [private.backend_error(group, self.device) for group in private.all_groups()]
        return next((f"NCCL reports {error} on one of this rank's groups" for error in errors if error), None)

    def waits_for_peers(self, frame: FrameType) -> bool:
        places = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/")
        return any(place in frame.f_code.co_filename for place in places) or (self._uses_nccl and nccl.waits_in(frame))

    def awaited(self, frame: FrameType, since: int) -> int:
        return self.collectives()[0] - since if self.waits_for_peers(frame) else 0

    def _leave_for_good(self) -> None:
        """A group that the script still holds keeps its threads."""
        self.leave()
        gloo_threads.wait_until_idle()

    def _destroy_sub_group(self, destroy: Callable[..., None], group: dist.ProcessGroup) -> None:
        with self._lock:
            destroy(group)
        gloo_threads.wait_until_idle()

    def _join_supervised(self, rendezvous: GroupRendezvous) -> None:
        first = self._rendezvous is None
        self._rendezvous = rendezvous
        if first:
            rejoining.until_function.close()
            if dist.is_initialized():
                own_calls.check_group_before_function(self._rank, self._size, self._backend)
                self.leave()
            if self._uses_nccl:
                nccl.configure()
                if warning := nccl.version_warning(torch.cuda.nccl.version()):
                    rendezvous.advise(warning)
            atexit.register(self._leave_for_good)
        self._store = open_store(rendezvous, _TIMEOUT)
        excepthook = sys.excepthook  # torch wraps it anew for each world group
        try:
            dist.init_process_group(
                self._backend, store=self._store, rank=self._rank, world_size=self._size, timeout=_TIMEOUT
            )
        finally:
            sys.excepthook = excepthook


def _claim_device() -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    devices = torch.cuda.device_count()
    if local_rank >= devices:
        raise UsageError(
            f"NCCL needs a CUDA device for each rank, and this host has {devices}; "
            "start fewer ranks, or pass backend='gloo' to rankguard.resilient"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _is_forming(frame: FrameType) -> bool:
    return frame.f_code.co_name == private.GROUP_MAKER
