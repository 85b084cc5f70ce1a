"""Every use of torch's and gloo's private API. tests/worker/frameworks/torch/ pins the behaviour relied on."""

import contextlib
import ctypes
import functools
import json
import struct
import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

from rankguard.common.redirection import Redirection
from rankguard.common.replacing import replacing
from rankguard.worker.comm.gloo_abort import Kind
from rankguard.worker.system.native import WORD, Memory

# ---- Process groups ----

GROUP_MAKERS = ("_new_process_group_helper", "_create_gloo_process_group")  # which calls gloo depends on the version
_CPU = torch.device("cpu")
_FLIGHT_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def fake_backend() -> str:
    """The name of the backend that communicates with nobody. The import registers it."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    return "fake"


def wrapper_prefix(model: nn.Module) -> str:
    """What DDP and torch.compile, around a model, put before each key of its state dict."""
    if isinstance(model, DistributedDataParallel):
        return "module." + wrapper_prefix(model.module)
    inner = model._modules.get("_orig_mod")
    return "" if inner is None else "_orig_mod." + wrapper_prefix(inner)


def has_comm_hook(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._get_ddp_logging_data().get("comm_hook"))


def collectives_begun(group: Any) -> int:
    """NCCL leaves sends and receives out."""
    name = group.name()
    default = nccl_backend(group) if name == "custom" else group  # "nccl2" is a custom one, and so is a dry run's
    if default is None:
        return 0
    begun: int = default._get_sequence_number_for_group()  # a group gives that of its default backend alone
    if name != "gloo" and _CPU in group._device_types and (on_cpu := group._get_backend(_CPU)).name() == "gloo":
        begun += on_cpu._get_sequence_number_for_group()
    return begun


def recorded_collectives() -> list[str]:
    """The names of this process's last collectives, as in "gloo:barrier". Empty if the flight recorder is off."""
    functions = [getattr(torch._C._distributed_c10d, name, None) for name in _FLIGHT_RECORDERS]
    dumps = [dump() for dump in functions if dump]
    if _attach_recorder and functions[0]:  # then each backend has a recorder of its own
        dumps.append(functions[0](backend="nccl2"))
    return [entry["profiling_name"] for dump in dumps for entry in json.loads(dump).get("entries", ())]


def world_store() -> dist.Store:
    store: dist.Store = distributed_c10d._get_default_store()
    return store


def show_backend_as(group: dist.ProcessGroup, name: str) -> None:
    """Changes what get_backend() says of it."""
    groups = distributed_c10d._world.pg_map
    groups[group] = (dist.Backend(name), groups[group][1])
    distributed_c10d._world.pg_backend_config[group] = str(distributed_c10d.BackendConfig(dist.Backend(name)))


def work_of(future: torch.futures.Future[Any]) -> Any:
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def end_open_batches() -> None:
    """An error in batch_isend_irecv() leaves its batch open. torch and NCCL would put off later calls for good."""
    batches = distributed_c10d._world.pg_coalesce_state
    for group in list(batches):
        del batches[group]
        if backend := nccl_backend(group):
            with contextlib.suppress(RuntimeError):  # its communicator is aborted
                backend._end_coalescing()


def forget_open_batch(group: dist.ProcessGroup) -> None:
    """For a thread that is about to end. No other can end its batch, as `end_open_batches` would try to."""
    distributed_c10d._world.pg_coalesce_state.pop(group, None)


def groups_named() -> int:
    """The next group's name follows from it."""
    return distributed_c10d._world.group_count


def reset_group_names(count: int) -> None:
    """A group that failed to form has used up a name, and the other ranks would not find the next one."""
    distributed_c10d._world.group_count = count


def backends_by_device(backend: str) -> dict[str, str]:
    """For a setting such as "nccl" or "cpu:gloo,cuda:nccl"."""
    return dict(distributed_c10d.BackendConfig(dist.Backend(backend)).get_device_backend_map())


# ---- NCCL's backend inside a group ----


def nccl_backend(group: dist.ProcessGroup) -> Any:
    """None if it has none, or is not connected."""
    return next((found for found in map(group._get_backend, group._device_types) if "nccl" in found.name()), None)


