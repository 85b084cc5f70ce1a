"""Flax's NNX modules and optimizers as items. Steps change them in place, by giving their variables new arrays."""

import sys
from collections.abc import Container, Iterator
from typing import Any

import jax

from rankguard.worker.frameworks.jax import private

_Path = tuple[Any, ...]


class NnxVariables:
    """Those that an object has now. One that a step adds or replaces is found state."""

    def __init__(self, value: object) -> None:
        nnx = sys.modules["flax.nnx"]
        self.value = value
        members = nnx.to_flat_state(nnx.state(value))
        self._by_path: dict[_Path, Any] = {path: member for path, member in members if _is_variable(member)}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_path.values())

    def values(self) -> list[object]:
        return [variable.get_raw_value() for variable in self]

    def read(self) -> dict[Any, Any]:
        """Nested dicts, as from nnx.to_pure_dict()."""
        state: dict[Any, Any] = {}
        for (*parents, name), variable in self._by_path.items():
            holder = state
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[name] = variable.get_raw_value()
        return state

    def write(self, state: object) -> None:
        """Raises ValueError, and changes nothing, if the state is that of an object with other variables."""
        saved = dict(self._values_in(state, ()))
        for paths, problem in ((self._by_path.keys() - saved, "lacks"), (saved.keys() - self._by_path, "also has")):
            if paths:
                raise ValueError(f"the saved state {problem} the variable {min(map(_shown, paths))}")
        for path, variable in self._by_path.items():
            shapes = [list(getattr(value, "shape", ())) for value in (saved[path], variable.get_raw_value())]
            if _is_parameter(variable) and shapes[0] != shapes[1]:
                raise ValueError(f"{_shown(path)} has the shape {shapes[0]}, and now it is {shapes[1]}")
        for path, variable in self._by_path.items():
            variable.set_raw_value(saved[path])

    def _values_in(self, state: object, path: _Path) -> Iterator[tuple[_Path, object]]:
        if path in self._by_path or not isinstance(state, dict):
            yield path, state
            return
        for name, member in state.items():
            yield from self._values_in(member, (*path, name))


def fields_of(attributes: dict[str, Any], covered: Container[int]) -> dict[str, Any]:
    """Of an NNX object. A transformation makes its containers anew, so those of protected variables are left out."""
    own = {name: member for name, member in attributes.items() if not private.is_nnx_bookkeeping(name)}
    return {name: member for name, member in own.items() if not _holds_only(member, covered)}


def _holds_only(member: object, covered: Container[int]) -> bool:
    if not isinstance(member, tuple | list | dict | sys.modules["flax.nnx"].State) or not covered:
        return False
    leaves = jax.tree.leaves(member, is_leaf=_is_variable)
    return bool(leaves) and all(id(leaf) in covered for leaf in leaves)


def _is_variable(value: object) -> bool:
    return isinstance(value, sys.modules["flax.nnx"].Variable)


def _is_parameter(variable: object) -> bool:
    return isinstance(variable, sys.modules["flax.nnx"].Param)


def _shown(path: _Path) -> str:
    return ".".join(map(str, path))
