"""Every use of JAX's private API. tests/worker/frameworks/jax/ pins the behaviour relied on.

Names are looked up when they are used, so that `missing` can tell what another version lacks.
"""

import ctypes
import functools
import os
import pkgutil
import sys
from typing import Any

import jax

from rankguard.worker.comm.gloo_abort import Kind
from rankguard.worker.system.native import Memory

_NAMES = {
    "service": "jaxlib._jax:get_distributed_runtime_service",
    "client": "jaxlib._jax:get_distributed_runtime_client",
    "gloo": "jaxlib._jax:make_gloo_tcp_collectives",
    "state": "jax._src.distributed:global_state",
    "register": "jax._src.xla_bridge:register_backend_factory",
    "cpu": "jax._src.xla_bridge:make_cpu_client",
    "started": "jax._src.xla_bridge:backends_are_initialized",
    "clear": "jax._src.api:clear_backends",
    "tokens": "jax._src.dispatch:runtime_tokens",
    "caches": "jax._src.util:_caches",
    "trace": "jax._src.interpreters.partial_eval:trace_to_jaxpr",
    "convert": "jax._src.lax.lax:_convert_element_type",
    "write cache": "jax._src.compiler:_cache_write",
}
ORBAX_SIGNALS = "orbax.checkpoint._src.futures.signaling_client"
# The controller finds the dead and the hung, and a client would end its process over them.
_FOREVER_SECONDS = 1_000_000


def _get(name: str) -> Any:
    return pkgutil.resolve_name(_NAMES[name])


def missing() -> str | None:
    """Something that a process needs to join a second generation, and this version of JAX lacks."""
    for name, place in _NAMES.items():
        try:
            _get(name)
        except (ImportError, AttributeError):
            return place
    return None if "recoverable" in _get("service").__doc__ else "a recoverable coordination service"


# ---- Joining and leaving ----


def start_service(endpoint: str, size: int) -> Any:
    """In a recoverable one, a client leaves without waiting for the others."""
    timeouts = dict.fromkeys(("heartbeat_timeout", "cluster_register_timeout"), _FOREVER_SECONDS)
    return _get("service")(endpoint, size, recoverable=True, **timeouts)


def new_client(endpoint: str, rank: int, size: int) -> Any:
    """Its `connect` waits for all ranks, and nothing interrupts that. Its `shutdown` then fails every wait on it."""
    timeouts = dict.fromkeys(("heartbeat_timeout", "init_timeout"), _FOREVER_SECONDS)
    client = _get("client")(endpoint, rank, shutdown_on_destruction=False, use_compression=True, **timeouts)
    state = _get("state")
    state.client = client
    state.coordinator_address = endpoint
    state.process_id = rank
    state.num_processes = size
    return client


def listen_on(address: str) -> None:
    """Left to itself, gloo uses what the host's name resolves to, which other hosts may not reach."""

    def make_client() -> Any:
        client = _get("state").client
        return _get("cpu")(client and _get("gloo")(distributed_client=client, hostname=address))

    _get("register")("cpu", make_client, priority=0, fail_quietly=False)


def keep_all_reduces_apart() -> None:
    """A combined one goes on to its next array after a failure, and a peer's late message then aborts the process.

    On CPUs each array is reduced on its own either way, so the sums are the same.
    """
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_disable_hlo_passes=cpu-all-reduce-combiner"


def backends_have_started() -> bool:
    return bool(_get("started")())


def forget_backends() -> None:
    """Traces are kept: making them again is much of a recovery's work, and few of them refer to a device."""
    _get("state").client = None
    if cached := getattr(sys.modules.get(ORBAX_SIGNALS), "get_signaling_client", None):
        cached.cache_clear()  # it would go on using this generation's client
    _get("tokens").clear()  # those of failed work would raise again
    caches = _get("caches")
    traces = _get("trace")
    label = caches.pop(traces, None)
    try:
        _get("clear")()
    finally:
        if label is not None:
            caches[traces] = label


@functools.cache
def let_every_rank_write_the_cache() -> None:
    """On CPUs each process has its own keys in the compilation cache, and yet only process 0 writes to it."""
    write = _get("write cache")
    state = _get("state")

    def write_as_first(*arguments: Any) -> None:
        rank = state.process_id
        state.process_id = 0
        try:
            write(*arguments)
        finally:
            state.process_id = rank

    module, name = _NAMES["write cache"].split(":")
    setattr(pkgutil.resolve_name(module), name, write_as_first)


# ---- Arrays ----


def weakened(array: jax.Array) -> Any:
    """A weak type gives way in arithmetic, as a Python number does, so it counts for the bits."""
    return _get("convert")(array, weak_type=True)


# ---- gloo's C++ objects. jaxlib exports none of its symbols. ----

_GLOO_TYPES: dict[bytes, Kind] = {
    b"N4gloo9transport3tcp4PairE": "pair",
    b"N4gloo9transport3tcp8ListenerE": "listener",
    b"N4gloo9transport3tcp13UnboundBufferE": "buffer",
}
ABORT_SLOTS = {4: "abortWaitRecv", 5: "abortWaitSend"}  # in an UnboundBuffer's vtable
_VERSIONS_WITH_THOSE_SLOTS = ((0, 10),)


def gloo_kind(memory: Memory, address: int) -> Kind | None:
    return _GLOO_TYPES.get(memory.type_name(address, max(map(len, _GLOO_TYPES)) + 1))


def abort_gloo_waits(buffer: int) -> None:
    """With another version it does nothing, and a rank that stays stuck is replaced."""
    if jax.__version_info__[:2] in _VERSIONS_WITH_THOSE_SLOTS:
        vtable = ctypes.POINTER(ctypes.c_void_p).from_address(buffer)
        for slot in ABORT_SLOTS:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(vtable[slot])(buffer)
