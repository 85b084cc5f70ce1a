"""The anonymous files that an agent keeps state in. `ulimit -f` applies to them, even where they are sparse."""

import contextlib
import errno
import mmap
import os
import resource
import socket
import struct
from typing import NamedTuple

from rankguard.common.syscalls import memfd_create
from rankguard.errors import CheckpointError

LOCAL_BUFFERS = 4  # of one rank
_LONGEST_FILE_BYTES = 1 << 60
_ROOM_TO_GROW = 8  # a region's capacity, in sizes of its first rank file; it takes no memory
_REGION = struct.Struct("<q")
_ANSWER = struct.Struct("<qq")  # region and offset


class FileLimitError(CheckpointError, OSError):
    def __init__(self, size: int) -> None:
        text = (
            f"the state needs a file of {size:,} bytes, and the limit on a file's size is {file_limit():,}; "
            "raise it with `ulimit -f`"
        )
        super().__init__(errno.EFBIG, text)
        self.errno = errno.EFBIG
        self.strerror = text

    def __str__(self) -> str:
        return str(self.strerror)


def file_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return soft if 0 <= soft < _LONGEST_FILE_BYTES else _LONGEST_FILE_BYTES


def new_local_buffer_files() -> list[int]:
    """One for each buffer, one for their segments, and the last for the generators of the set-up."""
    return [memfd_create("rankguard-local-state") for _ in range(LOCAL_BUFFERS + 2)]


def write_at(fd: int, data: memoryview, offset: int) -> None:
    while data:
        try:
            written = os.pwrite(fd, data, offset)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise FileLimitError(offset + len(data)) from None
            raise
        data = data[written:]
        offset += written


def read_at(fd: int, into: memoryview, offset: int) -> None:
    """Where the file ends first, the rest of `into` stays as it is."""
    while into and (count := os.preadv(fd, [into], offset)):
        into = into[count:]
        offset += count


def read_bytes(fd: int, span: range) -> bytes:
    """Fewer, where the file ends first. One call reads at most 2 GiB."""
    pieces = []
    while span and (piece := os.pread(fd, len(span), span.start)):
        pieces.append(piece)
        span = span[len(piece) :]
    return b"".join(pieces)


class Location(NamedTuple):
    fd: int
    offset: int


class ArenaFiles:
    """The agent's sparse files for snapshots. With no limit on a file's size, one holds all regions."""

    def __init__(self) -> None:
        self._file_bytes = file_limit()
        self._regions: list[tuple[Location, int]] = []  # each with its capacity
        self._unused = self._new_file()

    def add_region(self, size: int) -> int:
        """Returns its number. Raises FileLimitError."""
        if size > self._file_bytes:
            raise FileLimitError(size)
        pages = size * _ROOM_TO_GROW // mmap.ALLOCATIONGRANULARITY + 1
        capacity = min(pages * mmap.ALLOCATIONGRANULARITY, self._file_bytes)
        if self._unused.offset + capacity > self._file_bytes:
            self._unused = self._new_file()
        self._regions.append((self._unused, capacity))
        self._unused = Location(self._unused.fd, self._unused.offset + capacity)
        return len(self._regions) - 1

    def capacity(self, region: int) -> int:
        return self._regions[region][1]

    def locate(self, region: int) -> Location:
        return self._regions[region][0]

    def answer(self, link: socket.socket) -> None:
        """Call it when a worker's `ArenaLink` has asked."""
        with contextlib.suppress(OSError, struct.error, IndexError):  # the script has written to the descriptor
            (region,) = _REGION.unpack(link.recv(_REGION.size))
            fd, offset = self.locate(region)
            socket.send_fds(link, [_ANSWER.pack(region, offset)], [fd])

    def _new_file(self) -> Location:
        fd = memfd_create("rankguard-snapshots")
        os.ftruncate(fd, self._file_bytes)
        return Location(fd, 0)


class ArenaLink:
    """A worker's way to those files, of which the agent may make more at any time."""

    def __init__(self, fd: int) -> None:
        self._link_fd = fd
        self._known: dict[int, Location] = {}
        self._fds: dict[int, int] = {}  # by inode

    def locate(self, region: int) -> Location:
        if region not in self._known:
            with socket.fromfd(self._link_fd, socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
                link.setblocking(True)
                link.send(_REGION.pack(region))
                while region not in self._known:  # the answer to a question that a fault cut short may come first
                    self._receive(link)
        return self._known[region]

    def _receive(self, link: socket.socket) -> None:
        answer, fds, _, _ = socket.recv_fds(link, _ANSWER.size, 1)
        if not fds:
            code = errno.EMFILE if answer else errno.EPIPE
            raise OSError(code, os.strerror(code))
        os.set_inheritable(fds[0], False)
        fd = self._fds.setdefault(os.fstat(fds[0]).st_ino, fds[0])
        if fd != fds[0]:
            os.close(fds[0])
        region, offset = _ANSWER.unpack(answer)
        self._known[region] = Location(fd, offset)
