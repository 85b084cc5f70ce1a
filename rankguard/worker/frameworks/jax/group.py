"""jax.distributed and the backends: starting them, aborting them, and reconnecting or freeing them."""

import atexit
import contextlib
import gc
import inspect
import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import jax
import numpy as np

from rankguard.common.redirection import Redirection
from rankguard.errors import UsageError
from rankguard.proto import control_pb2 as pb
from rankguard.proto import standby
from rankguard.proto.addresses import endpoint_of
from rankguard.worker.comm import gloo_abort
from rankguard.worker.frameworks.interface import CollectiveHandler, GroupRendezvous
from rankguard.worker.frameworks.jax import dispatched, private, processes, settings
from rankguard.worker.frameworks.jax.client_handle import ClientHandle
from rankguard.worker.frameworks.jax.collectives import JaxCollectives
from rankguard.worker.frameworks.jax.warm_up import warm_up
from rankguard.worker.frameworks.no_framework import WithoutSubGroups

R = TypeVar("R")

_CONNECT_SECONDS = 0.5  # after a stop; by then the rank waits for one that will never come
_COLLECTIONS = 4
_STALL_SECONDS = 1.0  # looking for gloo's waits is too slow for every step
_WAITING_PLACES = ("/jax/_src/array.py", "/jax/_src/api.py", "/rankguard/worker/frameworks/jax/")


