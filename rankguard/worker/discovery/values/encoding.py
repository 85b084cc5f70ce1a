"""A value as the bytes of an entry. The first byte tells what follows."""

import datetime
import decimal
import enum
import fractions
import pathlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankguard.state.format.tree import ArrayCodec, CustomNode, Packed, Unpackable, pack, unpack
from rankguard.worker.discovery.values.construction import Builder, NotRestorable, look_up, name_of
from rankguard.worker.discovery.values.coverage import DATA
from rankguard.worker.discovery.values.kinds import SCALARS, Kinds
from rankguard.worker.discovery.values.secrets import Secrets
from rankguard.worker.frameworks.inspection import Kind
from rankguard.worker.local_state.rng import Recognizer

# Checkpoints store these, so they must never change. The capitals are for what is restored in place.
INTEGER = b"i"
FLOAT = b"f"
PACKED = b"p"
ARRAY = b"A"  # then the array's encoding
CLOCK = b"C"  # then the clock's name
GENERATOR = b"G"  # then its state
ITERATOR = b"I"  # then its position
LONG = b"L"  # then a LongShape, as JSON
REFERENCE = b"R"  # then the path at which the same object is
SHAPE = b"S"  # then a Shape's encoding

_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
}
_AS_TEXT = (datetime.datetime, datetime.date, decimal.Decimal, fractions.Fraction)
_SHARED_KINDS = (Kind.OBJECT, Kind.FUNCTION, Kind.STATEFUL, Kind.GENERATOR, Kind.ITERATOR, Kind.OPAQUE)


class Shape(NamedTuple):
    """A container or an object that is new, or has other keys than at first. Its members have their own entries."""

    keys: list[Any]
    made_as: tuple[str, Any] | None  # None if it is the one that the set-up made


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

    def encode(self, value: object, path_of: Callable[[object], str | None] = lambda _: None) -> bytes:
        """Objects that `path_of` knows are stored as their paths. Raises NotRestorable."""
        if type(value) is float:
            return FLOAT + repr(value).encode()
        if type(value) is int:
            return INTEGER + b"%x" % value
        try:
            return PACKED + pack(self._to_data(value, path_of), self.arrays).to_bytes()
        except Unpackable as error:
            raise NotRestorable(error.what) from None
        except RecursionError:
            raise NotRestorable("a value that contains itself, or is nested too deeply") from None

    def decode(self, data: bytes, object_at: Callable[[str], object] = lambda _: None) -> Any:
        if data.startswith(FLOAT):
            return float(data[1:])
        if data.startswith(INTEGER):
            return int(data[1:], 16)
        return self._from_data(unpack(Packed.from_bytes(data[1:]), self.arrays), object_at)

    def has_name(self, value: Any) -> bool:
        """Whether it is a function or a class that its name brings back."""
        named = callable(value) and isinstance(getattr(value, "__qualname__", None), str)
        return named and self.is_mentioned(value.__name__) and look_up(_global_name(value)) is value

    def _to_data(self, value: Any, path_of: Callable[[object], str | None]) -> object:
        if type(value) in SCALARS:
            source = self.secrets.source_of(value) if type(value) is str else None
            return value if source is None else _node("secret", source)
        kind = self.kinds.of(value)
        if kind is Kind.PLAIN:
            return _plain_to_data(value)
        if kind is Kind.ARRAY:
            if (path := path_of(value)) and path.startswith(DATA):
                return _node("at", path)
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
        description = self.builder.describe(value, kind)
        members = self.kinds.members(value, kind).items()
        return _node("made", *description, [self._to_data(pair, path_of) for pair in members])

    def _from_data(self, data: Any, object_at: Callable[[str], object]) -> Any:
        if type(data) in (list, tuple):
            return type(data)(self._from_data(member, object_at) for member in data)
        if type(data) is not CustomNode:
            return data
        first, *rest = data.values()
        match data.kind:
            case "made":
                made = self.builder.blank(first, rest[0])
                return self.builder.fill(made, self.kinds.of_blank(made), dict(self._from_data(rest[1], object_at)))
            case "generator":
                made = self.builder.blank(first, rest[0])
                if generator := self.generator(made):
                    generator.set(rest[1])
                return made
            case "array":
                return self.kinds.inspector.with_role(first, rest[0])
            case "at":
                return object_at(first)
            case "secret":
                return self.secrets.value_of(first)
            case "global":
                return self._global(first)
            case "enum":
                return self._enum_member(first, rest[0])
            case "timedelta":
                return datetime.timedelta(first, *rest)
        return _FROM_TEXT[data.kind](first)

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
    return pathlib.Path(value) if isinstance(value, pathlib.PurePath) else value


def _node(kind: str, *members: object) -> CustomNode:
    return CustomNode(kind, enumerate(members))


def _global_name(value: Any) -> str:
    """A function that is written in C may have a class's name before its own, though its module has it."""
    name = name_of(value)
    return name if look_up(name) is value else f"{value.__module__}:{value.__name__}"
