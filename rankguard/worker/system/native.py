"""This process below Python: its sockets, threads, C++ objects and heap."""

import contextlib
import ctypes
import math
import mmap
import os
import re
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

WORD = 8
_HUGE_PAGE = 2 << 20
_EPOLL_ENTRY = re.compile(r"tfd:\s*(\d+)\s+events:\s*\w+\s+data:\s*(\w+)\s+pos:\d+\s+ino:(\w+)")
_FUTEX_SYSCALL = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)


class Memory:
    """Reads through the kernel, so that a stale address gives nothing instead of a crash."""

    def __enter__(self) -> "Memory":
        self._fd = os.open("/proc/self/mem", os.O_RDONLY)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def words(self, address: int, count: int) -> tuple[int, ...]:
        try:
            return struct.unpack(f"{count}Q", os.pread(self._fd, count * WORD, address))
        except (OSError, OverflowError, struct.error):
            return (0,) * count

    def type_of(self, address: int) -> int:
        """The address of a polymorphic object's type_info, which stands just before its vtable's entries."""
        (vtable,) = self.words(address, 1)
        return self.words(vtable - WORD, 1)[0]

    def type_name(self, address: int, length: int) -> bytes:
        """The mangled name in that type_info, if it is shorter than `length`."""
        (name_address,) = self.words(self.type_of(address) + WORD, 1)
        text = self.words(name_address, math.ceil(length / WORD))
        return struct.pack(f"{len(text)}Q", *text).partition(b"\0")[0]


def descriptors(kind: str) -> Iterator[int]:
    """Those whose link in /proc starts with `kind`."""
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith(kind):  # noqa: PTH115 (a Path for each link is slow)
                yield int(path.name)


def polled_descriptors() -> Iterator[tuple[int, int, int]]:
    """Descriptor, inode and handler address of everything that an epoll loop watches."""
    for epoll in descriptors("anon_inode:[eventpoll]"):
        with contextlib.suppress(OSError):
            for fd, handler, inode in _EPOLL_ENTRY.findall(Path(f"/proc/self/fdinfo/{epoll}").read_text()):
                yield int(fd), int(inode, 16), int(handler, 16)


def on_socket(fd: int, inode: int, action: Callable[[socket.socket], object]) -> None:
    """Acts on a duplicate, if it is still that socket: the owner may close `fd`, and the number be reused."""
    with contextlib.suppress(OSError):
        duplicate = os.dup(fd)
        try:
            if os.fstat(duplicate).st_ino == inode:
                # Declared non-blocking, so that a default timeout cannot make Python change the owner's mode.
                borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=duplicate)
                try:
                    action(borrowed)
                finally:
                    borrowed.detach()
        finally:
            os.close(duplicate)


def sockets() -> Iterator[tuple[int, int]]:
    """Descriptor and inode of each."""
    for fd in descriptors("socket:"):
        with contextlib.suppress(OSError):
            yield fd, os.fstat(fd).st_ino


def futex_waits() -> Iterator[int]:
    """The address that each sleeping thread waits on, for those that wait on a lock or a condition."""
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            number, *arguments = (task / "syscall").read_text().split()
            if number == _FUTEX_SYSCALL:
                yield int(arguments[0], 16)


def prefer_huge_pages(address: int, size: int) -> None:
    """For new memory that is about to be filled whole. Its page faults would cost several times as much as that."""
    start = address + -address % _HUGE_PAGE
    length = (address + size - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    """Each generation's threads get other malloc arenas, and the old ones would keep their free pages."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
        trim(0)