class JaxGroup(WithoutSubGroups):
    aborts_silently = False

    def __init__(self) -> None:
        self._size = int(os.environ.get("WORLD_SIZE", "1"))
        self._missing_api = private.missing()
        self.rejoins = settings.wants_to_rejoin() and not self._missing_api
        # Arrays and compiled code belong to a backend. Only on CPUs can that get new connections.
        self.outlives_generation = self.rejoins and not settings.has_accelerator() and private.can_swap_collectives()
        self._collectives = JaxCollectives()
        self.client_handle = ClientHandle(self._collectives.note_client_use)
        self._device: Any = None
        self._client: Any = None
        self._gloo: Any = None  # of a backend that outlives its generation
        self._topology_entries: dict[str, bytes] = {}
        self._backend: Callable[[], object] = lambda: None
        self._stopper = gloo_abort.GlooStopper(private, self._size)
        self._has_joined = False
        self._connecting = False
        self._synchronized_at = 0.0
        self._aborted_at = 0.0

    @property
    def device(self) -> Any:
        return self._device or jax.local_devices()[0]  # a standby waits there for its rank

    @property
    def _keeps_backend(self) -> bool:
        return self.outlives_generation and self._device is not None

    @property
    def _rank(self) -> int:
        return int(os.environ.get("RANK", "0"))

    @property
    def cannot_be_aborted(self) -> bool:
        return self._connecting and 0 < self._aborted_at < time.monotonic() - _CONNECT_SECONDS

    def prepare(self) -> None:
        if standby.current() and self.rejoins and not (settings.has_accelerator() or private.backends_have_started()):
            private.keep_all_reduces_apart()  # XLA reads its flags once
            warm_up()

    def join(self, rendezvous: GroupRendezvous | None) -> None:
        self._aborted_at = 0.0
        if rendezvous is None:
            self._join_alone()
        else:
            if rendezvous.listener:
                rendezvous.listener.close()
            if not self._has_joined:
                self._prepare(rendezvous)
            elif self._backend() is not None and not self._keeps_backend:
                rendezvous.advise(
                    "the script or a library keeps an array, mesh or device from before the fault, and with it that "
                    "generation's threads and memory; keep them out of globals and of job.once()"
                )
            if self._missing_api:
                self._initialize(rendezvous.address, rendezvous.port)
            else:
                self._join_service(rendezvous)
        self._device = jax.local_devices()[0]
        self._backend = weakref.ref(self._device.client)
        if rendezvous:
            processes.learn([row[0] for row in rendezvous.exchange([jax.process_index()])])

    def guarding_rank(self, await_rank: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """All else that tells the rank starts a backend, and a standby waits before that."""

        def await_and_ask(is_initialized: Callable[[], bool]) -> bool:
            await_rank()
            return is_initialized()

        return Redirection(jax.distributed.is_initialized, await_and_ask)

    def intercepting(self, handler: CollectiveHandler) -> contextlib.AbstractContextManager[None]:
        return self._collectives.intercepting(handler)

    def without_peers(self) -> contextlib.AbstractContextManager[None]:
        return self._collectives.watching()

    def run_function(self, function: Callable[[], R]) -> R:
        initialize = Redirection(jax.distributed.initialize, self._check_own_initialize)
        shutdown = Redirection(jax.distributed.shutdown, lambda original: None)
        with initialize, shutdown:
            return function()

    def release(self) -> None:
        """The client is shut down at exit."""

    def abort(self, first: bool) -> None:
        if not self.rejoins:
            return
        if first:
            self._stopper = gloo_abort.GlooStopper(private, self._size)
            self._aborted_at = time.monotonic()
        self.disconnect()
        self._stopper.sweep(forming=not first)  # each set of devices connects at its first collective

    def leave(self) -> None:
        self.client_handle.was_used = False
        jax.set_mesh(None)
        if not self._keeps_backend:
            self._device = None
            private.forget_backends()

    def finish_leaving(self) -> None:
        """A backend's destructor waits for work whose results were dropped, and only an abort may end that work."""
        if self._keeps_backend:
            gc.collect()
        elif self._outlives_collection():
            jax.clear_caches()  # a trace has one of its arrays or meshes, and must not be used again
            self._outlives_collection()

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        if jax.process_count() == 1:
            return [list(numbers)]
        from jax.experimental.multihost_utils import process_allgather

        row = np.array([self._rank, *numbers], np.int64)  # rows come in the order of the processes
        halves = process_allgather(row.view(np.uint32))  # 64 bits may be switched off
        return [row[1:] for row in sorted(np.ascontiguousarray(halves).view(np.int64).tolist())]

    def collectives(self) -> tuple[int, int]:
        return 0, 0

    def synchronize(self) -> None:
        jax.block_until_ready(jax.live_arrays())
        self._synchronized_at = time.monotonic()

    def synchronize_all(self) -> None:
        """JAX orders each read of an array after its writes."""

    def note_writes(self) -> None:
        pass

    def passing_stuck_work(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def obstacle_to_staying(self) -> None:
        return None

    def drain(self) -> None:
        if self._keeps_backend:
            dispatched.await_all_on_cpus()
            private.forget_effects()
        if self._device:
            dispatched.await_arrays()

    def device_link(self) -> None:
        return None

    def silent_failure(self) -> None:
        return None

    def is_broken(self) -> bool:
        return False

    def waits_for_peers(self, frame: FrameType) -> bool:
        return any(place in frame.f_code.co_filename for place in _WAITING_PLACES)

    def awaited(self, frame: FrameType, since: int) -> int:
        if self._device is not None and self._device.platform != "cpu":
            return self.waits_for_peers(frame)
        return time.monotonic() - self._synchronized_at > _STALL_SECONDS and gloo_abort.waits_in(private)

    def _check_own_initialize(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        for name, ours in (("process_id", self._rank), ("num_processes", self._size)):
            if given.get(name) not in (None, ours):
                raise UsageError(
                    f"jax.distributed.initialize() got {name}={given[name]!r}, but the launcher has given this process "
                    f"{name}={ours}; remove that argument"
                )

    def _prepare(self, rendezvous: GroupRendezvous) -> None:
        if jax.distributed.is_initialized():
            raise UsageError(
                "the script calls jax.distributed.initialize() before the resilient function; remove that, or move it "
                "into the function"
            )
        if not self._missing_api and private.backends_have_started():
            raise UsageError(
                "the script makes arrays, or asks JAX for its devices, before the resilient function; move that "
                "into it, since devices belong to one generation"
            )
        self._has_joined = True
        if self._missing_api:
            jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
            rendezvous.advise(
                f"jax {jax.__version__} lacks {self._missing_api}, so a fault replaces all processes, and the job goes "
                "on from its last snapshot"
            )
        elif not settings.has_accelerator():
            private.use_collectives(partial(self._collectives_for_backend, rendezvous.own_address))
            private.keep_all_reduces_apart()
            private.let_every_rank_write_the_cache()
        atexit.register(self.disconnect)
        settings.use_a_cache(rendezvous.log_folder)

    def _outlives_collection(self) -> bool:
        for _ in range(_COLLECTIONS):  # JAX's weak caches take several passes
            if self._backend() is not None:
                gc.collect()
        return self._backend() is not None

    def _join_service(self, rendezvous: GroupRendezvous) -> None:
        port = rendezvous.ask_agent(pb.CoordinatorRequest()).port if rendezvous.listener else 0
        ports, has_backend = zip(*rendezvous.exchange([port, self._keeps_backend]), strict=True)
        service = pb.Endpoint(address=rendezvous.address, port=max(ports))
        relay = rendezvous.ask_agent(pb.CoordinatorRequest(service=service))
        settings.hide_other_devices()
        private.set_partition(settings.partition_index())
        client = private.new_client(endpoint_of(relay.address, relay.port), self._rank, self._size)
        self._connecting = True
        client.connect()  # no interrupt is raised in our own frames, so the next lines always run
        self._client = client
        self._connecting = False
        if self._keeps_backend:
            self._reconnect_backend(client, rendezvous.own_address)
        else:
            self._start_backend(is_first_of_all=not any(has_backend))
        self.client_handle.client = client
        private.show_client(self.client_handle)

    def _collectives_for_backend(self, address: str) -> Any:
        collectives = private.new_collectives(address)
        if self.outlives_generation:
            self._gloo = collectives
        return collectives

    def _reconnect_backend(self, client: Any, address: str) -> None:
        for key, value in self._topology_entries.items():
            client.key_value_set_bytes(key, value)
        self.drain()  # what a `finally` block has dispatched must not reach the new peers
        private.swap_collectives(self._gloo, private.new_collectives(address))

    def _start_backend(self, is_first_of_all: bool) -> None:
        device = jax.local_devices()[0]
        if self.outlives_generation:
            self._topology_entries = private.own_topology_entries()
            if is_first_of_all:  # this compiles, which a recovery should not have to wait for
                dispatched.await_all_on_cpus()
        self._device = device

    def _join_alone(self) -> None:
        has_peers = self._size > 1 and "MS_SIMULATION_LEVEL" not in os.environ
        if has_peers and not jax.distributed.is_initialized():  # torchrun's own store has MASTER_PORT
            self._initialize(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]) + 1)

    def _initialize(self, address: str, port: int) -> None:
        endpoint = endpoint_of(address, port)
        jax.distributed.initialize(
            endpoint,
            self._size,
            self._rank,
            settings.own_devices(),
            cluster_detection_method="deactivate",  # it would call cloud metadata hosts
            coordinator_bind_address=endpoint,
        )

    def disconnect(self) -> None:
        client = self._client
        self._client = None
        if client:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                client.shutdown()
