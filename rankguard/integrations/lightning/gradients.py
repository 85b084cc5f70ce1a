"""The gradients that Lightning leaves on the parameters until the next backward pass, for hooks that read them.

Keeping them costs a copy in each step, so they are kept only if the code of such a hook mentions them.
"""

import inspect
import operator
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_train_batch_start", "on_before_zero_grad")
_OTHER_NAMES = ("no_grad", "zero_grad", "set_grad", "enable_grad", "accumulate_grad", "requires_grad", "autograd")
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")


class Gradients:
    def __init__(self, module: Any, callbacks: list[Any]) -> None:
        self.kept: list[Any] = []  # found state
        self._module = module
        self._is_needed = any(_reads_gradients(type(owner), type(module)) for owner in (module, *callbacks))

    def note(self) -> None:
        if not self._is_needed:
            return
        gradients = [parameter.grad for parameter in self._module.parameters()]
        if not (self.kept and all(map(operator.is_, gradients, self.kept))):
            self.kept[:] = gradients

    def put_back(self) -> None:
        if self.kept:
            for parameter, gradient in zip(self._module.parameters(), self.kept, strict=True):
                parameter.grad = gradient


def _reads_gradients(owner: type, module: type) -> bool:
    """It follows calls of global functions, and of the methods of the hooks' owner and of the module."""
    waiting = [getattr(owner, hook) for hook in _HOOKS]
    seen = set()
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen or _is_of_library(function):
            continue
        seen.add(function)
        for name in _names_in(function.__code__):
            if "grad" in name and not name.startswith(_OTHER_NAMES):
                return True
            waiting += [function.__globals__.get(name), getattr(owner, name, None), getattr(module, name, None)]
    return False


def _is_of_library(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
