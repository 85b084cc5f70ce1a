"""What an iterator holds: the iterators inside it, and the generator objects that it may draw from."""

import gc
import inspect
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_DEPTH = 10
_WIDTH = 64  # a longer container holds samples
_OBJECTS = 3000
_OPAQUE = (type, ModuleType, CodeType, FrameType, str, bytes, int, float, *weakref.ProxyTypes)


class StandIn:
    """Takes an iterator's place in the script. What holds it is taken to hold the iterator."""

    iterator: Any


def held_by(root: object) -> Iterator[object]:
    """Nearest first, in an order that is the same in each process. It stops at rankguard's own objects."""
    seen = {id(root)}
    level = [root]
    for _ in range(_DEPTH):
        yield from level
        deeper = []
        for holder in level:
            for held in _members(holder):
                member = vars(held)["iterator"] if issubclass(type(held), StandIn) else held
                if id(member) not in seen and len(seen) < _OBJECTS and not issubclass(type(member), _OPAQUE):
                    seen.add(id(member))
                    deeper.append(member)
        level = deeper


def is_rankguards(value: object) -> bool:
    if inspect.isgenerator(value):
        frame = value.gi_frame
        return frame is not None and str(frame.f_globals.get("__name__")).startswith("rankguard.worker.")
    return str(type(value).__module__).startswith("rankguard.worker.")


def _members(holder: object) -> list[object]:
    if is_rankguards(holder):
        return []
    if type(holder) is FunctionType:
        mentioned = [holder.__globals__[name] for name in holder.__code__.co_names if name in holder.__globals__]
        return [*(holder.__closure__ or ()), *(holder.__defaults__ or ()), *mentioned]
    if isinstance(holder, list | tuple | dict | set | frozenset):
        if len(holder) > _WIDTH or isinstance(holder, set | frozenset):
            return []
        return list(holder.values() if isinstance(holder, dict) else holder)
    # The collector may or may not show an object's attributes as a dict of their own.
    if not inspect.isgenerator(holder) and type(attributes := getattr(holder, "__dict__", None)) is dict and attributes:
        return list(attributes.values())
    return gc.get_referents(holder)