def backend_error(backend: Any) -> str | None:
    """The error or timeout that its watchdog has noted, by name."""
    name: str = backend.get_error().name
    return None if name == "SUCCESS" else name


def was_used(backend: Any) -> bool:
    return bool(backend._get_sequence_number_for_group())


def start_all_reduce(backend: Any, tensor: torch.Tensor) -> None:
    """Past the dispatcher, so no interception sees it. No stream waits for it."""
    backend.allreduce([tensor], dist.AllreduceOptions())


@contextlib.contextmanager
def creating_nccl_through(call: Callable[..., object]) -> Iterator[None]:
    """In the block, `call` gets the function that creates nccl2's backend, and its arguments."""
    plugins = dist.Backend._plugins
    originals = {name: plugin for name, plugin in plugins.items() if "NCCL" in name}
    for name, plugin in originals.items():
        plugins[name] = plugin._replace(creator_fn=partial(call, plugin.creator_fn))
    try:
        yield
    finally:
        plugins.update(originals)


# ---- Another backend inside the same group ----

make_group = distributed_c10d._new_process_group_helper
_RELEASE_BACKENDS = "_ZN4c10d12ProcessGroup17release_resourcesEv"
_GLOO = dist.ProcessGroup.BackendType.GLOO
# In a newer torch, the flight recorder is a hook on the group. In an older one it is part of the backend.
_ATTACH_RECORDER = "_maybe_attach_flight_recorder"
_attach_recorder = getattr(distributed_c10d, _ATTACH_RECORDER, None)
_PROBE = (0x1234, 0x5678)  # a rank and a size


class _UnconnectedGloo(dist.ProcessGroupGloo):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **options: object) -> None:
        super().__init__(dist.HashStore(), 0, 1, timeout)
        _backend_place(self)[:] = [rank, size]


def making_unconnected_groups() -> contextlib.AbstractContextManager[None]:
    """gloo waits for its peers when a group is made. In the block it does not."""
    # The flight recorder would keep the rank of a group that has none yet.
    unrecorded = {_ATTACH_RECORDER: lambda *_: None} if _attach_recorder else {}
    return replacing(distributed_c10d, ProcessGroupGloo=_UnconnectedGloo, **unrecorded)


def is_making_unconnected_groups() -> bool:
    return vars(distributed_c10d)["ProcessGroupGloo"] is _UnconnectedGloo


def take_backends(group: Any) -> dict[torch.device, Any]:
    """Leaves the group with a backend that does nothing. The old ones end when the result is dropped."""
    backends = {device: group._get_backend(device) for device in group._device_types}
    idle = torch._C._distributed_c10d.FakeProcessGroup._create_internal(group.rank(), group.size())
    _set_backends(group, dict.fromkeys(backends, (dist.ProcessGroup.BackendType.CUSTOM, idle)))
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    return backends


@contextlib.contextmanager
def name_set_aside(group: dist.ProcessGroup) -> Iterator[None]:
    """In the block, another group may have its name."""
    name = distributed_c10d._world.pg_names.pop(group)
    distributed_c10d._unregister_process_group(name)
    try:
        yield
    finally:
        distributed_c10d._world.pg_names[group] = name
        distributed_c10d._register_process_group(name, group)


def move_backends(source: Any, target: Any) -> None:
    """Gives `target` the backends and the store of a group that `make_group` has made, and destroys that."""
    world = distributed_c10d._world
    by_device = backends_by_device(world.pg_map[source][0])
    kinds = {device: dist.Backend.backend_type_map[name] for device, name in by_device.items()}
    store = _store_slot(source).value
    _store_slot(source).value = None  # its reference is now the target's
    backends = take_backends(source)
    _set_backends(target, {device: (kinds[device.type], backend) for device, backend in backends.items()})
    _store_slot(target).value = store
    target._set_default_backend(next((kind for kind in kinds.values() if kind != _GLOO), _GLOO))
    world.pg_map[target] = world.pg_map[source]
    world.pg_backend_config[target] = world.pg_backend_config[source]
    forget_group(source)
    _start_recording(target)


