"""The trainer's PyTorch backend: parts are modules, replicated on all ranks."""

import contextlib
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import default_collate

import rankguard
from rankguard.trainer.backend import LOSS, Backend, Metrics, Trees, inputs_and_targets, mean, named_metrics
from rankguard.trainer.errors import ConfigError
from rankguard.trainer.torch_gradients import GradientAverager, broadcast_from_rank_0
from rankguard.trainer.trees import map_leaves

_PLAIN = (type(None), bool, int, float, complex, str, bytes, set, torch.dtype, torch.device, torch.Size)
_COMPILED = "_orig_mod."  # what torch.compile puts into a module's keys


class TorchBackend(Backend):
    framework = "torch"
    suffix = ".pt"

    def build(self) -> None:
        for name, part in self.parts.items():
            if not isinstance(part, nn.Module):
                raise ConfigError(f"{name}: its factory should return a torch.nn.Module, not a {type(part).__name__}")
            if any(map(nn.parameter.is_lazy, part.parameters())):
                raise ConfigError(f"{name}: it has a lazy module; give that its sizes, or call it once in the factory")
            if name not in self.trainable:
                part.requires_grad_(False).eval()
        for task, names in self.tasks.items():
            if not any(p.requires_grad for name in names for p in self.parts[name].parameters()):
                raise ConfigError(f"{' and '.join(names)}: these have no parameter to train")
            loss = self.losses[task]
            if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
                raise ConfigError(f"the loss of {task} has parameters to train; those belong in its head")
        losses = (loss for loss in self.losses.values() if isinstance(loss, nn.Module))  # for their buffers and modes
        members = {"parts": nn.ModuleList(self.parts.values()), "losses": nn.ModuleList(losses)}
        self.model = nn.ModuleDict(members).to(self.device)
        self._as_built = {name: buffer.clone() for name, buffer in self._unsaved_buffers().items()}
        self._parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = self.make_optimizer(self._parameters)

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        settings = self.config.optimizer
        if settings.type == "sgd":
            return torch.optim.SGD(parameters, momentum=settings.momentum, weight_decay=settings.weight_decay)
        kind = torch.optim.AdamW if settings.type == "adamw" else torch.optim.Adam
        first, second = settings.betas
        return kind(parameters, betas=(first, second), eps=settings.eps, weight_decay=settings.weight_decay)

    def make_ranks_equal(self) -> None:
        broadcast_from_rank_0(self.model.parameters())

    def join(self, job: rankguard.Job) -> None:
        job.protect(model=rankguard.per_group(self.model, list(range(job.world_size))), optimizer=self.optimizer)
        self._in_use = {task: nn.ModuleList(self._modules_of(task)) for task in self.tasks}
        self._averagers = {
            task: GradientAverager([parameter for parameter in modules.parameters() if parameter.requires_grad])
            for task, modules in self._in_use.items()
        }

    def compute(self, task: str, batches: Sequence[Any], rate: float) -> tuple[Metrics, object]:
        self._rate = rate
        results = []
        broadcast_from_rank_0(self._in_use[task].buffers())  # as DDP does; a checkpoint has only rank 0's
        for count, batch in enumerate(batches, start=1):
            metrics = self._forward(task, batch)
            if not getattr(metrics[LOSS], "requires_grad", False):
                raise ConfigError(f"the loss of {task} has no gradient; return the tensor, not its item()")
            loss = metrics[LOSS] / len(batches) if len(batches) > 1 else metrics[LOSS]
            if count < len(batches):
                loss.backward()
            else:
                self._averagers[task].run_backward(loss.backward)
            results.append(_numbers(metrics))
        limit = self.config.training.gradient_max_norm
        norm = nn.utils.clip_grad_norm_(self._parameters, limit) if limit else None
        return mean(results), norm

    def apply(self) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self, task: str, batch: Any) -> Metrics:
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            self.model.eval()
            with torch.no_grad():
                return _numbers(self._forward(task, batch))
        finally:
            for module, training in modes:  # parents come first
                if module.training != training:
                    module.train(training)

    def weights(self) -> Trees:
        return {
            name: {key.replace(_COMPILED, ""): value for key, value in part.state_dict().items()}
            for name, part in self.parts.items()
        }

    def load_weights(self, weights: Trees) -> None:
        for name, part in self.parts.items():
            state = part.state_dict()  # has the version metadata that loading consults
            state.update({key: _as_tensors(weights[name][key.replace(_COMPILED, "")]) for key in state})
            part.load_state_dict(state)

    def optimizer_state(self) -> Trees:
        state = self.optimizer.state
        return {name: {key: state[p] for key, p in self._named(name) if state.get(p)} for name in self.parts}

    def load_optimizer_state(self, state: Trees) -> None:
        saved = {p: own[key] for name, own in state.items() for key, p in self._named(name) if key in own}
        ordered = (p for group in self.optimizer.param_groups for p in group["params"])
        numbered = {index: saved[parameter] for index, parameter in enumerate(ordered) if parameter in saved}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": numbered})

    def other_state(self) -> Any:
        """The unsaved buffers that steps have changed. A restart may mean to set the others, such as class weights."""
        now = self._unsaved_buffers()
        return {name: b for name, b in now.items() if name not in self._as_built or not b.equal(self._as_built[name])}

    def load_other_state(self, state: Any) -> None:
        for name in state.keys() & self._unsaved_buffers().keys():
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, state[name].to(self.device))

    @classmethod
    def seed(cls, seed: int) -> None:
        super().seed(seed)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes 20 times as long
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)

    @classmethod
    def collate(cls, samples: Sequence[Any]) -> Any:
        return default_collate(list(samples))

    @classmethod
    def write(cls, path: Path, checkpoint: dict[str, Any]) -> None:
        with path.open("wb") as file:  # given a path, torch would record the temporary file's name
            torch.save(_portable(checkpoint, {}), file)

    @classmethod
    def read(cls, path: Path) -> Any:
        try:
            with zipfile.ZipFile(path) as archive:
                damaged = archive.testzip()  # torch does not look at the checksums that it writes
            if not damaged:
                return torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            reason = "it holds more than weights and plain values" if "weights_only" in str(error) else error
            raise rankguard.CheckpointError(f"{path} is damaged, or no checkpoint of torch's: {reason}") from None
        raise rankguard.CheckpointError(f"{path} is damaged: {damaged} does not match its checksum")

    @classmethod
    @contextlib.contextmanager
    def session(cls) -> Iterator[None]:
        is_callers = dist.is_initialized()
        try:
            yield
        finally:
            if dist.is_initialized() and not is_callers:
                dist.destroy_process_group()

    def _forward(self, task: str, batch: Any) -> dict[str, Any]:
        values, targets = inputs_and_targets(_as_tensors(batch, self.device))
        for name in self.tasks[task]:
            values = self.parts[name](values)
        return named_metrics(self.losses[task](values, targets))

    def _modules_of(self, task: str) -> list[nn.Module]:
        members = [*(self.parts[name] for name in self.tasks[task]), self.losses[task]]
        return [member for member in members if isinstance(member, nn.Module)]

    def _unsaved_buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that `weights()` lacks: those of losses, and those that are not persistent."""
        saved = {f"parts.{key}" for key in self.model["parts"].state_dict()}
        return {name: buffer for name, buffer in self.model.named_buffers() if name not in saved}

    def _named(self, name: str) -> Iterator[tuple[str, nn.Parameter]]:
        return ((key.replace(_COMPILED, ""), parameter) for key, parameter in self.parts[name].named_parameters())


def _numbers(metrics: Mapping[str, Any]) -> Metrics:
    return {name: float(value.item() if hasattr(value, "item") else value) for name, value in metrics.items()}


def _as_tensors(tree: Any, device: torch.device | None = None) -> Any:
    def convert(_: object, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        return leaf.to(device) if device and hasattr(leaf, "to") else leaf

    return map_leaves(convert, tree, is_leaf=lambda member: hasattr(member, "to"))  # a PackedSequence is a tuple


def _portable(value: Any, on_host: dict[object, torch.Tensor]) -> Any:
    """Moves tensors to the CPU, shared ones once.

    Pickle records which strings are the same object. They are interned, so that equal state gives equal bytes.
    """
    if isinstance(value, dict):
        return {_portable(key, on_host): _portable(member, on_host) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_portable(member, on_host) for member in value)
    if isinstance(value, torch.Tensor):
        if id(value) not in on_host:
            on_host[id(value)] = value.cpu()
        return on_host[id(value)]
    if isinstance(value, np.generic):
        return value.item()
    if type(value) not in _PLAIN:
        raise ConfigError(f"the model's state has a {type(value).__name__}, which could not be loaded safely again")
    return sys.intern(value) if type(value) is str else value
