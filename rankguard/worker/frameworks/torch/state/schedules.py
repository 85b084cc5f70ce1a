"""The learning-rate schedules on an optimizer, named or not: which options they own, and their lists by group."""

import gc
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import xxhash
from torch.optim import Optimizer, lr_scheduler, swa_utils
from torch.optim.lr_scheduler import LRScheduler

from rankguard.worker.frameworks.torch import private

OWNED_OPTIONS = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")

_LISTS_BY_GROUP = ("base_lrs", "max_lrs", "min_lrs", "base_momentums", "max_momentums", "lr_lambdas")
_FROM_CURRENT_RATE = (
    lr_scheduler.ConstantLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.ReduceLROnPlateau,
    lr_scheduler.StepLR,
    swa_utils.SWALR,
)

# Stands for a group's function in a LambdaLR: the number of an earlier group that has it too, or its code's digest.
FunctionReference = int | str | None


def schedules_of(optimizer: Optimizer) -> list[Any]:
    """It searches the heap, because an optimizer does not know its schedules. So it is not for every step."""
    kinds = set(_with_subclasses(LRScheduler))
    schedules = [value for value in gc.get_objects() if type(value) in kinds]
    groups = optimizer.param_groups  # which a wrapper shares
    return [found for found in schedules if getattr(getattr(found, "optimizer", None), "param_groups", None) is groups]


def outermost(schedules: list[Any]) -> list[Any]:
    inner = {id(part) for schedule in schedules for part in private.inner_schedules(schedule)}
    return [schedule for schedule in schedules if id(schedule) not in inner]


def overwrites_rate(schedule: Any) -> bool:
    """Whether it will set the rate with no regard to the current one. A script's own class is taken to."""
    if isinstance(schedule, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
        remaining = private.remaining_schedules(schedule)
        starts_anew = isinstance(schedule, lr_scheduler.SequentialLR) and len(remaining) > 1
        return starts_anew or any(map(overwrites_rate, remaining))
    return not isinstance(schedule, _FROM_CURRENT_RATE)


def how_to_change(schedules: list[Any]) -> str:
    """What a script sets so that another rate holds."""
    if not any(map(overwrites_rate, outermost(schedules))):
        return 'group["lr"]'
    if any(isinstance(schedule, lr_scheduler.OneCycleLR) for schedule in schedules):
        return 'group["lr"] together with group["max_lr"], group["initial_lr"] or group["min_lr"]'
    lists = "base_lrs and max_lrs" if any(hasattr(schedule, "max_lrs") for schedule in schedules) else "base_lrs"
    whose = "each inner schedule's" if any(map(private.inner_schedules, schedules)) else "the schedule's"
    return f'group["lr"] together with {whose} {lists}'


def base_rates(schedules: list[Any], index: int) -> list[float]:
    """What they compute the rate of that group from."""
    lists = (getattr(schedule, name, ()) for schedule in schedules for name in ("base_lrs", "max_lrs"))
    return sorted(float(rates[index]) for rates in lists if index < len(rates))


def cut_lists(schedule: Any, groups: int) -> None:
    for values in (private.last_rates(schedule), *(getattr(schedule, name, None) for name in _LISTS_BY_GROUP)):
        if isinstance(values, list):
            del values[groups:]


def functions_of(schedules: list[Any]) -> list[list[Any]]:
    """The lists that a schedule's state_dict() leaves out."""
    return [schedule.lr_lambdas for schedule in schedules if hasattr(schedule, "lr_lambdas")]


def refer_to_function(lists: list[list[Any]], index: int) -> FunctionReference:
    """None if another process could not find that group's function."""
    for earlier in range(index):
        if all(functions[earlier] is functions[index] for functions in lists):
            return earlier
    function = lists[0][index]
    if not isinstance(function, FunctionType) or any(functions[index] is not function for functions in lists):
        return None
    is_only_code = not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)
    return f"{function.__module__} {_digest(function.__code__)}" if is_only_code else None


def find_function(functions: list[Any], reference: FunctionReference) -> Any:
    """The line that made it may not have run in this process, so it is made from the loaded code. None if absent."""
    if not isinstance(reference, str):
        return None if reference is None else functions[reference]
    module, _, digest = reference.partition(" ")
    for outer in gc.get_objects():
        if type(outer) is FunctionType and outer.__module__ == module:
            for code in _with_inner_code(outer.__code__):
                if not code.co_freevars and _digest(code) == digest:
                    return FunctionType(code, outer.__globals__)
    return None


def _digest(code: CodeType) -> str:
    constants = [_digest(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return xxhash.xxh3_64_hexdigest(repr((code.co_qualname, code.co_code, code.co_names, constants)).encode())


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _with_inner_code(value)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)
