"""Gives an object, a class or a module other attributes for a while."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(holder: object, **attributes: object) -> Iterator[None]:
    """An object's own __setattr__ does not run. What it only inherits is inherited again afterwards."""
    original = {name: vars(holder)[name] for name in attributes if name in vars(holder)}
    for name, value in attributes.items():
        _set(holder, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in original:
                _set(holder, name, original[name])
            elif isinstance(holder, type):
                delattr(holder, name)
            else:
                del vars(holder)[name]


def _set(holder: object, name: str, value: object) -> None:
    if isinstance(holder, type):
        setattr(holder, name, value)
    else:
        vars(holder)[name] = value