def forget_group(group: dist.ProcessGroup) -> None:
    """destroy_process_group() for one whose backends are gone, and which a fault may have left half registered."""
    world = distributed_c10d._world
    if name := world.pg_names.pop(group, None):
        distributed_c10d._unregister_process_group(name)
    for table in (
        world.pg_map,
        world.pg_group_ranks,
        world.pg_backend_config,
        world.pg_to_tag,
        world.pg_coalesce_state,
    ):
        table.pop(group, None)
    _stop_recording(group)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [other for other in tagged if other is not group]


def set_rank(group: dist.ProcessGroup, rank: int) -> None:
    """For a group that is not connected. A newer torch asks its backend for the rank."""
    ctypes.c_int.from_address(_address_of(group) + _rank_offset()).value = rank
    for device in group._device_types:
        _backend_place(group._get_backend(device))[0] = rank
    torch._C._distributed_c10d._set_global_rank(rank)  # torch's C++ puts it before each line that it logs


@contextlib.contextmanager
def calling_before_rank(function: Callable[[], None]) -> Iterator[None]:
    rank = dist.ProcessGroup.rank

    def rank_after_call(group: dist.ProcessGroup) -> int:
        function()
        return rank(group)

    with replacing(dist.ProcessGroup, rank=rank_after_call):
        yield


def _set_backends(group: Any, backends: Mapping[torch.device, tuple[Any, Any]]) -> None:
    """`_register_backend` keeps a backend that is there. Only the C++ method that frees them makes room."""
    name = group.group_name
    _stop_recording(group)
    _libtorch()[_RELEASE_BACKENDS](ctypes.c_void_p(_address_of(group)))
    for device, (kind, backend) in backends.items():
        group._register_backend(device, kind, backend)
    group._set_group_name(name)  # the backends keep it


def _start_recording(group: dist.ProcessGroup) -> None:
    world = distributed_c10d._world
    if _attach_recorder:
        config = distributed_c10d.BackendConfig(dist.Backend(world.pg_map[group][0]))
        ranks = world.pg_group_ranks.get(group, ())  # inside new_group(), only its backend knows them yet
        _attach_recorder(group, config, list(ranks))


def _stop_recording(group: dist.ProcessGroup) -> None:
    """The hook has plain pointers to the group's backends, and would crash once they are gone."""
    if hook := getattr(distributed_c10d._world, "pg_flight_recorder_hooks", {}).pop(group, None):
        hook.remove()


def _address_of(group: object) -> int:
    """pybind11 keeps the C++ object's address in the first field of an instance."""
    return ctypes.c_size_t.from_address(id(group) + object.__basicsize__).value


def _store_slot(group: dist.ProcessGroup) -> ctypes.c_void_p:
    """The field before the rank."""
    return ctypes.c_void_p.from_address(_address_of(group) + _rank_offset() - WORD)


@functools.cache
def _rank_offset() -> int:
    probe = dist.ProcessGroup(dist.HashStore(), *_PROBE)
    return _offset_in(probe)


def _backend_place(backend: object) -> "ctypes.Array[ctypes.c_int]":
    """Its rank and its size."""
    offset = _offset_in(torch._C._distributed_c10d.FakeProcessGroup._create_internal(*_PROBE))
    return (ctypes.c_int * 2).from_address(_address_of(backend) + offset)


def _offset_in(probe: object) -> int:
    return ctypes.string_at(_address_of(probe), 8 * WORD).index(struct.pack("ii", *_PROBE))


# ---- Collectives, as the dispatcher's operators ----

# Each writes its results into its first argument.
COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "gather_", "scatter_", "alltoall_"),
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_", "alltoall_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("barrier", "monitored_barrier_"),
)
SENDS_AND_RECEIVES = ("send", "recv_", "recv_any_source_")


class Collective(NamedTuple):
    """One call, from Python or from C++, on any group."""

    operator: Any
    keys: Any
    arguments: tuple[Any, ...]

    @property
    def name(self) -> str:
        return str(self.operator.__name__).partition(".")[0]

    def run(self) -> Any:
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        return self.operator.redispatch(self.keys & below, *self.arguments)

    def work_in(self, result: Any) -> Any:
        return dist.Work.unbox(result[1] if isinstance(result, tuple) else result)

    def skip(self) -> Any:
        """The result of a call that has ended at once, and has left its tensors as they are."""
        done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        done.set_result(tree_leaves(self.arguments[0]))
        work = work_of(done).boxed()
        return (None, work, (self.arguments[0], work))[len(self.operator._schema.returns)]


