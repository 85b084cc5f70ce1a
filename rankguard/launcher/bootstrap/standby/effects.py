"""Judges by its arguments whether a system call of a standby may have an effect outside that process."""

import fcntl
import os
import re
import socket
import stat
import sys
import termios
from collections.abc import Sequence

_CURRENT_FOLDER = -100  # AT_FDCWD
_CLONE_THREAD = 0x10000
_PATH_BYTES = 4096
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOCKING = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW, fcntl.F_SETLEASE)
_HARMLESS_IOCTLS = (
    *(termios.TCGETS, termios.TIOCGWINSZ, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD),
    0x802C542A,  # TCGETS2, which isatty() uses from glibc 2.42 on
)
# Where a call has its paths: the places of a folder's descriptor, if it takes one, and of a name.
_PATHS: dict[str, list[tuple[int | None, int | None]]] = {
    **{name: [(None, 0)] for name in ("open", "creat", "mkdir", "rmdir", "unlink", "truncate", "chmod")},
    **{name: [(0, 1)] for name in ("openat", "mkdirat", "unlinkat", "fchmodat", "utimensat")},
    **{name: [(None, 0), (None, 1)] for name in ("rename", "link")},
    **{name: [(0, 1), (2, 3)] for name in ("renameat", "renameat2", "linkat")},
    **{name: [(0, None)] for name in ("fchmod", "flock", "fcntl")},
    "symlink": [(None, 1)],
    "symlinkat": [(1, 2)],
}
_OWN_STREAMS = re.compile(r"/dev/(null|stdout|stderr)|/proc/self/task/\d+/comm")
_BYTECODE = re.compile(r".*/__pycache__|.*\.cpython-[^/]+\.pyc(\.\d+)?")
_SEMAPHORE = re.compile(r"/dev/shm/sem\.(\w{6}|mp-\w+)")  # a lock of multiprocessing, which every tqdm bar makes
_COMPILER_CACHE = re.compile(r".*/torchinductor_[^/]+")  # importing torch._dynamo makes this folder
_USER_DATABASE = re.compile(rb"(/var)?/run/(nscd/|systemd/userdb/)|/var/lib/sss/pipes/nss")
_IPV6_PROBE = bytes(2 + 4) + socket.inet_pton(socket.AF_INET6, "::1")  # urllib3 binds port 0 there on import


class Effects:
    def __init__(self, pid: int, temporary_files: re.Pattern[str]) -> None:
        self._pid = pid
        self._own_files = (_BYTECODE, _SEMAPHORE, temporary_files)
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)

    def of(self, name: str, arguments: Sequence[int]) -> str:
        """The call in words, or nothing if it is known to be harmless."""
        try:
            if name in _PATHS:
                return self._on_files(name, arguments)
            return "" if self._is_harmless(name, arguments) else name
        except (OSError, OverflowError):  # a bad address or descriptor
            return name

    def _is_harmless(self, name: str, arguments: Sequence[int]) -> bool:
        first = _as_int(arguments[0])
        match name:
            case "read" | "readv" | "recvfrom":
                return first != 0
            case "lseek":
                return True
            case "ioctl":
                return arguments[1] & 0xFFFFFFFF in _HARMLESS_IOCTLS
            case "clone":
                return bool(first & _CLONE_THREAD)
            case "clone3":
                return bool(int.from_bytes(self._read(arguments[0], 8), sys.byteorder) & _CLONE_THREAD)
            case "kill":
                return _as_int(arguments[1]) == 0  # it only asks whether the process exists
            case "tgkill":
                return first == self._pid
            case "sched_setaffinity":  # MKL moves from CPU to CPU, to learn how they are laid out
                return first == 0 or os.path.lexists(f"/proc/{self._pid}/task/{first}")
            case "sendto":
                return not arguments[4]  # with no address, it needs a connection that was let through
            case "connect":
                family, address = self._address(arguments)
                return family == socket.AF_UNIX and bool(_USER_DATABASE.match(address))
            case "bind":
                family, address = self._address(arguments)
                return family == socket.AF_INET6 and address.startswith(_IPV6_PROBE)
        return False

    def _on_files(self, name: str, arguments: Sequence[int]) -> str:
        if name == "fcntl" and _as_int(arguments[1]) not in _LOCKING:
            return ""
        paths = [self._path(arguments, *places) for places in _PATHS[name]]
        if name in ("open", "openat"):
            flags = arguments[1 if name == "open" else 2]
            if flags & os.O_TMPFILE == os.O_TMPFILE or _OWN_STREAMS.fullmatch(paths[0]):  # the first has no name
                return ""
            if not (flags & _WRITING or _is_stream(paths[0])):
                return ""
        if name in ("mkdir", "mkdirat") and (os.path.lexists(paths[0]) or _COMPILER_CACHE.fullmatch(paths[0])):
            return ""
        if all(any(own.fullmatch(os.path.realpath(path)) for own in self._own_files) for path in paths):
            return ""
        return f"{name} on {paths[-1]}"

    def _path(self, arguments: Sequence[int], folder_place: int | None, name_place: int | None) -> str:
        address = 0 if name_place is None else arguments[name_place]
        name = os.fsdecode(self._read(address, _PATH_BYTES).partition(b"\0")[0]) if address else ""
        if name.startswith("/"):
            return name
        folder = _CURRENT_FOLDER if folder_place is None else _as_int(arguments[folder_place])
        link = "cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}"
        start = os.readlink(f"/proc/{self._pid}/{link}")  # noqa: PTH115 (pathlib is slow to import)
        return f"{start}/{name}" if name else start

    def _address(self, arguments: Sequence[int]) -> tuple[int, bytes]:
        data = self._read(arguments[1], min(_as_int(arguments[2]), _PATH_BYTES))
        return int.from_bytes(data[:2], sys.byteorder), data[2:]

    def _read(self, address: int, count: int) -> bytes:
        return os.pread(self._memory, count, address)


def _is_stream(path: str) -> bool:
    """Whether reading it takes the data away from others, as with a named pipe or a terminal."""
    if path in ("/dev/stdin", "/dev/tty", "/dev/fd/0", "/proc/self/fd/0"):
        return True
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)  # noqa: PTH116
    except OSError:
        return False


def _as_int(register: int) -> int:
    """The upper half of a register is undefined where the call takes an int."""
    return (register + (1 << 31)) % (1 << 32) - (1 << 31)
