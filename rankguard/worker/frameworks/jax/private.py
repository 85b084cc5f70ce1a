"""Every use of JAX's private API. tests/worker/frameworks/jax/ pins the behaviour relied on.

Names are looked up when they are used, so that `missing` can tell what another version lacks.
"""

import contextlib
import ctypes
import functools
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jaxlib.version

from rankguard.worker.comm.gloo_abort import Kind
from rankguard.worker.system.native import WORD, Memory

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
    "cache switch": "jax._src.config:enable_compilation_cache",
    "run": "jax._src.interpreters.pxla:ExecuteReplicated",
    "fast paths": "jaxlib._jax:PjitFunctionCache",
    "fast paths by function": "jax._src.pjit:_cpp_pjit_cache_fun_only",
    "fast paths by options": "jax._src.pjit:_cpp_pjit_cache_explicit_attributes",
}
# The controller finds the dead and the hung, and a client would end its process over them.
_FOREVER_SECONDS = 1_000_000
_NO_COMBINER = "--xla_disable_hlo_passes=cpu-all-reduce-combiner"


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


def set_partition(index: int | None) -> None:
    """A plug-in's backend reads it as it starts."""
    _get("state").partition_index = index


def show_client(client: object) -> None:
    """To libraries. A backend starts only with a real client."""
    _get("state").client = client


def new_collectives(address: str) -> Any:
    """Left to itself, gloo uses what the host's name resolves to, which other hosts may not reach."""
    return _get("gloo")(distributed_client=_get("state").client, hostname=address)


def use_collectives(collectives: Callable[[], Any]) -> None:
    """For each CPU backend that starts from now on."""
    _get("register")("cpu", lambda: _get("cpu")(collectives()), priority=0, fail_quietly=False)


def own_topology_entries() -> dict[str, bytes]:
    """What this process has put into the service as its CPU backend started. Another's start waits for it."""
    state = _get("state")
    if state.num_processes == 1:
        return {}
    keys = [f"cpu:local_topology/cpu/{state.process_id}"]
    if state.process_id == 0:
        keys.append("cpu:global_topology/cpu")
    return {key: state.client.key_value_try_get_bytes(key) for key in keys}


def keep_all_reduces_apart() -> None:
    """A combined one goes on to its next array after a failure, and a peer's late message then aborts the process.

    On CPUs each array is reduced on its own either way, so the sums are the same.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    if not flags.endswith(_NO_COMBINER):
        os.environ["XLA_FLAGS"] = f"{flags} {_NO_COMBINER}"


def backends_have_started() -> bool:
    return bool(_get("started")())


def forget_effects() -> None:
    """Those of failed work would raise again."""
    _get("tokens").clear()


def forget_backends() -> None:
    """Traces are kept: making them again is much of a recovery's work, and few of them refer to a device."""
    forget_effects()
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


# ---- Programs ----


def without_compilation_cache() -> Any:
    return _get("cache switch")(False)


@contextlib.contextmanager
def before_first_runs(call: Callable[[Callable[[], str]], None]) -> Iterator[None]:
    """In the block, a compiled program's first run comes after that call, which may ask for the program's text."""
    runner = _get("run")
    run = runner.__call__

    def call_and_run(self: Any, *arguments: Any) -> Any:
        call(self.xla_executable.get_hlo_text)
        return run(self, *arguments)

    # Later runs go straight from C++ to the program. Finding it again takes no tracing or compiling.
    _get("fast paths by function").clear()
    _get("fast paths by options").clear()
    _get("fast paths").clear_all()
    runner.__call__ = call_and_run
    try:
        yield
    finally:
        runner.__call__ = run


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


# ---- XLA's GlooCollectives, which a CPU backend keeps for its whole life ----

_COLLECTIVES_TYPE = b"N3xla3cpu15GlooCollectivesE"
# A vtable pointer, a vector of callbacks, a unique_ptr to the store, and a shared_ptr to gloo's device.
COLLECTIVES_BYTES = 7 * WORD
_JAXLIBS_WITH_THOSE_MEMBERS = ("0.10.2",)


def can_swap_collectives() -> bool:
    return jaxlib.version.__version__ in _JAXLIBS_WITH_THOSE_MEMBERS


def swap_collectives(kept: Any, new: Any) -> None:
    """Gives the first, and so its backend, the store and the device of the second. No work may be under way.

    XLA keeps connections by the first's address, until the callbacks run. Freeing the second now runs them.
    """
    first = address_of_collectives(kept)
    second = address_of_collectives(new)
    members = ctypes.string_at(first, COLLECTIVES_BYTES)
    ctypes.memmove(first, second, COLLECTIVES_BYTES)
    ctypes.memmove(second, members, COLLECTIVES_BYTES)


def address_of_collectives(collectives: Any) -> int:
    """nanobind's wrapper starts with an offset: that of the C++ object if it is near enough, else of its address."""
    place = id(collectives) + ctypes.c_int32.from_address(id(collectives) + object.__basicsize__).value
    with Memory() as memory:
        places = (place, *memory.words(place, 1))
        return next(at for at in places if memory.type_name(at, len(_COLLECTIVES_TYPE) + 1) == _COLLECTIVES_TYPE)


def is_nnx_bookkeeping(attribute: str) -> bool:
    """Flax's NNX gives an object a new one of these in each call of a transformation."""
    return attribute == "_pytree__state"
