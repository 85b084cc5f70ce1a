"""torch's process groups: forming, aborting and freeing them."""

import atexit
import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would hold the first world group for good

from rankguard.common import rejoining, torch_versions
from rankguard.errors import UsageError
from rankguard.faults.kinds import IN_UNCOUNTED_WAIT
from rankguard.worker.comm import gloo_threads
from rankguard.worker.comm.gloo_abort import GlooStopper
from rankguard.worker.comm.gloo_links import GlooLinks
from rankguard.worker.frameworks.interface import CollectiveHandler, GroupRendezvous
from rankguard.worker.frameworks.torch import collectives, nccl, own_calls, private
from rankguard.worker.frameworks.torch.device_link import NcclLink
from rankguard.worker.frameworks.torch.graphs import Graphs
from rankguard.worker.frameworks.torch.handles import GroupHandles, are_alike
from rankguard.worker.frameworks.torch.nccl_groups import NcclGroups
from rankguard.worker.frameworks.torch.state.staging import side_stream
from rankguard.worker.frameworks.torch.store import cut_store, open_store
from rankguard.worker.frameworks.torch.stream_probe import StreamProbe
from rankguard.worker.system.stacks import main_frame

R = TypeVar("R")

_TIMEOUT = timedelta(days=7)  # the controller finds hangs, and knows who is to blame


