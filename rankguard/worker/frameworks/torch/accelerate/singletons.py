"""What Accelerate keeps for the whole process: whether gradients are summed in this step, and the open loaders."""

import contextlib
import gc
import json
import weakref
from dataclasses import dataclass
from typing import Any

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch.accelerate import private

_ENTRY_NAME = "accelerate"  # checkpoints store it

# The loaders of job.batches(), by the keys that are the same in each attempt.
job_loaders: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Singletons:
    """One for each attempt, made before the script's function is called. It is a LocalStateOwner."""

    def __init__(self) -> None:
        self._at_entry = {name: dict(shared) for name, shared in private.singletons().items()}
        self._prepared = {
            accelerator: {name: list(members) for name, members in private.prepared_lists(accelerator).items()}
            for accelerator in _accelerators()
        }
        self._stand_ins: list[_LeftOpen] = []  # Accelerate refers to loaders weakly

    @property
    def is_accumulating(self) -> bool:
        """Whether prepared optimizers leave this step's gradients to the next."""
        state = private.gradient_state()
        return state is not None and not state.sync_gradients

    def save(self, local_state: LocalState) -> None:
        if state := private.gradient_state():
            loaders = [_describe(loader) for loader in _reachable(state.dataloader_references)]
            local_state[_ENTRY_NAME] = json.dumps([bool(state.sync_gradients), loaders]).encode()

    def load(self, local_state: LocalState) -> None:
        state = private.gradient_state()
        if not (state and _ENTRY_NAME in local_state):
            return
        state.sync_gradients, described = json.loads(local_state[_ENTRY_NAME])
        live = [*job_loaders.values(), *_reachable(state.dataloader_references)]
        live.sort(key=lambda loader: isinstance(loader, _LeftOpen))
        loaders = []
        for name, is_at_end, remainder in described:
            index = next((index for index, loader in enumerate(live) if _name_of(loader) == name), None)
            loader = _LeftOpen(name) if index is None else live.pop(index)
            loader.end_of_dataloader = is_at_end
            loader.remainder = remainder
            loaders.append(loader)
        self._stand_ins = [loader for loader in loaders if isinstance(loader, _LeftOpen)]
        state.dataloader_references = [None, *loaders]

    def close(self) -> None:
        """The function has failed. Its next call must find Accelerate as a new process does."""
        job_loaders.clear()
        for accelerator in _accelerators():  # or save_state() would write this attempt's models too
            for name, members in private.prepared_lists(accelerator).items():
                members[:] = self._prepared.get(accelerator, {}).get(name, [])
        singletons = private.singletons()
        # Otherwise they stay, for an Accelerator that job.once() keeps. A mesh's groups end with the attempt.
        mesh = singletons["AcceleratorState"].get("device_mesh")
        if mesh is not self._at_entry["AcceleratorState"].get("device_mesh"):
            singletons["AcceleratorState"].clear()
            singletons["AcceleratorState"].update(self._at_entry["AcceleratorState"])
        if state := private.gradient_state():
            state.sync_gradients = True
            state.dataloader_references = [None]
            vars(state).update(self._at_entry["GradientState"])


@dataclass(eq=False)
class _LeftOpen:
    """Stands for a loader that the script left with `break`. It hides those before it until that loader ends."""

    name: str
    end_of_dataloader: bool = False
    remainder: int = -1

    def __eq__(self, other: object) -> bool:
        return other is not None and _name_of(other) == self.name

    __hash__ = object.__hash__


def _accelerators() -> list[object]:
    """An instance refers to its class."""
    if not private.gradient_state():
        return []
    kind = private.accelerator_class()
    return [held for held in gc.get_referrers(kind, *kind.__subclasses__()) if issubclass(type(held), kind)]


def _reachable(loaders: list[Any]) -> list[Any]:
    """The last loader counts, and one that ends is removed everywhere. A freed one is None, and is never removed."""
    reachable: dict[int, Any] = {}
    for loader in reversed(loaders):
        if loader is None:
            break
        reachable.setdefault(id(loader), loader)
    return list(reversed(reachable.values()))


def _describe(loader: Any) -> tuple[str, bool, int]:
    return _name_of(loader), bool(loader.end_of_dataloader), int(loader.remainder)


def _name_of(loader: Any) -> str:
    """The same in each process."""
    if isinstance(loader, _LeftOpen):
        return loader.name
    for key, known in job_loaders.items():
        if known is loader:
            return key
    with contextlib.suppress(TypeError):  # a stream has no length
        return f"{len(loader)} batches of a {type(loader.dataset).__name__}"
    return f"a {type(loader.dataset).__name__}"
