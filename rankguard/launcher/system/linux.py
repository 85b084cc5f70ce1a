"""The system calls that Python's library lacks."""

import contextlib
import ctypes
import errno
import os
import platform
import signal
from collections.abc import Collection

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_MPOL_BIND = 2
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}  # glibc has no wrapper
_WORD_BITS = 64


def die_with_parent() -> None:
    on_parent_death(signal.SIGKILL)


def on_parent_death(number: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent exits."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def allow_inspection_by(pid: int) -> None:
    """Lets that process's descendants read our stack, where Yama allows that to ancestors only."""
    with contextlib.suppress(OSError):  # a kernel without Yama needs no permission
        _prctl(_PR_SET_PTRACER, pid)


def bind_memory(nodes: Collection[int]) -> None:
    """The calling thread, and what it starts, takes new memory only from these NUMA nodes."""
    if platform.machine() not in _SET_MEMPOLICY:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    mask = (ctypes.c_uint64 * (max(nodes) // _WORD_BITS + 1))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    _call("syscall", _SET_MEMPOLICY[platform.machine()], _MPOL_BIND, ctypes.addressof(mask), len(mask) * _WORD_BITS + 1)


def _prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def _call(function: str, *arguments: int) -> None:
    if ctypes.CDLL(None, use_errno=True)[function](*map(ctypes.c_ulong, arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