class TorchGroup:
    rejoins = True
    outlives_generation = True
    cannot_be_aborted = False

    def __init__(self, backend: str | None) -> None:
        self._size = int(os.environ.get("WORLD_SIZE", "1"))
        self._backend = backend or own_calls.backend_of_script() or nccl.default_backend()
        nccl_device = nccl.device_type_in(self._backend)
        self._uses_nccl = nccl_device is not None
        self.device_type = nccl_device or "cpu"
        self.aborts_silently = self._uses_nccl
        self._device_api: Any = torch.get_device_module(nccl_device or "cuda")  # a job may use gloo and a GPU
        self._lock = threading.Lock()  # the monitor thread must never hold the last reference to a group
        self._nccl = NcclGroups(self._nccl_device, self._lock)
        self.graphs = Graphs(lambda: self.collectives()[1])
        self._has_freed_graphs = False  # since the function was entered
        self._interceptor = collectives.Interceptor(lambda: self.graphs.is_capturing)
        self._stream_probe = StreamProbe(self.graphs)
        self._writes_done: Any = None  # an event
        self._watching = contextlib.ExitStack()
        self._handles: GroupHandles | None = None  # under `rankguard run`
        self._is_connected = False
        self._store: dist.Store | None = None
        self._joins = 0  # in this generation
        self._rendezvous: GroupRendezvous | None = None
        self._stopper: GlooStopper | None = None
        self._gloo_links = GlooLinks(private)  # of the world group
        self._calls: own_calls.CallsInFunction | None = None

    @functools.cached_property
    def device(self) -> torch.device:
        return _claim_device(self.device_type) if self._uses_nccl else torch.device("cpu")

    def prepare(self) -> None:
        rejoining.until_function.close()
        if dist.is_initialized():
            own_calls.check_group_before_function(_own_rank(), self._size, self._backend)
            self._destroy_all()
        if self._uses_nccl:
            nccl.configure()
            self._watching.enter_context(self._interceptor.counting_sends_and_receives())
            self._watching.enter_context(self._interceptor.counting_waits())
        self._watching.enter_context(self.graphs.watching())
        atexit.register(self._leave_for_good)
        self._handles = GroupHandles(self._backend, self._size, _TIMEOUT, self._lock, self._nccl)

    def guarding_rank(self, await_rank: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        def await_and_set() -> None:
            await_rank()
            if self._handles:  # a thread of the script's may come here before the main thread has joined
                self._handles.set_rank(_own_rank())

        return private.calling_before_rank(await_and_set)

    def join(self, rendezvous: GroupRendezvous | None) -> None:
        if rendezvous is not None:
            self._join_supervised(rendezvous)
            return
        self._is_connected = True
        self.device  # noqa: B018 (NCCL needs it claimed)
        if not dist.is_initialized():
            alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(self._backend, **alone)  # type: ignore[arg-type]
            self._watching.enter_context(self.graphs.watching())
            atexit.register(self._leave_for_good)
        else:  # the script's own, which an exit handler of the script may still use
            atexit.register(gloo_threads.wait_until_idle)
        self._size = dist.get_world_size()

    def device_link(self) -> NcclLink | None:
        return NcclLink(self.device, self.synchronize_all) if self._uses_nccl else None

    def describe_sub_groups(self) -> list[int]:
        assert self._handles
        return self._handles.describe()

    def join_sub_groups(self, descriptions: Sequence[list[int]]) -> bool:
        assert self._handles
        if not are_alike(descriptions):
            return False
        self._handles.connect_sub_groups(self._store_for_join())
        return True

    def intercepting(self, handler: CollectiveHandler) -> contextlib.AbstractContextManager[None]:
        return self._interceptor.intercepting(handler)

    @contextlib.contextmanager
    def without_peers(self) -> Iterator[None]:
        with private.making_unconnected_groups(), collectives.receiving_own_objects():
            yield

    def run_function(self, function: Callable[[], R]) -> R:
        self._calls = own_calls.CallsInFunction(self._destroy_sub_group)
        return self._calls.run(function)

    def release(self) -> None:
        assert self._calls
        self._watching.close()
        if self._handles:
            self._handles.close()
            self._handles = None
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
        self._nccl.abort()
        forming = not first and _is_forming(main_frame())
        self._stopper.sweep(forming)
        if self._rendezvous:
            cut_store(self._rendezvous)

    def disconnect(self) -> None:
        assert self._handles
        self._close_nccl()
        with self._lock:
            self._is_connected = False
        self._handles.disconnect()
        if self._uses_nccl:  # it allocates outside torch's cache, which has all memory after running out of it
            self._device_api.empty_cache()

    def obstacle_to_staying(self) -> str | None:
        return "its CUDA graphs hold collectives, and must be captured again" if self._has_freed_graphs else None

    def leave(self) -> None:
        assert self._handles
        if self._calls:
            self._calls.show_world()
        self._calls = None
        self._has_freed_graphs = False
        self._handles.destroy_sub_groups()
        gc.collect()

    def finish_leaving(self) -> None:
        if self._uses_nccl:
            self._device_api.empty_cache()

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        mine = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        gathered = [torch.empty_like(mine) for _ in range(self._size)]
        dist.all_gather(gathered, mine, private.all_groups()[0])  # the script may have destroyed the default group
        return [row.tolist() for row in gathered]

    def collectives(self) -> tuple[int, int]:
        with self._lock:
            counts = [private.collectives_begun(group) for group in private.all_groups() if self._is_connected]
        on_world = counts[0] if counts else 0  # the world group comes first
        uncounted = self._interceptor.sends_and_receives + self._interceptor.waits + self.graphs.replays
        unawaited = private.unawaited_results() if self._uses_nccl else 0  # each counts once it is waited for
        return on_world, sum(counts) + uncounted - unawaited

    def synchronize(self) -> None:
        if self._device_api.is_initialized():
            self._stream_probe.stream = self._device_api.current_stream()
            finished = self._device_api.Event()
            finished.record()
            finished.synchronize()

    def synchronize_all(self) -> None:
        if self._device_api.is_initialized():
            self._device_api.synchronize()

    def drain(self) -> None:
        self._close_nccl()
        self.synchronize_all()

    def note_writes(self) -> None:
        if self._uses_nccl:
            self._writes_done = self._device_api.current_stream().record_event()

    @contextlib.contextmanager
    def passing_stuck_work(self) -> Iterator[None]:
        if not self._uses_nccl:
            yield
            return
        self._device_api.set_device(self.device)
        stream = side_stream(self.device)
        if self._writes_done is not None:  # a device that has hung in an update holds only half of it
            stream.wait_event(self._writes_done)
        with self._device_api.stream(stream):
            yield

    def silent_failure(self) -> str | None:
        error = self._nccl.noted_error() if self._is_connected else None
        return error and f"NCCL reports {error} on one of this rank's groups"

    def is_broken(self) -> bool:
        return self._is_connected and bool(self.silent_failure() or self._gloo_links.any_lost())

    def waits_for_peers(self, frame: FrameType) -> bool:
        if frame.f_code is collectives.TorchCollective.wait.__code__:
            return True
        if self._is_held_up(frame):
            return True
        places = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/")
        return any(place in frame.f_code.co_filename for place in places)

    def awaited(self, frame: FrameType, since: int) -> int:
        begun = self.collectives()[0] - since if self.waits_for_peers(frame) else 0
        return IN_UNCOUNTED_WAIT if not begun and self._is_held_up(frame) else begun

    def _is_held_up(self, frame: FrameType) -> bool:
        return self._uses_nccl and self._stream_probe.is_held_up((self.collectives(), frame.f_code, frame.f_lasti))

    def _nccl_device(self) -> torch.device:
        return self.device if self._uses_nccl else torch.device("cuda", torch.cuda.current_device())

    def _close_nccl(self) -> None:
        self._has_freed_graphs |= self.graphs.free()
        self._nccl.close()

    def _leave_for_good(self) -> None:
        """A group that the script still holds keeps its threads."""
        self.graphs.free()  # NCCL would wait for that, and a compiled function keeps its graphs to the end
        self._destroy_all()
        gloo_threads.wait_until_idle()

    def _destroy_all(self) -> None:
        # A group's destructor waits for gloo's threads, which may need the GIL. Freed by DDP's reducer,
        # it would hold the GIL meanwhile and freeze the process; freed from Python, it lets go of it.
        with self._lock:
            groups = private.all_groups()
            if self._calls:
                self._calls.show_world()
            self._calls = None
            if dist.is_initialized():
                dist.destroy_process_group()
            private.reset_group_names(0)
        gc.collect()
        groups.clear()
        self._store = None

    def _destroy_sub_group(self, destroy: Callable[..., None], group: dist.ProcessGroup) -> None:
        with self._lock:
            destroy(group)
        gloo_threads.wait_until_idle()

    def _join_supervised(self, rendezvous: GroupRendezvous) -> None:
        assert self._handles
        if self._rendezvous is None:
            self._handles.set_rank(_own_rank())
            if warning := torch_versions.warning(torch.__version__):
                rendezvous.advise(warning)
            self.device  # noqa: B018 (NCCL needs it claimed)
            if self._uses_nccl and (warning := nccl.version_warning(torch.cuda.nccl.version())):
                rendezvous.advise(warning)
        if rendezvous is not self._rendezvous:
            self._rendezvous = rendezvous
            self._joins = 0
            if self._uses_nccl:
                self._nccl.agree_on_used_groups(rendezvous.exchange)
            self._store = open_store(rendezvous, _TIMEOUT)
        self._nccl.open()
        with self._gloo_links.noting():
            self._handles.connect_world(self._store_for_join())
        with self._lock:
            self._is_connected = True

    def _store_for_join(self) -> dist.Store:
        """The ranks may have to connect twice in one generation."""
        assert self._store
        self._joins += 1
        return dist.PrefixStore(f"join {self._joins}", self._store)


def _own_rank() -> int:
    return int(os.environ.get("RANK", "0"))


def _claim_device(kind: str) -> torch.device:
    api: Any = torch.get_device_module(kind)
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if local_rank >= api.device_count():
        raise UsageError(
            f"NCCL needs a CUDA device for each rank, and this host has {api.device_count()}; "
            "start fewer ranks, or pass backend='gloo' to rankguard.resilient"
        )
    api.set_device(local_rank)
    api.init()
    return torch.empty(0, device=torch.device(kind, local_rank)).device


def _is_forming(frame: FrameType) -> bool:
    return frame.f_code.co_name in private.GROUP_MAKERS
