"""All that rankguard takes from CPython beyond its documented interface. The tests pin each part."""

import _ctypes
import ctypes
import dis
import functools
import platform
import sys
import sysconfig
from types import CodeType, FrameType
from typing import NamedTuple

from rankguard.errors import UsageError

_KNOWN_VERSIONS = ((3, 11), (3, 12), (3, 13), (3, 14))
_WORD = ctypes.sizeof(ctypes.c_void_p)
# A frame object is the object header, f_back, and then f_frame, which points to the interpreter's own frame.
_F_FRAME = object.__basicsize__ + _WORD
_MAX_HEADER_WORDS = 16
# From 3.14 the low bits of a slot say whether it owns its reference.
_TAG_BITS = 3

_word_at = ctypes.c_size_t.from_address


class Handler(NamedTuple):
    """Where an exception goes from the instructions in `covers`."""

    covers: range
    target: int
    kept: int  # values that stay on the stack
    pushed: int  # values that the interpreter adds


def exception_table(code: CodeType) -> list[Handler]:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [Handler(range(entry.start, entry.end), entry.target, entry.depth, 1 + entry.lasti) for entry in entries]


@functools.cache
def variable_slots(code: CodeType) -> tuple[str, ...]:
    """The variables in the order of a frame's slots. The value stack follows them."""
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def slots_address(frame: FrameType) -> int:
    return _interpreter_frame(frame) + _header_size()


def read_slot(slots: int, index: int, empty: object) -> object:
    """The object in a slot. The slot must be in use: one above the top of the stack may point to freed memory."""
    address = _word_at(slots + index * _WORD).value & ~_TAG_BITS
    return _ctypes.PyObj_FromPtr(address) if address else empty


def write_slot(slots: int, index: int, value: object) -> None:
    """Replaces the object in a slot that is in use. The value must not be immortal, which 3.14 marks in the slot."""
    word = _word_at(slots + index * _WORD)
    old = read_slot(slots, index, None)
    was_owned = not word.value & _TAG_BITS
    _ctypes.Py_INCREF(value)
    word.value = id(value)
    if was_owned:
        _ctypes.Py_DECREF(old)


def replace_field(holder: object, old: object, new: object) -> None:
    """For a tuple, or an object of a C type that owns all the references in its fields."""
    for index in range(object.__basicsize__ // _WORD, holder.__sizeof__() // _WORD):
        if _word_at(id(holder) + index * _WORD).value == id(old):
            write_slot(id(holder), index, new)


def next_number_of(counter: "enumerate[object]") -> ctypes.c_ssize_t:
    """Its first field. It reads that only once it has the item, so a write from the inner iterator counts."""
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)


def locals_to_fast(frame: FrameType) -> None:
    """Before 3.13, copies `frame.f_locals` into the frame. The end of a trace function then copies nothing more."""
    prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)
    prototype(("PyFrame_LocalsToFast", ctypes.pythonapi))(frame, 0)


def _interpreter_frame(frame: FrameType) -> int:
    return _word_at(id(frame) + _F_FRAME).value


@functools.cache
def _header_size() -> int:
    known = sys.implementation.name == "cpython" and sys.version_info[:2] in _KNOWN_VERSIONS
    size = None
    if known and not sysconfig.get_config_var("Py_GIL_DISABLED"):
        size = _find_arguments(object(), object())
    if size is None:
        raise UsageError(
            f"rankguard cannot read the frames of this build of {platform.python_implementation()} "
            f"{platform.python_version()}. Use CPython 3.11 to 3.14, with the GIL"
        )
    return size


def _find_arguments(first: object, second: object) -> int | None:
    """How far into its own frame the arguments of this call are."""
    start = _interpreter_frame(sys._getframe())
    for size in range(0, _MAX_HEADER_WORDS * _WORD, _WORD):
        found = [_word_at(start + size).value & ~_TAG_BITS, _word_at(start + size + _WORD).value & ~_TAG_BITS]
        if found == [id(first), id(second)]:
            return size
    return None
