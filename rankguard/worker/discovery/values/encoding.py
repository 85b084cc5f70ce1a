"""A value as the bytes of an entry. The first byte tells what follows."""

import datetime
import decimal
import enum
import fractions
import pathlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from rankguard.state.format.tree import ArrayCodec, CustomNode, Packed, Unpackable, pack, unpack
from rankguard.worker.discovery.values.construction import Builder, NotRestorable, look_up, name_of
from rankguard.worker.discovery.values.coverage import DATA
from rankguard.worker.discovery.values.kinds import SCALARS, Kinds, is_address, is_stable_key
from rankguard.worker.discovery.values.secrets import Secrets
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.interpreter.frames import UNBOUND
from rankguard.worker.local_state.rng import Recognizer

# Checkpoints store these, so they must never change. The capitals are for what is restored in place.
INTEGER = b"i"
FLOAT = b"f"
PACKED = b"p"
ARRAY = b"A"  # then the array's encoding
CLOCK = b"C"  # then the clock's name
GENERATOR = b"G"  # then its state
HANDLE = b"H"  # a step has opened one here
ASYNC_HANDLE = HANDLE + b"async"  # of a collective
ITERATOR = b"I"  # then its position
LONG = b"L"  # then a LongShape, as JSON
REFERENCE = b"R"  # then the path at which the same object is
SHAPE = b"S"  # then a Shape's encoding

_ITSELF = "itself"
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
}
_AS_TEXT = (datetime.datetime, datetime.date, decimal.Decimal, fractions.Fraction)


def has_tag(path: str, data: bytes, *tags: bytes) -> bool:
    """A chunk of a long container has none. It starts with a length, which may be any byte."""
    return data.startswith(tags) and "#" not in path.rpartition("]")[2]


PathOf = Callable[[object], str | None]
_SHARED_KINDS = (Kind.OBJECT, Kind.FUNCTION, Kind.STATEFUL, Kind.GENERATOR, Kind.ITERATOR, Kind.OPAQUE)


class Shape(NamedTuple):
    """A container or an object that is new, or has other keys than at first. Its members have their own entries."""

    keys: list[Any]
    made_as: tuple[str, Any] | None  # None if it is the one that the set-up made
    deleted: Sequence[str] = ()  # attributes; any other that is not among the keys is one that the script has gained
    object_keys: bytes = b""  # of a mapping whose members go by position