@contextlib.contextmanager
def intercepting_collectives(names: Iterable[str], handler: Callable[[Collective], Any]) -> Iterator[None]:
    """In the block, `handler` gives the result of each. After it they cost nothing more. A name has one at a time."""

    def kernel_for(operator: Any) -> Callable[..., Any]:
        return lambda keys, *arguments: handler(Collective(operator, keys, arguments))

    library = torch.library.Library("c10d", "IMPL")
    for name in names:
        operator = getattr(torch.ops.c10d, name).default
        library.impl(operator, kernel_for(operator), "BackendSelect", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


# ---- Hooks on tensors ----


def remove_hooks_since(tensor: torch.Tensor, first_id: int) -> None:
    """Those whose `RemovableHandle.id` is no lower."""
    for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
        for key in [key for key in hooks or () if key >= first_id]:
            del hooks[key]  # type: ignore[union-attr]


# ---- fully_shard ----


def reset_sharded_modules() -> bool:
    """Makes all of them forget a forward or backward pass that was cut short. False if this torch cannot."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    composed = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    units: list[Any] = [module for module in list(composed) if isinstance(module, kind)]
    if units and not hasattr(kind, "reset_iter_state"):
        return False
    for unit in units:
        state = unit._get_fsdp_state()
        if state._is_root:
            unit.reset_iter_state()
        # It leaves these, which the next pass would add to its own.
        for parameter in (parameter for group in _parameter_groups(state) for parameter in group.fsdp_params):
            _set_unreduced_gradient(parameter, None)
    return True


class GradientSlot(NamedTuple):
    get: Callable[[], torch.Tensor | None]
    set: Callable[[torch.Tensor | None], None]


def unreduced_gradient_slots(modules: Iterable[nn.Module]) -> Iterator[GradientSlot]:
    """Where set_requires_gradient_sync(False) and set_requires_all_reduce(False) leave gradients."""
    kind: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    units: list[Any] = [module for module in modules if isinstance(module, kind)]
    states = dict.fromkeys(unit._get_fsdp_state() for unit in units)
    groups = [group for state in states for group in _parameter_groups(state)]
    for group in groups:
        yield GradientSlot(*(partial(access, group, "_partial_reduce_output") for access in (getattr, setattr)))
        for parameter in group.fsdp_params:
            yield GradientSlot(partial(_unreduced_gradient, parameter), partial(_set_unreduced_gradient, parameter))
    for group in groups:  # last, since checkpoints number the slots, and not every torch has these
        if hasattr(group, "_partial_reduce_output_layout"):
            yield GradientSlot(partial(_partial_layout, group), partial(_set_partial_layout, group))


def _parameter_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def _partial_layout(group: Any) -> torch.Tensor | None:
    """Each parameter's index, offset and size in the partly reduced gradient. Without them, torch drops that."""
    if group._partial_reduce_output is None:
        return None
    layout = group._partial_reduce_output_layout
    return torch.tensor([[group.fsdp_params.index(key), *place] for key, place in layout.items()], device="cpu")


def _set_partial_layout(group: Any, layout: torch.Tensor | None) -> None:
    rows = [] if layout is None else layout.tolist()
    group._partial_reduce_output_layout = {group.fsdp_params[index]: (offset, size) for index, offset, size in rows}


def _unreduced_gradient(parameter: Any) -> torch.Tensor | None:
    if waiting := vars(parameter).get("init_unsharded_param"):
        return waiting.keywords["gradient"]  # type: ignore[no-any-return]
    gradient: torch.Tensor | None = parameter.unsharded_accumulated_grad
    if gradient is None and hasattr(parameter, "_unsharded_param"):
        gradient = parameter._unsharded_param.grad
    return gradient


def _set_unreduced_gradient(parameter: Any, gradient: torch.Tensor | None) -> None:
    """The next backward pass adds to it, to the same bits as autograd's sum on the unsharded parameter."""
    vars(parameter).pop("init_unsharded_param", None)
    if not isinstance(getattr(type(parameter), "unsharded_accumulated_grad", None), property):
        parameter.unsharded_accumulated_grad = gradient
        gradient = None
    # A newer torch keeps it only on the unsharded parameter, which it makes in the first forward pass.
    if hasattr(parameter, "_unsharded_param"):
        parameter._unsharded_param.grad = gradient
    elif gradient is not None:
        parameter.init_unsharded_param = partial(_unshard_with_gradient, parameter, gradient=gradient)


def _unshard_with_gradient(parameter: Any, gradient: torch.Tensor) -> None:
    type(parameter).init_unsharded_param(parameter)
    _set_unreduced_gradient(parameter, gradient)


# ---- gloo's C++ objects, by their names in libtorch_cpu ----

_GLOO_TYPES: dict[Kind, str] = {
    "pair": "_ZTIN4gloo9transport3tcp4PairE",
    "listener": "_ZTIN4gloo9transport3tcp8ListenerE",
    "buffer": "_ZTIN4gloo9transport3tcp13UnboundBufferE",
}
_ABORT_WAITS = (
    "_ZN4gloo9transport3tcp13UnboundBuffer13abortWaitSendEv",
    "_ZN4gloo9transport3tcp13UnboundBuffer13abortWaitRecvEv",
)


@functools.cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))


