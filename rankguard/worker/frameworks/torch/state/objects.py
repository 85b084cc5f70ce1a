"""The state of torch's objects in one attempt: what replicas share, and what is rank-local."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from rankguard.errors import CannotStay
from rankguard.state.format.local_state import FOUND, LocalState, LocalStateOwner, NoteInexact
from rankguard.state.format.shards import Ranks
from rankguard.state.format.tree import Packed, Unpackable
from rankguard.worker.frameworks.interface import FIXED_LAYOUT, Reading
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.accelerate.private import is_prepared_loader
from rankguard.worker.frameworks.torch.accelerate.singletons import Singletons
from rankguard.worker.frameworks.torch.state import small_reads
from rankguard.worker.frameworks.torch.state.device_reads import device_reads
from rankguard.worker.frameworks.torch.state.fingerprint import Versions, frozen_versions, large_weights
from rankguard.worker.frameworks.torch.state.gradients import Gradients
from rankguard.worker.frameworks.torch.state.meshes import is_dtensor
from rankguard.worker.frameworks.torch.state.modules import Buffers, load_module
from rankguard.worker.frameworks.torch.state.optimizer_settings import OptimizerSettings
from rankguard.worker.frameworks.torch.state.optimizers import (
    loading_in_place,
    objects_of,
    read_optimizer,
    write_optimizer,
)
from rankguard.worker.frameworks.torch.state.parts import Part, saved_parts
from rankguard.worker.frameworks.torch.state.pretrained import Pretrained
from rankguard.worker.frameworks.torch.state.replica_groups import (
    ReplicaGroups,
    is_zero_optimizer,
    parameters_of,
    ranks_in,
    refuse_unknown_sharding,
    zero_inside,
)
from rankguard.worker.frameworks.torch.state.reshard import cut_like, reshard_module, reshard_optimizer
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec
from rankguard.worker.frameworks.torch.state.unreduced import UnreducedGradients
from rankguard.worker.frameworks.torch.state.wrappers import Wrappers
from rankguard.worker.local_state.stateful import is_stateful


class TorchObjects(TensorCodec):
    warmup_steps = 1
    runs_ahead = True

    def __init__(self, device: torch.device, has_graphs: Callable[[], bool] = lambda: False) -> None:
        """A CUDA graph goes on writing to the tensors that it has captured, so with one they must stay the same."""
        super().__init__(device)
        self._has_graphs = has_graphs
        self.found_scalers: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self._buffers = Buffers(self)
        self._gradients = Gradients(self)
        self._adopted: list[object] = []
        self._parts: dict[int, dict[str, Part]] = {}  # of each adopted object, by its id
        self._models: dict[str, nn.Module] = {}  # by key; also those that are only wrapped, or inside an item
        self._unreduced = UnreducedGradients(self._models, self)
        self._tensors: dict[str, torch.Tensor] = {}  # that are in no model, and may train
        self._settings: list[OptimizerSettings] = []
        self._loop: int | None = None  # the last that the script has started
        self._has_looped = False
        self._trains_unnamed = False
        self._pretrained = Pretrained()
        self._replica_groups = ReplicaGroups()
        self._shards: dict[nn.Module, dict[str, Any]] = {}
        self._versions = Versions()
        self._values = small_reads.ValueInspector()
        self._wrappers = Wrappers()
        self._accelerate = Singletons()
        self._optimizer_steps: Counter[int] = Counter()
        self._stepped: set[int] = set()  # ids of parameters, since the last step's end
        self._warnings: list[str] = []
        self._grad_enabled_at_entry = torch.is_grad_enabled()
        self._grad_enabled_in_loop = torch.is_grad_enabled()
        self._dtype_at_entry = torch.get_default_dtype()
        self.note_step_start()
        self._step_hook = register_optimizer_step_post_hook(self._optimizer_stepped)

    # Shared state

    def ranks_in(self, group: object) -> Ranks:
        return ranks_in(group)

    def is_state(self, value: object) -> bool:
        return is_stateful(value)

    def pin(self, value: object) -> None:
        return None

    def adopt(self, key: str, value: object, declared: Ranks | None) -> None:
        value = zero_inside(value)
        refuse_unknown_sharding(value)
        if is_prepared_loader(value):
            raise Unpackable("a prepared loader, whose state_dict() is not its position; pass it to job.batches()")
        self._adopted.append(value)
        self._unreduced.forget_layers()
        self._replica_groups.forget_wrapped()
        if declared is not None:
            self._replica_groups.declare(value, declared)
        if isinstance(value, nn.Module):
            self._watch(key, value)
            self._shards[value] = {name: p for name, p in value.state_dict(keep_vars=True).items() if is_dtensor(p)}
        if not is_stateful(value):
            self._tensors |= _tensors_in(key, value)
            return
        self._parts[id(value)] = saved_parts(key, value)
        for path, part in self._parts[id(value)].items():
            if isinstance(part, nn.Module):
                self._models[path] = part
            elif private.has_load_hooks(part):
                self._adopt_optimizer(path, part)
            self._gradients.watch({path: parameters_of(part)}, may_grow=isinstance(part, Optimizer))

    def release(self, value: object) -> None:
        value = zero_inside(value)
        self._adopted = [other for other in self._adopted if other is not value]
        self._parts.pop(id(value), None)
        self._settings = [settings for settings in self._settings if settings.optimizer is not value]

    def holders(self, value: object) -> Ranks | None:
        return self._replica_groups.of(value, self._wrappers) if isinstance(value, nn.Module | Optimizer) else None

    def is_undeclared_model(self, value: object) -> bool:
        return isinstance(value, nn.Module) and self.holders(value) is None and bool(parameters_of(value))

    def is_partitioned(self, value: Any) -> bool:
        value = zero_inside(value)
        return is_zero_optimizer(value) and bool(value.process_group.size() == dist.get_world_size())

    def take_unfrozen(self) -> bool:
        return self._gradients.take_unfrozen()

    def optimizer_communicates(self) -> bool:
        return any(map(is_zero_optimizer, self._adopted))

    def layout(self, value: Any) -> str:
        """Checkpoints store the result, so it must stay the same for the same layout."""
        value = zero_inside(value)
        if isinstance(value, nn.Module):
            wrapper = private.wrapper_prefix(value)
        elif is_zero_optimizer(value):
            wrapper = "ZeRO" if self.is_partitioned(value) else FIXED_LAYOUT + "ZeRO"
        else:
            wrapper = ""
        arrays = parameters_of(value) or private.tree_leaves(value)
        shardings = [(tuple(array.device_mesh.shape), array.placements) for array in arrays if is_dtensor(array)]
        return wrapper + xxhash.xxh3_64_hexdigest(repr(shardings).encode()) if shardings else wrapper

    def read(self, value: Any) -> Any:
        value = zero_inside(value)
        if not isinstance(value, nn.Module):
            with contextlib.ExitStack() as hooks:
                for settings in self._settings:
                    hooks.enter_context(settings.reading())
                return read_optimizer(value)
        buffers = {id(buffer) for buffer in value.buffers()}
        shards = self._shards.get(value, {})
        state = {key: item for key, item in value.state_dict(keep_vars=True).items() if id(item) not in buffers}
        # A stop may catch fully_shard while it swaps the gathered parameters in.
        return {key: item if is_dtensor(item) else shards.get(key, item) for key, item in state.items()}

    def reshard(self, value: Any, whole: Any, export: Mapping[str, Any]) -> object:
        value = zero_inside(value)
        if isinstance(value, nn.Module):
            return reshard_module(value, self.read(value), whole, export.get("keys", {}), self)
        if isinstance(value, Optimizer):
            self._watch_wrapped()
            for settings in self._settings:
                if settings.optimizer.param_groups is value.param_groups:
                    settings.groups.read_records(value, whole)
            return reshard_optimizer(value, whole, self)
        return cut_like(value.state_dict() if is_stateful(value) else value, whole, self)

    def export(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, nn.Module):
            return {}
        entries = {id(buffer): entry for entry, buffer in self._buffers.entries() if buffer is not None}
        prefix = private.wrapper_prefix(value)
        state = value.state_dict(keep_vars=True)
        buffer_shards = {}
        for key, item in state.items():
            if id(item) in entries and is_dtensor(item) and item.device_mesh.get_coordinate() is not None:
                shard = self.meshes.shard(item)
                buffer_shards[key] = [shard.mesh, shard.spans, list(item.shape)]
        export = {
            "keys": {key: (key.removeprefix(prefix), entries.get(id(item))) for key, item in state.items()},
            "buffer_shards": buffer_shards,
            "pretrained": self._pretrained.describe(value, state, prefix),
        }
        return {name: part for name, part in export.items() if part}

    def write(self, value: Any, state: Packed) -> None:
        value = zero_inside(value)
        if isinstance(value, nn.Module):
            load_module(value, state, self)
            return
        self._watch_wrapped()
        parts = self._parts.get(id(value)) or saved_parts("", value)
        with contextlib.ExitStack() as hooks:
            for settings in self._settings:
                hooks.enter_context(settings.writing())
            for optimizer in filter(private.has_load_hooks, _optimizers_among(parts)):
                hooks.enter_context(loading_in_place(optimizer, keeps_tensors=self._has_graphs()))
            write_optimizer(value, self.unpack_to_keep(state))

    def weights(self, value: object) -> set[int]:
        return {piece.data_ptr() for _, piece in large_weights(value)} if isinstance(value, nn.Module) else set()

    def frozen(self, value: object) -> dict[int, Hashable]:
        return frozen_versions(value) if isinstance(value, nn.Module) else {}

    def loads_as_given(self, value: object) -> bool:
        if isinstance(value, nn.Module):
            return not any(map(private.has_own_loading, value.modules()))
        return isinstance(value, Optimizer) and private.has_load_hooks(value) and not private.has_own_loading(value)

    def version(self, value: object) -> object:
        value = zero_inside(value)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return value.last_epoch
        if type(value) is torch.amp.GradScaler:  # its tensors are made in a forward pass, which is no change
            writes = sum(private.version_counters(list(private.scaler_tensors(value).values())))
            return writes, [setting for setting in vars(value).values() if isinstance(setting, int | float)]
        if not (is_stateful(value) and hasattr(value, "param_groups")):
            return self._versions.of(value)
        inner = _optimizers_among(self._parts.get(id(value), {}))  # of a wrapper
        optimizers = [value, *inner] if isinstance(value, Optimizer) else inner
        return [self._optimizer_steps[id(optimizer)] for optimizer in optimizers] or None

    # A step's reads

    @property
    def reads_device(self) -> bool:
        return device_reads.is_in_use

    def begin_reading(self, reading: Reading) -> None:
        device_reads.begin(reading)

    def end_reading(self) -> None:
        device_reads.end()

    def expect(self, values: Sequence[object], to_inspect: bool = False) -> None:
        if to_inspect:
            self._values.expect(values)
        else:
            small_reads.expect(values)

    def take_missed_write(self) -> bool:
        return device_reads.take_missed_write()

    def inspect(self, value: object) -> tuple[bool, float | None] | None:
        return self._values.inspect(value) if isinstance(value, torch.Tensor) else None

    # For the discovery of state that the script did not name

    def covered(self) -> list[object]:
        """Every object whose state is kept already, here or by an adopted item."""
        self._watch_wrapped()
        covered: list[object] = [buffer for _, buffer in self._buffers.entries() if buffer is not None]
        for parts in self._parts.values():
            for part in parts.values():
                covered += objects_of(part) if isinstance(part, Optimizer) else part.parameters()
        return covered

    def watches(self, module: nn.Module) -> bool:
        """Whether its buffers and its train or eval mode are kept."""
        self._watch_wrapped()
        return module in self._buffers

    def hook_states(self) -> dict[str, object]:
        """What the script gave to `register_comm_hook` as state, by a name that is the same in each attempt."""
        self._watch_wrapped()
        return self._wrappers.hook_states()

    def watch_gradients(self, path: str, tensors: Iterable[torch.Tensor]) -> None:
        """For tensors that train but are in no adopted item, by a path that is the same in each attempt."""
        self._gradients.watch({FOUND + path: tensors})
        self._trains_unnamed = True

    # Rank-local state

    def save(self, local_state: LocalState) -> None:
        for owner in self._owners():
            owner.save(local_state)

    def load(self, local_state: LocalState) -> None:
        self._watch_wrapped()
        for owner in self._owners():
            owner.load(local_state)

    def report_to(self, note_inexact: NoteInexact) -> None:
        self._buffers.report_to(note_inexact)

    def check(self, local_state: LocalState) -> None:
        self._buffers.check(local_state)

    def before_save(self) -> None:
        self._watch_wrapped()
        self._wrappers.note_layouts()
        if self._accelerate.is_accumulating:  # known before the vote, so they are no effect of this rank's update
            self._gradients.note_step(self._stepped)

    def note_loop_start(self, loop: int | None) -> None:
        self._replica_groups.forget_wrapped()
        self._unreduced.forget_layers()
        self._loop = loop
        self._has_looped = True
        self._grad_enabled_in_loop = torch.is_grad_enabled()
        for settings in self._settings:
            self._end_set_up(settings)

    def note_step_start(self) -> None:
        self._dtype_at_step_start = torch.get_default_dtype()
        self._first_hook_of_step = RemovableHandle.next_id

    def note_step(self, updated: bool) -> None:
        knows_optimizers = bool(self._settings) or self._trains_unnamed
        self._gradients.note_step(None if updated and not knows_optimizers else self._stepped)
        self._stepped = set()

    def warnings(self) -> Iterator[str]:
        while self._warnings:
            yield self._warnings.pop(0)

    def abandon_step(self) -> None:
        self._forget_step()
        torch.set_default_dtype(self._dtype_at_step_start)
        self._stepped = set()
        for settings in self._settings:
            settings.note_written()
        if not self._wrappers.can_rewind():
            raise CannotStay("a DistributedDataParallel wrapper has a built-in communication hook")
        if not private.reset_sharded_modules():
            raise CannotStay("this version of torch cannot reset a sharded model in the middle of a step")

    def resume(self, in_place: bool) -> None:
        device_reads.start_over()
        if not (in_place or self._has_graphs()):
            self._gradients.drop()
        self._wrappers.resume(in_place)
        self.note_step_start()

    def finish_resuming(self, with_peers: bool) -> None:
        self._wrappers.finish_resuming(with_peers)

    def after_seeking(self, local_state: LocalState) -> None:
        self._accelerate.load(local_state)

    def unhook(self) -> None:
        device_reads.forget()
        self._step_hook.remove()
        self._wrappers.unhook()

    def close(self) -> None:
        self.unhook()
        self._wrappers.close()
        self._accelerate.close()
        self._gradients.drop()
        self._forget_step()
        torch.set_grad_enabled(self._grad_enabled_at_entry)
        torch.set_default_dtype(self._dtype_at_entry)

    def _forget_step(self) -> None:
        for value in (*self._adopted, *self.found_scalers):
            if isinstance(value, torch.amp.GradScaler):
                private.forget_unscaling(value)
        torch.set_grad_enabled(self._grad_enabled_in_loop)
        if RemovableHandle.next_id != self._first_hook_of_step:  # the step would have removed them, or adds them again
            for parameter in self._named_parameters().values():
                private.remove_hooks_since(parameter, self._first_hook_of_step)

    def _owners(self) -> list[LocalStateOwner]:
        return [self._buffers, self._gradients, self._unreduced, self._wrappers, self._accelerate, *self._settings]

    def _watch(self, key: str, module: nn.Module) -> None:
        self._models[key] = module
        self._buffers.watch(key, module)
        self._gradients.watch({key: module.parameters()})

    def _watch_wrapped(self) -> None:
        """A wrapped model may be part of an item that has a state_dict of its own, and its buffers are still ours."""
        for key, module in self._wrappers.take_new_models():
            self._watch(key, module)

    def _adopt_optimizer(self, key: str, optimizer: Optimizer) -> None:
        if any(settings.share(key, optimizer) for settings in self._settings):
            return
        self._settings.append(OptimizerSettings(key, optimizer, self._named_parameters, self, self._warnings.append))
        if key.startswith(FOUND):  # it is found in a loop, so no set-up follows
            self._end_set_up(self._settings[-1])

    def _end_set_up(self, settings: OptimizerSettings) -> None:
        if self._has_looped and not self._optimizer_steps[id(settings.optimizer)]:
            settings.note_loop_start(self._loop)

    def _named_parameters(self) -> dict[str, torch.Tensor]:
        """The names are the same in any wrapper."""
        named: dict[str, torch.Tensor] = {}
        for key, model in self._models.items():
            prefix = private.wrapper_prefix(model)
            named |= {f"{key}/{name.removeprefix(prefix)}": parameter for name, parameter in model.named_parameters()}
        return named | self._tensors

    def _optimizer_stepped(self, optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            self._stepped.update(map(id, group["params"]))
        self._optimizer_steps[id(optimizer)] += 1


def _optimizers_among(parts: Mapping[str, Part]) -> list[Optimizer]:
    return [part for part in parts.values() if isinstance(part, Optimizer)]


def _tensors_in(key: str, data: object) -> dict[str, torch.Tensor]:
    leaves = enumerate(private.tree_leaves(data))
    return {f"{key}/{index}": leaf for index, leaf in leaves if isinstance(leaf, torch.Tensor)}
