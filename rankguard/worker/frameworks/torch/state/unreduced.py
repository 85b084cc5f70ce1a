"""The gradients that fully_shard has not reduced yet, when a script accumulates them from one step into the next."""

from collections.abc import Mapping

from torch import nn

from rankguard.state.format.local_state import LocalState
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec

_ENTRY = "unreduced gradient "  # checkpoints store it


class UnreducedGradients:
    """A LocalStateOwner. They are on no parameter that the script sees."""

    def __init__(self, models: Mapping[str, nn.Module], tensors: TensorCodec) -> None:
        """`models` are by key, and may grow."""
        self._models = models
        self._tensors = tensors
        self._slots: dict[str, private.GradientSlot] | None = None

    def forget_layers(self) -> None:
        """The script may have sharded others."""
        self._slots = None

    def save(self, local_state: LocalState) -> None:
        for name, slot in self._find_slots().items():
            if (gradient := slot.get()) is not None:
                local_state[name] = self._tensors.to_entry(gradient)

    def load(self, local_state: LocalState) -> None:
        for name, slot in self._find_slots().items():
            slot.set(self._tensors.from_entry(local_state.get(name, b"")))

    def _find_slots(self) -> dict[str, private.GradientSlot]:
        if self._slots is None:
            self._slots = {}
            seen: set[nn.Module] = set()
            for key, model in self._models.items():
                slots = private.unreduced_gradient_slots(module for module in model.modules() if module not in seen)
                self._slots |= {f"{_ENTRY}{key}/{index}": slot for index, slot in enumerate(slots)}
                seen.update(model.modules())
        return self._slots
