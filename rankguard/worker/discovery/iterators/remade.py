"""Makes again a generator that a step has made, as in `except StopIteration: batches = iter(stream)`."""

import gc
import inspect
import operator
from collections.abc import Callable, Iterator
from itertools import islice
from types import FunctionType
from typing import Any

from rankguard.errors import CannotRestore
from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, Unpackable, pack, unpack
from rankguard.worker.local_state.item_digest import item_digest
from rankguard.worker.local_state.loader_iterator import LoaderIterator
from rankguard.worker.local_state.reach import held_by
from rankguard.worker.local_state.rng import RngSet

PathOf = Callable[[object], str | None]
ObjectAt = Callable[[str], Any]

MAKE_IN_SET_UP = "make it once before the loop, as a generator function that loops for ever"
_MOST_ITEMS = 256  # that the step which makes a generator may take from it
_MOST_BYTES = 1 << 20


class Original:
    """What is known of an iterator that the set-up has made. Steps may call its generator function again.

    Such a generator is seen only after its step, so its first items are taken to have followed the end of the last one.
    """

    def __init__(self, iterator: Iterator[Any], generators: RngSet, arrays: ArrayCodec) -> None:
        self.generators = generators
        self._arrays = arrays
        self._function = _function_of(iterator)
        self._arguments = _arguments_of(iterator) if self._function else {}
        self._states_at_end: LocalState = {}
        self._counts_at_end: dict[str, int] = {}  # of the object whose __iter__ it is, which may count its epochs

    def note_end(self) -> None:
        self._states_at_end = self.generators.states()
        attributes = getattr(self._arguments.get("self"), "__dict__", {})
        self._counts_at_end = {name: value for name, value in attributes.items() if type(value) is int}

    def recipe_of(self, generator: Any, path_of: PathOf) -> bytes:
        """Checkpoints store its keys."""
        if self._function is None or generator.gi_frame is None:
            raise CannotRestore("a step makes this generator, and a recovery cannot", MAKE_IN_SET_UP)
        arguments = _arguments_of(generator).items()
        others = {name: value for name, value in arguments if value is not self._arguments.get(name)}
        paths = {name: path for name, value in others.items() if (path := path_of(value)) and not _is_plain(value)}
        recipe = {
            "paths": paths,
            "values": {name: value for name, value in others.items() if name not in paths},
            "states": self._states_at_end,
            "counts": {} if "self" in others else self._counts_at_end,
            "progress": progress_of(generator, self._arrays),
        }
        try:
            stored = pack(recipe, self._arrays).to_bytes()
        except Unpackable:
            stored = b""
        if not 0 < len(stored) <= _MOST_BYTES:
            raise CannotRestore("a step makes this generator from what only the step has", MAKE_IN_SET_UP)
        return stored

    def remake(self, stored: bytes, object_at: ObjectAt) -> Iterator[Any]:
        """The generator as its step left it."""
        recipe = unpack(Packed.from_bytes(stored), self._arrays)
        if self._function is None:
            raise CannotRestore("the set-up no longer makes a generator there", MAKE_IN_SET_UP)
        arguments = self._arguments | recipe["values"] | {name: object_at(at) for name, at in recipe["paths"].items()}
        if counts := recipe.get("counts"):
            vars(arguments["self"]).update(counts)
        generator = self._function(**arguments)
        self.generators.load(recipe["states"])
        for _ in range(_MOST_ITEMS):
            if progress_of(generator, self._arrays) == recipe["progress"]:
                return generator  # type: ignore[no-any-return]
            next(generator, None)
        raise CannotRestore("a step has made this generator, and it runs otherwise when made again", MAKE_IN_SET_UP)


def progress_of(iterator: object, arrays: ArrayCodec) -> bytes:
    """A digest of how far it has come, as far as that shows: in its generators' counters and its inner iterators."""
    numbers = []
    held: Any = held_by(iterator)
    for member in held:
        if inspect.isgenerator(member) and member.gi_frame:
            variables = member.gi_frame.f_locals
            counters = (variables.get(name) for name in member.gi_code.co_varnames)
            numbers += [inspect.getgeneratorstate(member), *(value for value in counters if type(value) is int)]
        elif issubclass(type(member), LoaderIterator):
            numbers.append(member.taken)
        elif type(member).__module__ == "builtins" and issubclass(type(member), Iterator):
            numbers.append(operator.length_hint(member))
    return item_digest(repr(numbers), arrays)


def _function_of(iterator: Any) -> FunctionType | None:
    """Only if each argument can be given by its name. A generator expression's cannot."""
    if not inspect.isgenerator(iterator) or iterator.gi_frame is None:
        return None
    code = iterator.gi_code
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_posonlyargcount:
        return None
    functions = (held for held in gc.get_referents(iterator) if type(held) is FunctionType and held.__code__ is code)
    return None if code.co_name == "<genexpr>" else next(functions, None)


def _arguments_of(generator: Any) -> dict[str, Any]:
    code = generator.gi_code
    variables = generator.gi_frame.f_locals
    return {name: variables.get(name) for name in islice(code.co_varnames, code.co_argcount + code.co_kwonlyargcount)}


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str | None)
