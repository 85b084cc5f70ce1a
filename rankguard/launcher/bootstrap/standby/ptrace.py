"""The ptrace requests that the tracer needs."""

import ctypes
import os
import signal

ALL_THREADS = 0x40000000  # waitpid's __WALL
SYSCALL_STOP = signal.SIGTRAP | 0x80
EVENT_STOP = 128
ENTRY = 1

_DETACH = 17
_SYSCALL = 24
_SEIZE = 0x4206
_INTERRUPT = 0x4207
_LISTEN = 0x4208
_GET_SYSCALL_INFO = 0x420E  # Linux 5.3
_TRACESYSGOOD = 1
_TRACECLONE = 8
_EXITKILL = 1 << 20

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = (ctypes.c_long,) * 4
_ptrace.restype = ctypes.c_long


class SyscallInfo(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_uint8),
        ("architecture", ctypes.c_uint32),
        ("instruction_pointer", ctypes.c_uint64),
        ("stack_pointer", ctypes.c_uint64),
        ("number", ctypes.c_int64),  # on the way out of the call, its result
        ("arguments", ctypes.c_int64 * 6),
    )


_info = SyscallInfo()
_INFO_PLACE = (ctypes.sizeof(_info), ctypes.addressof(_info))


def seize(thread: int) -> None:
    """Covers the threads that it starts. The process is killed if the tracer exits without detaching."""
    _request(_SEIZE, thread, 0, _TRACESYSGOOD | _TRACECLONE | _EXITKILL)


def interrupt(thread: int) -> None:
    _request(_INTERRUPT, thread, 0, 0)


def run_to_next_call(thread: int, signal_number: int = 0) -> None:
    _request(_SYSCALL, thread, 0, signal_number)


def stay_stopped(thread: int) -> None:
    """Until SIGCONT, as it would with no tracer."""
    _request(_LISTEN, thread, 0, 0)


def detach(thread: int, signal_number: int = 0) -> None:
    _request(_DETACH, thread, 0, signal_number)


def syscall_info(thread: int) -> SyscallInfo:
    """The next call overwrites the result."""
    _request(_GET_SYSCALL_INFO, thread, *_INFO_PLACE)
    return _info


def _request(request: int, thread: int, address: int, data: int) -> None:
    if _ptrace(request, thread, address, data) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
