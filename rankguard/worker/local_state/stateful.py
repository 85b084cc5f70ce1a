"""Objects that have `state_dict`: telling one, and keeping a loader's as rank-local state."""

import sys
from types import SimpleNamespace
from typing import Any

from rankguard.errors import UsageError
from rankguard.state.format.local_state import LOADER_STATE, RESIZED, LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, Unpackable, pack, unpack

# Hugging Face's streams keep a loaded state there, and start from it again each time in the same epoch.
_KEPT_STATE = "_starting_state_dict"


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def is_nnx_object(value: object) -> bool:
    """A module, an optimizer or the like of Flax's NNX."""
    return issubclass(type(value), getattr(sys.modules.get("flax.nnx"), "Pytree", ()))


def is_object(value: object) -> bool:
    """As an item, it is read and loaded in place by the framework's adapter. Any other item is data."""
    return is_stateful(value) or is_nnx_object(value)


class LoaderState:
    """The state of a loader or dataset that has `state_dict`, as it was after the last batch."""

    def __init__(self, source: Any, key: str, arrays: ArrayCodec) -> None:
        self._source = source
        self._entry_name = key + LOADER_STATE
        self._arrays = arrays
        self._state = b""
        self._pending = False
        self._loaded = b""
        self._before_load = b""

    @property
    def is_empty(self) -> bool:
        return not self._state

    def note(self) -> None:
        self._state = self._read()

    def had_moved(self) -> bool:
        """Whether the loaded state is another than the source has from the set-up."""
        return bool(self._loaded) and self._loaded != self._read()

    def forget(self) -> None:
        """Undoes `load`."""
        self._state = self._before_load
        self._pending = False

    def put_back(self) -> bool:
        """Hands a loaded state to the source, once."""
        pending = self._pending
        self._pending = False
        if pending:
            self._source.load_state_dict(unpack(Packed.from_bytes(self._state), self._arrays))
        return pending

    def release(self) -> None:
        """The source has gone on from the state that it was handed."""
        for holder in (self._source, getattr(self._source, "dataset", None)):
            if _KEPT_STATE in getattr(holder, "__dict__", ()):
                setattr(holder, _KEPT_STATE, None)

    def save(self, local_state: LocalState) -> None:
        local_state[self._entry_name] = self._state

    def load(self, local_state: LocalState) -> None:
        self._before_load = self._state
        self._loaded = local_state.get(self._entry_name, b"")
        if RESIZED not in local_state:
            self._state = self._loaded
            self._pending = bool(self._loaded)

    def _read(self) -> bytes:
        try:
            return pack(self._source.state_dict(), self._arrays).to_bytes()
        except Unpackable as error:
            raise UsageError(f"cannot protect the loader: its state_dict(){error.path} is {error.what}") from None


def starting_state(stream: Any, arrays: ArrayCodec) -> bytes:
    """Before an epoch is opened: what takes the stream back there. Empty if it needs none, or has none yet."""
    if not is_stateful(stream) or hasattr(stream, _KEPT_STATE):
        return b""
    try:
        return pack(stream.state_dict(), arrays).to_bytes()
    except (AttributeError, Unpackable):
        return b""


def as_stateful(value: Any) -> SimpleNamespace | None:
    """Gives `get_state` and `set_state`, which Grain's iterators have, the usual names."""
    if not all(callable(getattr(value, name, None)) for name in ("get_state", "set_state")):
        return None
    return SimpleNamespace(state_dict=value.get_state, load_state_dict=value.set_state)
