"""System calls that Python leaves out when it is built for an old C library, as conda's Python is."""

import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_POSIX_SPAWN_SETSID = 0x80
# The C library had no functions for these until much later than the kernel. The numbers are the same on x86 and Arm.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
# Room for either of posix_spawn's opaque structures; the larger has 336 bytes.
_SpawnStructure = ctypes.c_uint64 * 128


def memfd_create(name: str) -> int:
    return _checked(_LIBC.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def spawn(command: Sequence[str], environment: Mapping[str, str], fds: Mapping[int, int]) -> int:
    """Starts a program in a session of its own. `fds` maps the child's descriptors to ours."""
    arguments = _strings(command)
    variables = _strings(f"{name}={value}" for name, value in environment.items())
    pid = ctypes.c_int()
    attributes = _SpawnStructure()
    actions = _SpawnStructure()
    _LIBC.posix_spawnattr_init(attributes)
    _LIBC.posix_spawn_file_actions_init(actions)
    try:
        _raise_if(_LIBC.posix_spawnattr_setflags(attributes, _POSIX_SPAWN_SETSID))
        for theirs, ours in fds.items():
            _raise_if(_LIBC.posix_spawn_file_actions_adddup2(actions, ours, theirs))
        error = _LIBC.posix_spawn(ctypes.byref(pid), arguments[0], actions, attributes, arguments, variables)
        _raise_if(error, command[0])
    finally:
        _LIBC.posix_spawn_file_actions_destroy(actions)
        _LIBC.posix_spawnattr_destroy(attributes)
    return pid.value


def _strings(texts: Iterable[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [*map(os.fsencode, texts), None]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _syscall(*arguments: int) -> int:
    return _checked(_LIBC.syscall(*map(ctypes.c_long, arguments)))


def _checked(result: int) -> int:
    if result < 0:
        _raise_if(ctypes.get_errno())
    return result


def _raise_if(error: int, file: str | None = None) -> None:
    if error:
        raise OSError(error, os.strerror(error), file)