@functools.cache
def _gloo_type(symbol: str) -> int | None:
    """The address of a class's type_info, or None in a build that does not export it."""
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(_libtorch(), symbol))
    except (OSError, ValueError):
        return None


def gloo_kind(memory: Memory, address: int) -> Kind | None:
    found = memory.type_of(address)
    return next((kind for kind, symbol in _GLOO_TYPES.items() if _gloo_type(symbol) == found), None)


def abort_gloo_waits(buffer: int) -> None:
    for symbol in _ABORT_WAITS:
        _libtorch()[symbol](ctypes.c_void_p(buffer))


# ---- Modules and optimizers ----


def own_buffers(module: nn.Module) -> MutableMapping[str, torch.Tensor | None]:
    """Unlike `named_buffers`, with those that are None, and writable."""
    return module._buffers


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Indices and values as they are: coalescing would change the order of later sums."""
    return [tensor._indices(), tensor._values()]


def unawaited_results() -> int:
    """Of functional collectives, as DTensor runs them. Each is waited for by the first operator that uses it."""
    return int(torch._C._distributed_c10d._get_work_registry_size())


def forget_unscaling(scaler: Any) -> None:
    """A GradScaler remembers, until its update(), which optimizers it has unscaled."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


def scaler_tensors(scaler: Any) -> dict[str, torch.Tensor]:
    """By attribute. A GradScaler makes them when it first scales."""
    names = ("_scale", "_growth_tracker")
    return {name: tensor for name in names if (tensor := getattr(scaler, name, None)) is not None}


