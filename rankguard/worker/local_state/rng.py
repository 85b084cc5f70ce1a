"""Random generators as rank-local state."""

import ctypes
import json
import random
import struct
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.worker.local_state.collators import create_late_generators
from rankguard.worker.local_state.reach import held_by

GLOBAL = "random/"
_MERSENNE = struct.Struct("<625I")
_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 64  # a longer list holds samples, not transforms
_SEARCH_OBJECTS = 5000


class Twister(NamedTuple):
    """Takes the state of a Mersenne twister apart: its 624 words, how many of them are used, and the rest."""

    split: Callable[[bytes], tuple[Any, int, bytes]]
    join: Callable[[Any, int, bytes], bytes]


class Rng(NamedTuple):
    """Reads and sets the state of one random generator, of whatever library."""

    get: Callable[[], bytes]
    set: Callable[[bytes], None]
    twister: Twister | None = None


Recognizer = Callable[[object], Rng | None]


class RngSet:
    """Some generators by the names of their entries, as a LocalStateOwner."""

    def __init__(self, members: Mapping[str, Rng]) -> None:
        self.members = dict(members)

    def save(self, local_state: LocalState) -> None:
        for name, generator in self.members.items():
            local_state[name] = generator.get()

    def load(self, local_state: LocalState) -> None:
        for name, generator in self.members.items():
            if name in local_state:
                generator.set(local_state[name])

    def states(self) -> LocalState:
        local_state: LocalState = {}
        self.save(local_state)
        return local_state


def global_generators(of_framework: Mapping[str, Rng]) -> RngSet:
    members = {"Python": _python_global(), "numpy": _numpy_global(), **of_framework}
    return RngSet({GLOBAL + name: generator for name, generator in members.items()})


def standard_generator(value: object) -> Rng | None:
    """Recognises the generator objects of Python and numpy."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _python(value)
    if isinstance(value, np.random.RandomState):
        return _numpy_legacy(value)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _from_tree(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def find_generators(root: object, prefix: str, recognize: Recognizer) -> dict[str, Rng]:
    """The generators that a loader holds in its sampler, dataset or transforms. Attributes are named by paths."""
    create_late_generators(root)
    found = {}
    seen = {id(root)}
    level = [(prefix, root)]
    for _ in range(_SEARCH_DEPTH):
        deeper = []
        for path, holder in level:
            for name, member in _members(holder):
                if id(member) in seen or len(seen) > _SEARCH_OBJECTS:
                    continue
                if generator := recognize(member):
                    found[f"{path}.{name}"] = generator
                elif isinstance(member, list | tuple | dict) or hasattr(type(member), "__weakref__"):
                    deeper.append((f"{path}.{name}", member))
                seen.add(id(member))
        level = deeper
    others = held_generators([root, *_methods_of(root)], recognize, seen)
    return found | {f"{prefix}.{name}": generator for name, generator in others.items()}


def held_generators(root: object, recognize: Recognizer, known: Container[int] = ()) -> dict[str, Rng]:
    """Also those in closures, in generator functions' variables, and in the globals that functions mention."""
    global_ones = {id(vars(module)["random"].__self__) for module in (random, np.random)}
    held = (member for member in held_by(root) if id(member) not in known and id(member) not in global_ones)
    found = [(type(member).__name__, generator) for member in held if (generator := recognize(member))]
    return {f"{kind} {index}": generator for index, (kind, generator) in enumerate(found)}


def _methods_of(loader: object) -> list[object]:
    parts = (loader, *(getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")))
    return [getattr(type(part), name, None) for part in parts for name in ("__getitem__", "__iter__")]


def _members(holder: object) -> Iterator[tuple[object, object]]:
    if isinstance(holder, type | types.ModuleType):
        return
    if isinstance(holder, list | tuple | dict):
        if len(holder) <= _SEARCH_WIDTH:
            yield from enumerate(holder.values() if isinstance(holder, dict) else holder)
    else:
        # A running iterator comes and goes, and would change the paths.
        yield from (member for member in getattr(holder, "__dict__", {}).items() if member[0] != "_iterator")


def _python(source: Any) -> Rng:
    def get() -> bytes:
        version, words, gauss = source.getstate()
        return _MERSENNE.pack(*words) + json.dumps([version, gauss]).encode()

    def put(state: bytes) -> None:
        version, gauss = json.loads(state[_MERSENNE.size :])
        source.setstate((version, _MERSENNE.unpack_from(state), gauss))

    def split(state: bytes) -> tuple[Any, int, bytes]:
        numbers = np.frombuffer(state, "<u4", _MERSENNE.size // 4)
        return numbers[:-1], int(numbers[-1]), state[_MERSENNE.size :]

    return Rng(get, put, Twister(split, lambda words, index, rest: _MERSENNE.pack(*words.tolist(), index) + rest))


def _numpy_legacy(source: Any) -> Rng:
    def split(data: bytes) -> tuple[Any, int, bytes]:
        state = unpack(Packed.from_bytes(data))
        return state["state"]["key"], state["state"]["pos"], json.dumps([state["has_gauss"], state["gauss"]]).encode()

    def join(words: Any, index: int, rest: bytes) -> bytes:
        has_gauss, gauss = json.loads(rest)
        bits = {"key": words, "pos": index}
        return pack({"bit_generator": "MT19937", "state": bits, "has_gauss": has_gauss, "gauss": gauss}).to_bytes()

    generator = _from_tree(lambda: source.get_state(legacy=False), source.set_state)
    is_twister = source.get_state(legacy=False)["bit_generator"] == "MT19937"
    return generator._replace(twister=Twister(split, join)) if is_twister else generator


# The global generators are read three times a step, and most steps leave these two alone. Asking for their
# state is slow, so it is asked again only when the twister's own memory has changed.


def _python_global() -> Rng:
    slow = _python(random)
    instance = random.getstate.__self__  # type: ignore[attr-defined]
    start = object.__basicsize__
    end = random.Random.__mro__[1].__basicsize__
    twister = _view(id(instance) + start, end - start)
    seen = None
    data = b""

    def get() -> bytes:
        nonlocal seen, data
        if (now := (twister.raw, instance.gauss_next)) != seen:
            data = slow.get()
            seen = now
        return data

    return slow._replace(get=get)


def _numpy_global() -> Rng:
    slow = _numpy_legacy(np.random)
    current_bits = np.random.get_bit_generator  # type: ignore[attr-defined]
    bits = current_bits()
    if type(bits) is not np.random.MT19937:
        return slow
    twister = _view(bits.ctypes.state_address, _MERSENNE.size)
    seen = b""
    data = b""

    def get() -> bytes:
        nonlocal seen, data
        if current_bits() is not bits:
            return slow.get()
        if (now := twister.raw) != seen:
            state = np.random.get_state(legacy=False)
            data = pack(state).to_bytes()
            seen = b"" if state["has_gauss"] else now  # a spare Gaussian is handed out without a draw
        return data

    def put(state: bytes) -> None:
        nonlocal seen
        seen = b""
        slow.set(state)

    return Rng(get, put, slow.twister)


def _view(address: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * size).from_address(address)


def _from_tree(get: Callable[[], object], put: Callable[[Any], None]) -> Rng:
    return Rng(lambda: pack(get()).to_bytes(), lambda data: put(unpack(Packed.from_bytes(data))))
