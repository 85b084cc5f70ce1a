"""Iterators whose position can be read and set: those of loaders and sequences, and `zip` and the like of such."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankguard.errors import CannotRestore, UsageError
from rankguard.state.format.local_state import LocalState
from rankguard.state.format.tree import ArrayCodec, Packed, Unpackable, pack, unpack
from rankguard.worker.discovery.iterators.remade import MAKE_IN_SET_UP, ObjectAt, PathOf
from rankguard.worker.frameworks.interface import LoaderIterators
from rankguard.worker.local_state.draws import MOST_BYTES
from rankguard.worker.local_state.entries import join_entries, split_entries
from rankguard.worker.local_state.loader_iterator import LoaderIterator, position_of
from rankguard.worker.local_state.loader_position import ResumableLoader
from rankguard.worker.local_state.stateful import as_stateful

_SEQUENCES: list[Any] = [[], (), "", "\xff", b"", range(0), np.zeros(0)]
_SEQUENCE_ITERATORS = {type(iter(sequence)) for sequence in _SEQUENCES}
_WRAPPERS: dict[str, Any] = {kind.__name__: kind for kind in (zip, enumerate, map, filter)}
_KEEP_IN_VARIABLE = "keep that in a variable of the set-up"


@dataclass
class Part:
    """The names of its entries, and the kinds in them, are stored in checkpoints."""

    mark: Callable[[], object]  # cheap, and changes when it moves
    entries: Callable[[], LocalState]


class Composed:
    def __init__(self, value: object, part: Part, is_given: bool, has_moved: bool) -> None:
        self.stand_in = value
        self._part = part
        self._given = {"given": b""} if is_given else {}
        self._mark = object() if has_moved else part.mark()
        self._position = b""

    def position(self) -> bytes:
        if (mark := self._part.mark()) != self._mark:
            try:
                entries = self._part.entries()
            except (UsageError, Unpackable) as error:
                raise CannotRestore(str(error), "keep only plain values and arrays in its state") from None
            self._position = join_entries(entries | self._given) if entries else b""
            self._mark = mark
        return self._position


class Composer:
    def __init__(self, loaders: LoaderIterators | None, arrays: ArrayCodec, advise: Callable[[str], None]) -> None:
        self._loaders = loaders
        self._arrays = arrays
        self._advise = advise

    def take_apart(self, value: Any, is_given: bool, path_of: PathOf) -> Part | None:
        """None if some part of it can only be replayed."""
        if isinstance(value, LoaderIterator):
            source = {"kind": b"loader iterator", **_source(value.loader, is_given, path_of)}
            return Part(lambda: value.resumable.moves, lambda: source | _loader_position(value.resumable))
        if self._loaders and self._loaders.keeps_state(value):
            return self._loader(value, self._loaders)
        if type(value) in _SEQUENCE_ITERATORS:
            return self._sequence(value, is_given, path_of)
        if type(value) in _WRAPPERS.values():
            return self._wrapper(value, is_given, path_of)
        if methods := as_stateful(value):
            return self._stateful(methods, is_given)
        return None

    def put_together(self, current: Any, entries: LocalState, object_at: ObjectAt) -> tuple[object, bool]:
        """The iterator at its position, and whether the set-up had made it."""
        is_given = "given" in entries
        return self._make(current, is_given, entries, object_at), is_given

    def _loader(self, loader: object, loaders: LoaderIterators) -> Part:
        def mark() -> object:
            latest = loaders.latest(loader)
            return latest and (id(latest), latest.moves)

        def entries() -> LocalState:
            latest = loaders.latest(loader)
            return {"kind": b"loader", **_loader_position(latest)} if latest else {}

        return Part(mark, entries)

    def _sequence(self, iterator: Any, is_given: bool, path_of: PathOf) -> Part:
        _, (sequence,), *_ = iterator.__reduce__()
        source = {"kind": b"sequence"}
        if isinstance(sequence, range):  # from Python 3.12 on, it is only what is left
            source["values"] = pack(sequence).to_bytes()
        elif not is_given:
            source |= self._values_or_path(sequence, path_of)

        def entries() -> LocalState:
            return source | {"at": json.dumps([len(sequence), iterator.__length_hint__()]).encode()}

        return Part(iterator.__length_hint__, entries)

    def _values_or_path(self, sequence: Any, path_of: PathOf) -> LocalState:
        """An order of indices is kept by value, since the step that made the iterator may have made that too."""
        is_list = type(sequence) is list and all(type(index) is int and 0 <= index < 1 << 32 for index in sequence)
        is_order = is_list or (type(sequence) is np.ndarray and sequence.ndim == 1 and sequence.dtype.kind in "iu")
        path = path_of(sequence)
        if is_order or path is None:
            try:
                values = pack(np.array(sequence, np.uint32) if is_list else sequence, self._arrays).to_bytes()
            except Unpackable:
                values = b""
            if 0 < len(values) <= MOST_BYTES:
                return {"indices" if is_list else "values": values}
        return _source(sequence, False, path_of)

    def _wrapper(self, wrapper: Any, is_given: bool, path_of: PathOf) -> Part | None:
        function, inner, _ = _arguments(wrapper)
        parts = list(filter(None, (self.take_apart(iterator, is_given, path_of) for iterator in inner)))
        if len(parts) < len(inner):
            return None
        source = {"kind": type(wrapper).__name__.encode()}
        if function is not None:
            source |= _source(function, is_given, path_of)

        def entries() -> LocalState:
            joined = join_entries({str(index): join_entries(part.entries()) for index, part in enumerate(parts)})
            return source | {"inner": joined, "options": json.dumps(_arguments(wrapper)[2]).encode()}

        return Part(lambda: [part.mark() for part in parts], entries)

    def _stateful(self, methods: Any, is_given: bool) -> Part:
        if not is_given:
            raise CannotRestore("a step makes this iterator, and it cannot be made again", MAKE_IN_SET_UP)

        def state() -> bytes:
            return pack(methods.state_dict(), self._arrays).to_bytes()

        return Part(state, lambda: {"kind": b"get_state", "state": state()})

    def _make(self, current: Any, is_given: bool, entries: LocalState, object_at: ObjectAt) -> Any:
        kind = entries["kind"].decode()
        source = object_at(entries["path"].decode()) if "path" in entries else None
        if kind == "loader iterator" and self._loaders:
            if not (is_given and isinstance(current, LoaderIterator)):
                _require(source is not None)
                current = self._loaders.unopened(source)
            current.go_to(entries["position"])
            self._tell_of_replay(current.resumable)
            return current
        if kind == "loader" and self._loaders:
            _require(self._loaders.keeps_state(current))
            self._loaders.unopened(current).go_to(entries["position"])
            return current
        if kind == "sequence":
            return self._make_sequence_iterator(current, source, entries)
        if kind == "get_state":
            methods: Any = as_stateful(current)
            _require(methods is not None)
            methods.load_state_dict(self._unpack(entries["state"]))
            return current
        saved_inner = list(map(split_entries, split_entries(entries["inner"]).values()))
        inner: Any = [None] * len(saved_inner)
        if is_given:
            _require(type(current) is _WRAPPERS[kind])
            source, inner, _ = _arguments(current)
            _require(len(inner) == len(saved_inner))
        made = [self._make(like, is_given, saved, object_at) for like, saved in zip(inner, saved_inner, strict=True)]
        function = [source] if kind in ("map", "filter") else []
        return _WRAPPERS[kind](*function, *made, **json.loads(entries["options"]))

    def _make_sequence_iterator(self, current: Any, sequence: Any, entries: LocalState) -> Any:
        length, left = json.loads(entries["at"])
        if not left:
            return iter(())
        if "indices" in entries:
            sequence = self._unpack(entries["indices"]).tolist()
        elif "values" in entries:
            sequence = self._unpack(entries["values"])
        elif "path" not in entries:
            _require(type(current) in _SEQUENCE_ITERATORS)
            _, (sequence,), *_ = current.__reduce__()
        _require(sequence is not None and len(sequence) >= left)
        # Counted from the end, which also suits a set-up that has cut off what is done.
        iterator = iter(sequence)
        iterator.__setstate__(min(length, len(sequence)) - left)
        return iterator

    def _unpack(self, data: bytes) -> Any:
        return unpack(Packed.from_bytes(data), self._arrays)

    def _tell_of_replay(self, resumable: ResumableLoader) -> None:
        if resumable.warning:
            self._advise(resumable.warning)
        if resumable.replays and resumable.position and not resumable.exhausted:
            self._advise(
                f"the stream ({type(resumable.loader.dataset).__name__}) has no state_dict, so a recovery replays the "
                "epoch's batches to find its place"
            )


def _arguments(wrapper: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """Its function if it has one, the iterators inside it, and its keyword arguments."""
    kind, arguments, *strict = wrapper.__reduce__()
    if kind is enumerate:
        return None, [arguments[0]], {"start": arguments[1]}
    options = {"strict": True} if any(strict) else {}
    return (None, list(arguments), options) if kind is zip else (arguments[0], list(arguments[1:]), options)


def _source(value: object, is_given: bool, path_of: PathOf) -> LocalState:
    """How a later attempt finds what an iterator was made from."""
    if is_given:
        return {}
    if (path := path_of(value)) is None:
        raise CannotRestore(f"a step makes it from a {type(value).__name__} that only the step has", _KEEP_IN_VARIABLE)
    return {"path": path.encode()}


def _loader_position(resumable: ResumableLoader) -> LocalState:
    if resumable.problem:
        why, _, cure = resumable.problem.rpartition("; ")
        raise CannotRestore(why, cure)
    return {"position": position_of(resumable)}


def _require(is_alike: bool) -> None:
    if not is_alike:
        raise CannotRestore("the set-up no longer makes what it iterated over", "make it as before")