def scaler_with(scaler: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """A copy that has these in place of its own. `copy.copy` would read them."""
    twin = object.__new__(type(scaler))
    vars(twin).update(vars(scaler) | tensors)
    return twin


_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HOOKS = {"pre-hook": "_forward_pre_hooks", "hook": "_forward_hooks"}  # by how their fields' names begin
_WITH_KWARGS = " with kwargs"
_NO_CACHES = ("_flat_weights_names", "_all_weights")


def is_compiled_wrapper(value: object) -> bool:
    """Without an import of dynamo, which takes seconds."""
    return isinstance(value, nn.Module) and type(value).__module__.startswith("torch._dynamo")


def module_fields(module: nn.Module, with_tensors: bool) -> dict[str, Any]:
    """Its plain attributes, its children and its forward hooks. `with_tensors` adds parameters, buffers and mode."""
    attributes = vars(module)
    if is_compiled_wrapper(module):  # its mode and its attributes are the inner module's
        return dict(module._modules)
    names = [name for name in attributes if name not in _MODULE_INTERNALS]
    if type(module).__module__.startswith(("torch.nn.modules.rnn", "torch.distributed")):
        names = [name for name in names if name in _NO_CACHES or not name.startswith("_")]  # torch's own caches
    if with_tensors:
        names += ["training", "_parameters", "_buffers", "_non_persistent_buffers_set"]
    fields = {name: attributes[name] for name in names if name in attributes} | module._modules
    return fields | {name: hooks[key] for name, (hooks, key) in _hook_places(module).items()}


def _hook_places(module: nn.Module) -> dict[str, tuple[dict[int, Any], int]]:
    """Each forward hook's dict and key, by the name of its field. Those that wrappers put there are left out."""
    places = {}
    for label, attribute in _HOOKS.items():
        hooks = vars(module)[attribute]
        keys = (key for key, hook in hooks.items() if not _is_hook_of_wrapper(hook))
        for index, key in enumerate(keys):
            suffix = _WITH_KWARGS if key in vars(module)[f"{attribute}_with_kwargs"] else ""
            places[f"{label} {index}{suffix}"] = (hooks, key)
    return places


def _is_hook_of_wrapper(hook: object) -> bool:
    origin = str(getattr(hook, "__module__", ""))
    return origin.startswith(("torch.", "rankguard.")) and not origin.startswith("torch.nn.utils.")


def module_namespaces(module: nn.Module) -> list[Mapping[Any, Any]]:
    attributes = vars(module)
    return [attributes, module._modules, *(attributes[name] for name in _HOOKS.values())]


def set_module_field(module: nn.Module, name: str, member: Any) -> None:
    """Without the module's own __setattr__, which may count on an __init__ that has not run."""
    if place := _hook_places(module).get(name):
        hooks, key = place
        hooks[key] = member
    elif name.startswith("hook "):
        module.register_forward_hook(member, with_kwargs=name.endswith(_WITH_KWARGS))
    elif name.startswith("pre-hook "):
        module.register_forward_pre_hook(member, with_kwargs=name.endswith(_WITH_KWARGS))
    elif isinstance(member, nn.Module) or name in module._modules:
        vars(module).pop(name, None)
        module._modules[name] = member
    else:
        vars(module)[name] = member


def delete_module_field(module: nn.Module, name: str) -> None:
    if place := _hook_places(module).get(name):
        hooks, key = place
        del hooks[key]
    else:
        nn.Module.__delattr__(module, name)


def list_rnn_weights(module: nn.RNNBase) -> None:
    """For one whose __init__ has not run. Its forward pass reads its weights from a list."""
    if "_flat_weights" not in vars(module):
        module._init_flat_weights()


def own_parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    """The module's own dict, in which a name is looked up many times faster than by `parameters`."""
    return module._parameters


def load_module(root: nn.Module, state: Mapping[str, Any]) -> None:
    """As `Module.load_state_dict`, which goes through all of a module's keys again for each of its children."""
    metadata = getattr(state, "_metadata", {})
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []

    def load(module: nn.Module, entries: dict[str, Any], prefix: str) -> None:
        module._load_from_state_dict(entries, prefix, metadata.get(prefix[:-1], {}), True, missing, unexpected, errors)
        by_child: dict[str, dict[str, Any]] = {name: {} for name in module._modules}
        for key, value in entries.items():
            name, dot, _ = key[len(prefix) :].partition(".")
            if dot and name in by_child and key.startswith(prefix):
                by_child[name][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, _IncompatibleKeys(missing, unexpected))

    whole: Any = OrderedDict(state)
    whole._metadata = metadata
    load(root, whole, "")
    for kind, keys in (("Unexpected", unexpected), ("Missing", missing)):
        if keys:
            names = ", ".join(f'"{key}"' for key in keys)
            errors.insert(0, f"{kind} key(s) in state_dict: {names}. ")
    if errors:
        raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(root).__name__}:", *errors]))