class LongShape(NamedTuple):
    """A container whose elements are stored in chunks. They are numbered from the first that it ever had."""

    start: int
    stop: int
    chunk_size: int
    made_as: tuple[str, Any] | None

    def chunks(self) -> range:
        return (
            range(self.start // self.chunk_size, -(-self.stop // self.chunk_size))
            if self.stop > self.start
            else range(0)
        )


@dataclass(frozen=True)
class Codec:
    kinds: Kinds
    builder: Builder
    arrays: ArrayCodec
    generator: Recognizer
    secrets: Secrets
    is_mentioned: Callable[[str], bool]  # whether the script's code reads a name

    def encode(self, value: object, path_of: PathOf = lambda _: None) -> bytes:
        """Objects that `path_of` knows are stored as their paths. Raises NotRestorable."""
        if type(value) is float:
            return FLOAT + repr(value).encode()
        if type(value) is int:
            return INTEGER + b"%x" % value
        return PACKED + self.view(value, path_of).to_bytes()

    def view(self, value: object, path_of: PathOf = lambda _: None) -> Packed:
        """It views the value's arrays, wherever they are. Raises NotRestorable."""
        try:
            return pack(self._to_data(value, path_of), self.arrays, fetch=False)
        except Unpackable as error:
            raise NotRestorable(error.what) from None
        except RecursionError:
            raise NotRestorable("a value that contains itself, or is nested too deeply") from None

    def encode_member(self, key: object, value: object) -> bytes:
        """A plain value that a container or an object has under this key."""
        source = self.secrets.in_environment(key, value)
        return self.encode(value) if source is None else PACKED + pack(_node("secret", "", source, "")).to_bytes()

    def encode_keys(self, keys: Iterable[object], path_of: PathOf) -> bytes:
        """Of a mapping. They decode as a list."""
        return PACKED + pack([self._key_to_data(key, path_of) for key in list(keys)], self.arrays).to_bytes()

    def encode_element(self, element: object, path_of: PathOf) -> bytes:
        """A future or a thread has no like in another attempt, so a long container comes back without it."""
        is_handle = type(element) not in SCALARS and self.kinds.of(element) is Kind.OPAQUE
        if is_handle and path_of(element) is None and not self.has_name(element):
            return PACKED + pack(_node("left out", None)).to_bytes()
        return self.encode(element, path_of)

    def decode(self, data: bytes, object_at: Callable[[str], object] = lambda _: None) -> Any:
        if data.startswith(FLOAT):
            return float(data[1:])
        if data.startswith(INTEGER):
            return int(data[1:], 16)
        return self.unpack(Packed.from_bytes(data[1:]), object_at)

    def unpack(self, packed: Packed, object_at: Callable[[str], object] = lambda _: None) -> Any:
        return self._from_data(unpack(packed, self.arrays), object_at)

    def has_name(self, value: Any) -> bool:
        """Whether it is a function or a class that its name brings back."""
        named = callable(value) and isinstance(getattr(value, "__qualname__", None), str)
        return named and self.is_mentioned(value.__name__) and look_up(_global_name(value)) is value

    def _to_data(self, value: Any, path_of: PathOf) -> object:
        if type(value) in SCALARS:
            pieces = self.secrets.split(value) if type(value) is str else None
            return value if pieces is None else _node("secret", *pieces)
        kind = self.kinds.of(value)
        if kind is Kind.PLAIN:
            return _plain_to_data(value)
        if kind is Kind.ARRAY:
            if (path := path_of(value)) and path.startswith(DATA):
                return _node("at", path)
            if type(value) is np.ndarray and value.dtype.names:
                return _node("records", dtype_to_descr(value.dtype), value.shape, value.tobytes())
            role = self.kinds.inspector.role_of(value)
            return _node("array", value, role) if role else value
        if kind in _SHARED_KINDS and (path := path_of(value)) is not None:
            return _node("at", path)
        if kind in (Kind.FUNCTION, Kind.OPAQUE, Kind.OBJECT) and self.has_name(value):
            return _node("global", _global_name(value))
        if kind is Kind.OPAQUE:
            return None
        if kind is Kind.ITERATOR:
            raise NotRestorable("a new iterator inside a long container")
        if kind is Kind.GENERATOR and (generator := self.generator(value)):
            return _node("generator", *self.builder.describe(value, kind), generator.get())
        if type(value) in (list, tuple):
            return type(value)(self._to_data(member, path_of) for member in value)
        return self._made_to_data(value, kind, path_of)

    def _made_to_data(self, value: Any, kind: Kind, path_of: PathOf) -> object:
        description = self.builder.describe(value, kind)
        members = []
        for key, member in list((value if kind is Kind.MAPPING else self.kinds.members(value, kind)).items()):
            source = self.secrets.in_environment(key, member)
            data = self._to_data(member, path_of) if source is None else _node("secret", "", source, "")
            members.append((self._key_to_data(key, path_of), data))
        attributes = self.kinds.container_attributes(value, kind)
        if attributes is value:  # after `self.__dict__ = self`
            return _node("made", *description, members, _ITSELF)
        return _node("made", *description, members, self._to_data(attributes or None, path_of))

    def _key_to_data(self, key: Any, path_of: PathOf) -> object:
        """An object that is hashed by its identity, or its id, is stored as the place where the script has it."""
        if type(key) is str or is_stable_key(key):
            return self._to_data(key, path_of)
        if type(key) is tuple:
            return tuple(self._key_to_data(part, path_of) for part in key)
        is_compared_by_value = any("__eq__" in vars(base) for base in type(key).__mro__[:-1])
        if (is_compared_by_value and self.kinds.of(key) in (Kind.OBJECT, Kind.TUPLE)) or self.has_name(key):
            return self._to_data(key, path_of)
        if (path := path_of(key)) is not None:
            return _node("id" if is_address(key) else "at", path)
        if self.kinds.of(key) is Kind.OPAQUE:  # such as a future, which no other attempt has
            return _node("left out", None)
        raise NotRestorable("a dict with an object for a key, which the script keeps nowhere else")

    def _from_data(self, data: Any, object_at: Callable[[str], object]) -> Any:
        if type(data) in (list, tuple):
            return type(data)(self._from_data(member, object_at) for member in data)
        if type(data) is not CustomNode:
            return data
        first, *rest = data.values()
        match data.kind:
            case "made":
                return self._made(first, *self._from_data(rest, object_at))
            case "generator":
                made = self.builder.blank(first, rest[0])
                if generator := self.generator(made):
                    generator.set(rest[1])
                return made
            case "array":
                return self.kinds.inspector.with_role(first, rest[0])
            case "at":
                return object_at(first)
            case "left out":
                return UNBOUND
            case "id":
                return id(object_at(first))
            case "records":
                return np.frombuffer(rest[1], descr_to_dtype(first)).reshape(rest[0]).copy()
            case "slice":
                return slice(first, *rest)
            case "secret":
                return self.secrets.join([first, *rest])
            case "global":
                return self._global(first)
            case "enum":
                return self._enum_member(first, rest[0])
            case "timedelta":
                return datetime.timedelta(first, *rest)
        return _FROM_TEXT[data.kind](first)

    def _made(self, name: str, option: Any, members: list[Any], attributes: object) -> object:
        blank = self.builder.blank(name, option)
        made = self.builder.fill(blank, self.kinds.of_blank(blank), dict(members))
        if attributes is not None:
            object.__setattr__(made, "__dict__", made if attributes == _ITSELF else attributes)
        return made

    def _global(self, name: str) -> object:
        found = look_up(name)
        if not self.has_name(found):
            raise NotRestorable(f"{name}, which the script does not use")
        return found

    def _enum_member(self, name: str, value: object) -> object:
        cls = self.builder.class_named(name)
        if not issubclass(cls, enum.Enum):
            raise NotRestorable(f"a {cls.__name__}, which is no longer an enum")
        return cls[str(value)]


def _plain_to_data(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return _node("enum", name_of(type(value)), value.name)
    if type(value) in _AS_TEXT:
        return _node(type(value).__name__, str(value))
    if type(value) is datetime.timedelta:
        return _node("timedelta", value.days, value.seconds, value.microseconds)
    if type(value) is slice:
        return _node("slice", value.start, value.stop, value.step)
    return pathlib.Path(value) if isinstance(value, pathlib.PurePath) else value


def _node(kind: str, *members: object) -> CustomNode:
    return CustomNode(kind, enumerate(members))


def _global_name(value: Any) -> str:
    """A function that is written in C may have a class's name before its own, though its module has it."""
    name = name_of(value)
    return name if look_up(name) is value else f"{value.__module__}:{value.__name__}"
