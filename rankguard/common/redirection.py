"""Sends the calls of a library's function elsewhere, under whatever name a script has imported it."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any


class Redirection:
    """In its block, `handler` gets the function as it was, and the call's arguments. Its decorators still run.

    The function's code is exchanged, since `from module import function` may have run already.
    """

    def __init__(self, function: Callable[..., object], handler: Callable[..., object]) -> None:
        import inspect  # a worker imports this module before its script, and seldom uses it

        inner: Any = inspect.unwrap(function)
        original = FunctionType(inner.__code__, inner.__globals__, inner.__name__, inner.__defaults__)
        original.__kwdefaults__ = inner.__kwdefaults__
        self._function = inner
        self._original = original
        self._signature = inspect.signature(inner)
        self._handler = partial(handler, original)

    def __enter__(self) -> None:
        self._function.__signature__ = self._signature
        self._function.__kwdefaults__ = {"_handler": self._handler}
        self._function.__code__ = _forward.__code__

    def __exit__(self, *error: object) -> None:
        self._function.__code__ = self._original.__code__
        self._function.__kwdefaults__ = self._original.__kwdefaults__
        del self._function.__signature__


def _forward(*args: object, _handler: Callable[..., object], **kwargs: object) -> object:
    return _handler(*args, **kwargs)