def has_tensors(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor has this storage. Its Python object counts as one user."""
    return bool(torch._C._storage_Use_Count(storage._cdata) > 1)


def has_own_loading(part: nn.Module | torch.optim.Optimizer) -> bool:
    """Whether code from outside torch runs when this object is loaded. A module's children are not looked at."""
    hooks: list[Any]
    if isinstance(part, nn.Module):
        names = ("load_state_dict", "_load_from_state_dict")
        hooks = [*part._load_state_dict_pre_hooks.values(), *part._load_state_dict_post_hooks.values()]
    else:
        names = ("load_state_dict", "__setstate__")
        hooks = [*part._optimizer_load_state_dict_pre_hooks.values()]
        hooks += part._optimizer_load_state_dict_post_hooks.values()
    functions = [*(getattr(part, name) for name in names), *(getattr(hook, "hook", hook) for hook in hooks)]
    return not all(str(getattr(function, "__module__", "")).startswith("torch.") for function in functions)


def version_counters(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each counts the writes in place to its tensor, but not those through `.data`. An inference tensor has none."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def has_load_hooks(optimizer: object) -> bool:
    """False for a wrapper that derives from Optimizer, but does not call its __init__."""
    return "_optimizer_load_state_dict_post_hooks" in vars(optimizer)


def forget_dropped_groups(zero: Any) -> None:
    """A ZeroRedundancyOptimizer caches which rank steps each parameter, and has a local group for each of its own."""
    zero._clear_cache()
    del zero.optim.param_groups[len(zero.param_groups) :]


def inner_schedules(schedule: Any) -> list[Any]:
    """Those of a ChainedScheduler or a SequentialLR."""
    return list(getattr(schedule, "_schedulers", ()))


def remaining_schedules(schedule: Any) -> list[Any]:
    """The inner ones that have not ended."""
    ended = sum(milestone <= schedule.last_epoch for milestone in getattr(schedule, "_milestones", ()))
    return inner_schedules(schedule)[ended:]


def last_rates(schedule: Any) -> list[Any]:
    """What `get_last_lr` gives, also for a subclass that never sets it."""
    return getattr(schedule, "_last_lr", [])


def tree_leaves(value: object) -> list[Any]:
    return _pytree.tree_leaves(value)


# ---- DTensor ----


def local_tensor(tensor: Any) -> torch.Tensor:
    """Unlike `to_local`, with no autograd around it."""
    piece: torch.Tensor = tensor._local_tensor
    return piece


def describe_placement(placement: Any) -> list[Any]:
    if placement.is_replicate():
        return ["Replicate"]
    if placement.is_partial():
        return ["Partial", str(placement.reduce_op)]
    strided = hasattr(placement, "split_factor")  # fully_shard over a dimension that tensor parallelism has split
    return ["StridedShard", placement.dim, int(placement.split_factor)] if strided else ["Shard", placement.dim]


def make_placement(description: list[Any]) -> Any:
    from torch.distributed.tensor import placement_types as types

    kind, *arguments = description
    if kind == "StridedShard":
        return types._StridedShard(arguments[0], split_factor=arguments[1])
    return {"Replicate": types.Replicate, "Partial": types.Partial, "Shard": types.Shard}[kind](*arguments)


def split_indices(placement: Any, indices: torch.Tensor, pieces: int) -> list[torch.Tensor]:
    """Splits a vector as the placement splits its dimension of a tensor."""
    kind, _, *rest = describe_placement(placement)
    return list(make_placement([kind, 0, *rest])._split_tensor(indices, pieces, with_padding=False)[0])


# ---- DistributedDataParallel ----


def reduced_parameters(ddp: DistributedDataParallel) -> list[tuple[nn.Parameter, bool]]:
    """In the reducer's order, each with whether its gradient is sparse."""
    return list(zip(*ddp._build_params_for_reducer(), strict=True))


def comm_hook_states(ddp: DistributedDataParallel) -> list[object]:
    return [state for _, state in ddp._comm_hooks]


def wrap_comm_hooks(wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Each reducer gets `wrap(hook)` for the hook that is registered on it, until the result is called."""
    register = dist._register_comm_hook
    dist._register_comm_hook = lambda reducer, state, comm_hook: register(reducer, state, wrap(comm_hook))
    return lambda: setattr(dist, "_register_comm_hook", register)


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Does now the one rebuild that the next forward pass would do: a collective, if it is due."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def has_rebuilt_buckets(ddp: DistributedDataParallel) -> bool:
    return ddp._has_rebuilt_buckets


def has_reducer(ddp: DistributedDataParallel) -> bool:
    return hasattr(ddp, "_ddp_sink_clone") and not ddp._use_python_reducer


def static_graph_is_learnt(ddp: DistributedDataParallel) -> bool:
    return bool(getattr(ddp, "_static_graph_delay_allreduce_enqueued", False))


@contextlib.contextmanager
def backward_without_forward(ddp: DistributedDataParallel) -> Iterator[None]:
    """The reducer takes the gradients that arrive in the block as one synchronised backward pass."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    yield
    if ddp.static_graph and not static_graph_is_learnt(ddp):
        ddp._static_graph_delay_allreduce_enqueued = True
        ddp.reducer._delay_all_reduce()  # type: ignore[attr-defined]


class _NoOpGroup(dist.ProcessGroup):
    def allreduce(self, tensors: list[torch.Tensor], options: object = None) -> Any:  # type: ignore[override]
        done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        done.set_result(tensors)
        return work_of(done)


@contextlib.contextmanager
def without_all_reduce(ddp: DistributedDataParallel) -> Iterator[None]:
    """In the block, the reducer's own sums reach no other rank. Those of a communication hook still do."""
    no_op = _NoOpGroup(ddp.process_group.rank(), ddp.process_group.size())  # type: ignore[call-arg]
    ddp.reducer._update_process_group(no_op)
    try:
        yield
    finally:
        ddp.reducer._update_process_group(ddp.process_group)


def is_inside_backward(ddp: DistributedDataParallel) -> bool:
    """Whether some gradients of a pass have arrived, and the pass has not ended."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def can_renew_reducer(ddp: DistributedDataParallel) -> bool:
    """A hook that is built into torch, or that the wrapper has registered itself, cannot be registered again."""
    is_plain = ddp.mixed_precision is None and not ddp._delay_all_reduce_params
    return is_plain and has_comm_hook(ddp) == bool(ddp._comm_hooks)


def renew_reducer(ddp: Any, parameters: Sequence[tuple[nn.Parameter, bool]]) -> None:
    """Gives the wrapper a reducer as it had when it was made. `parameters` are those of `reduced_parameters`."""
    detach_reducer(ddp)
    tensors, sparse = map(list, zip(*parameters, strict=True))
    ddp._ddp_init_helper(tensors, sparse, ddp._build_debug_param_to_name_mapping(tensors), ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False
        with warnings.catch_warnings(action="ignore"):  # the script has had them
            ddp._set_static_graph()
    for hook, state in ddp._comm_hooks:
        ddp.logger._set_comm_hook_name(hook.__qualname__)
        dist._register_comm_hook(ddp.reducer, state, hook)


def detach_reducer(ddp: DistributedDataParallel) -> None:
    """The script may keep a wrapper, or its parameters, beyond the group."""
    ddp.reducer._remove_autograd_hooks()


# ---- DataLoader ----

PERSISTENT_ITERATOR = "_iterator"


class PersistentIterator:
    """Takes the place of the iterator that a DataLoader with persistent workers keeps, and resets for each epoch."""

    def __init__(self, iterator: Any, begin_epoch: Callable[[], None]) -> None:
        self._iterator = iterator
        self._begin_epoch = begin_epoch

    def _reset(self, loader: object) -> None:
        self._begin_epoch()

    def __iter__(self) -> "PersistentIterator":
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def __len__(self) -> int:
        return len(self._iterator)


def index_source(loader: Any) -> str:
    """The attribute that a DataLoader draws its indices from."""
    return "batch_sampler" if loader._auto_collation else "sampler"


def stop_loader_workers(iterator: Any, grace_seconds: float) -> None:
    """Left alone, torch waits five seconds for each worker that is busy with a batch."""
    if workers := getattr(iterator, "_workers", None):
        timer = threading.Timer(grace_seconds, lambda: [worker.terminate() for worker in workers])
        timer.start()
        try:
            with contextlib.suppress(RuntimeError):  # torch's SIGCHLD handler, about a worker that was killed
                iterator._shutdown_workers()
        finally:
            timer.cancel()
            timer.join()


def skipping_first_broadcast() -> contextlib.AbstractContextManager[None]:
    """A new DDP wrapper does not hand out rank 0's weights, for which it would copy them all twice."""
    return Redirection(torch.distributed.utils._sync_module_states, lambda *args, **kwargs: None)
