"""What a user changes in an optimizer's options on resuming from a checkpoint: in the set-up, or in `on_load`."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from rankguard.errors import UsageError
from rankguard.worker.frameworks.torch import private
from rankguard.worker.frameworks.torch.state import schedules
from rankguard.worker.frameworks.torch.state.options import Options, decode, encode
from rankguard.worker.frameworks.torch.state.tensors import TensorCodec

_ONE_CYCLE_RATES = ("initial_lr", "max_lr", "min_lr")
_ROUNDING = 1e-6  # between a rate's closed form and the product of its steps
_NEED_OTHER_STATE = ("amsgrad", "centered", "fused", "capturable")  # when they are switched on


@dataclass(frozen=True)
class SetUpGroup:
    """A parameter group as the set-up gave it."""

    options: Options
    base_rates: list[float]  # of its schedules
    rate_is_scheduled: bool  # a schedule computed it, and no later line has set another

    @classmethod
    def of_each(cls, optimizer: Optimizer, options: list[Options]) -> list["SetUpGroup"]:
        found = schedules.schedules_of(optimizer) if any("initial_lr" in group for group in options) else []
        last_rates = {(i, float(rate)) for schedule in found for i, rate in enumerate(private.last_rates(schedule))}
        return [
            cls(own, schedules.base_rates(found, index), bool(found) and (index, float(group["lr"])) in last_rates)
            for index, (group, own) in enumerate(zip(optimizer.param_groups, options, strict=True))
        ]


class Edits:
    """Those of one group. Each is logged, or refused with UsageError."""

    def __init__(
        self, key: str, optimizer: Optimizer, index: int, tensors: TensorCodec, log: Callable[[str], None]
    ) -> None:
        self._where = f"group {index} of {key!r}"
        self._optimizer = optimizer
        self._index = index
        self._tensors = tensors
        self._log = log

    def of_set_up(self, before: Options, set_up: SetUpGroup, saved: Options) -> Options:
        """`before` is what the set-up gave in the launch that saved. Returns the options that are to change."""
        now = set_up.options
        changed = [name for name in now if before.get(name, saved.get(name, ...)) != now[name]]
        if not changed:
            return {}
        found = schedules.schedules_of(self._optimizer)
        is_cycled = any(getattr(schedule, "cycle_momentum", False) for schedule in found)
        # A set-up that computes the rate from job.step comes to the saved one.
        follows_step = "lr" in changed and self._are_close(now["lr"], saved.get("lr"))
        edits = {}
        for name in changed:
            option = now[name]
            if name not in saved:
                edits[name] = option
            elif name not in before or self._is_trained(name, before, saved):
                continue
            elif found and name in schedules.OWNED_OPTIONS:
                if not (follows_step or (name == "lr" and set_up.rate_is_scheduled)):
                    raise self._refusal(self._change(name, before[name], option), found, "Put the old value back, and")
            elif self._needs_other_state(name, saved[name], option):
                self._log(f"{self._change(name, before[name], option)}. The old value stays: the state does not fit")
            elif not (is_cycled and name == "momentum"):
                if is_cycled and name == "betas":  # the first is the schedule's
                    option = encode((self._value(saved[name])[0], *self._value(option)[1:]), self._tensors)
                if not self._are_close(option, saved[name]):
                    edits[name] = option
                    self._log(
                        f"{self._change(name, before[name], now[name])}. The new value holds, in place of the "
                        f"checkpoint's {self._shown(saved[name])}"
                    )
        return edits

    def of_callback(self, changes: Options, set_up: SetUpGroup | None, saved: Options) -> None:
        for name, option in changes.items():
            change = f"on_load sets {name} of {self._where} to {self._shown(option)}"
            if name == "lr" and set_up:
                found = schedules.schedules_of(self._optimizer)
                if self._is_overwritten(found, set_up, saved | changes):
                    raise self._refusal(change, found, "So")
            self._log(f"{change}, in place of the checkpoint's {self._shown(saved.get(name))}")

    def _is_overwritten(self, found: list[Any], set_up: SetUpGroup, now: Options) -> bool:
        """Whether a schedule will set the rate anew, from values that the script has left alone."""
        if not any(map(schedules.overwrites_rate, schedules.outermost(found))):
            return False
        reads_group = any(isinstance(schedule, torch.optim.lr_scheduler.OneCycleLR) for schedule in found)
        if reads_group and any(now.get(name) != set_up.options.get(name) for name in _ONE_CYCLE_RATES):
            return False
        return schedules.base_rates(found, self._index) == set_up.base_rates

    def _is_trained(self, name: str, before: Options, saved: Options) -> bool:
        """Some optimizers keep state in their groups, such as a count or an estimate, which starts from an option."""
        if before[name] == saved[name] or name in schedules.OWNED_OPTIONS:
            return False
        kinds = [kind for kind in type(self._optimizer).__mro__ if issubclass(kind, Optimizer)]
        arguments = {argument for kind in kinds for argument in inspect.signature(kind.__init__).parameters}
        return name not in {*arguments, "momentum", "betas", "weight_decay"}

    def _needs_other_state(self, name: str, saved: Any, option: Any) -> bool:
        is_rmsprop_momentum = name == "momentum" and isinstance(self._optimizer, torch.optim.RMSprop)
        return (name in _NEED_OTHER_STATE or is_rmsprop_momentum) and bool(option) and not saved

    def _refusal(self, change: str, found: list[Any], opening: str) -> UsageError:
        names = ", ".join(sorted({type(schedule).__name__ for schedule in schedules.outermost(found)}))
        return UsageError(
            f"{change}, but a schedule ({names}) owns that value, and goes on from the checkpoint. {opening} change "
            f"the rate in the on_load method of a rankguard.Callback by setting {schedules.how_to_change(found)}"
        )

    def _change(self, name: str, before: Any, now: Any) -> str:
        return (
            f"the set-up gives {name} of {self._where} as {self._shown(now)}, and gave {self._shown(before)} when "
            "the checkpoint was saved"
        )

    def _are_close(self, option: Any, other: Any) -> bool:
        one = self._plain(option)
        two = self._plain(other)
        are_floats = isinstance(one, float) and isinstance(two, float)
        return math.isclose(one, two, rel_tol=_ROUNDING) if are_floats else bool(one == two)

    def _shown(self, option: Any) -> str:
        value = self._plain(option)
        return f"{value:g}" if isinstance(value, float) else repr(value)

    def _plain(self, option: Any) -> Any:
        value = self._value(option)
        return value.tolist() if isinstance(value, torch.Tensor | np.generic) else value

    def _value(self, option: Any) -> Any:
        return decode(option, self._tensors)
