"""What is rank-local in parameters: whether they train, and the gradients that a step leaves on them."""

import operator
from collections.abc import Container, Iterable, Mapping

import torch

from rankguard.state.format.local_state import FOLLOWS_DONOR, LocalState
from rankguard.worker.frameworks.torch.state.flag_lists import FlagLists
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec, copy_into

_FLAGS = FOLLOWS_DONOR + "parameters"
_TRAINS = 1
_HAS_GRADIENT = 2
_trains = operator.attrgetter("requires_grad")


class Gradients:
    """Gradients are dropped at a fault, unless the script carries them from one step into the next."""

    def __init__(self, tensors: TensorCodec) -> None:
        self._carried: set[int] = set()  # ids of parameters
        self._frozen: dict[int, torch.Tensor] = {}  # by id: those that have not trained since they were first seen
        self._tensors = tensors
        self._parameters = FlagLists[torch.Tensor](_FLAGS)

    def watch(self, parameters_by_key: Mapping[str, Iterable[torch.Tensor]], may_grow: bool = False) -> None:
        known = self._parameters.members
        self._parameters.add(parameters_by_key, may_grow)
        members = self._parameters.members.items()
        self._frozen |= {key: member for key, member in members if key not in known and not member.requires_grad}

    def take_unfrozen(self) -> bool:
        if not any(map(_trains, self._frozen.values())):
            return False
        self._frozen = {key: parameter for key, parameter in self._frozen.items() if not parameter.requires_grad}
        return True

    def save(self, local_state: LocalState) -> None:
        self._parameters.save(local_state, _flags_of)
        if not self._carried:
            return
        for place, parameter in self._parameters.places():
            if id(parameter) in self._carried:
                local_state[f"gradient {place}"] = self._tensors.to_entry(parameter.grad)

    def load(self, local_state: LocalState) -> None:
        self._carried = set()
        for place, parameter, flags in self._parameters.saved(local_state):
            parameter.requires_grad_(bool(flags & _TRAINS))
            if (entry := local_state.get(f"gradient {place}")) is not None:
                self._carried.add(id(parameter))
            if not flags & _HAS_GRADIENT:
                parameter.grad = None
            elif (saved := self._tensors.from_entry(entry or b"")) is not None:
                if parameter.grad is None or not copy_into(parameter.grad, saved):
                    parameter.grad = saved
            elif parameter.grad is None:  # an optimizer decays a parameter whose gradient is zero, but not with None
                parameter.grad = torch.zeros_like(parameter)
            else:  # the script may have made it a view of a buffer of its own
                parameter.grad.detach().zero_()

    def note_step(self, stepped: Container[int] | None) -> None:
        """`stepped` has the ids of the parameters that an optimizer has just stepped; None stands for all."""
        if stepped is None:
            self._carried = set()
        else:
            parameters = self._parameters.members.items()
            self._carried = {key for key, parameter in parameters if parameter.grad is not None and key not in stepped}

    def drop(self) -> None:
        for parameter in self._parameters.members.values():
            parameter.grad = None


def _flags_of(parameter: torch.Tensor) -> int:
    trains = _TRAINS if parameter.requires_grad else 0
    return trains if parameter.grad is None else trains | _HAS_GRADIENT
