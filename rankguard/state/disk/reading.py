"""Reads a checkpoint's rank files, each joined with the tensors that it has in unchanged files."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np

from rankguard.state.disk.manifest import Damaged, is_unchanged_file, rank_file_name, read_checked, read_manifest
from rankguard.state.format.rank_file import Links, RankFile
from rankguard.state.format.reader import SavedState
from rankguard.state.format.tensor_file import Tensor, lay_out, read_table
from rankguard.state.format.tree import Raw

Take = Callable[[int, int, bytes | memoryview], None]  # gets a rank, an offset in its joined file, and bytes


class _Move(NamedTuple):
    """Where some bytes of a file on disk belong in a joined rank file."""

    start: int
    stop: int
    rank: int
    offset: int


class _OpenFile:
    """Each slice is read when it is asked for. It stays readable if a running job deletes the checkpoint."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        try:
            self.fd = os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise Damaged(f"{name} cannot be read: {error.strerror}") from None
        self.size = os.fstat(self.fd).st_size

    def __getitem__(self, span: slice) -> Raw:
        start, stop, _ = span.indices(self.size)
        data = np.empty(max(stop - start, 0), np.uint8)
        done = 0
        while done < len(data):
            try:
                count = os.preadv(self.fd, [data[done:].data], start + done)
            except OSError as error:
                raise Damaged(f"{self.name} cannot be read: {error.strerror}") from None
            if not count:
                raise Damaged(f"{self.name} was cut short while it was read")
            done += count
        return data


class StoredCheckpoint:
    """One checkpoint on disk. Any method may raise Damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self.links: dict[int, Links] = {}  # of the rank files that have been joined
        self._has_links = any(map(is_unchanged_file, self.manifest.files))
        self._open: dict[str, _OpenFile] = {}
        self._tables: dict[str, dict[str, Tensor]] = {}
        self._heads: dict[int, Raw] = {}
        self._moves: dict[str, list[_Move]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._tables.clear()
        while self._open:
            _, file = self._open.popitem()
            os.close(file.fd)

    def read(self, ranks: Iterable[int], make_room: Callable[[dict[int, int]], None], take: Take) -> None:
        """`make_room` gets the joined files' sizes. Their bytes count only if this returns.

        The user's files are checked with rank 0's.
        """
        sizes = {rank: self._plan_moves(rank) for rank in ranks}
        make_room(sizes)
        for rank, head in self._heads.items():
            take(rank, 0, head.data)
        rank_files = set(map(rank_file_name, range(self.manifest.world_size)))
        for name, checksum in self.manifest.files.items():
            is_users = name not in rank_files and not is_unchanged_file(name)
            if name in self._moves or (is_users and 0 in sizes):
                read_checked(self.path, name, checksum, partial(_scatter, deque(sorted(self._moves[name])), take))

    def in_memory(self) -> SavedState:
        rank_files: list[Raw] = []

        def make_room(sizes: dict[int, int]) -> None:
            rank_files.extend(np.empty(size, np.uint8) for size in sizes.values())

        def take(rank: int, offset: int, data: bytes | memoryview) -> None:
            rank_files[rank][offset : offset + len(data)] = np.frombuffer(data, np.uint8)

        self.read(range(self.manifest.world_size), make_room, take)
        return SavedState(len(rank_files), rank_files.__getitem__)

    def on_disk(self) -> SavedState:
        """Checks every file. A tensor is then read when it is asked for, until this is closed."""
        self._check_all()
        rank_files = [self._joined(rank) for rank in range(self.manifest.world_size)]
        return SavedState(len(rank_files), rank_files.__getitem__)

    def _plan_moves(self, rank: int) -> int:
        """Returns the size of the joined file."""
        name = rank_file_name(rank)
        if not self._has_links:
            size = self.manifest.files[name].bytes
            self._moves[name].append(_Move(0, size, rank, 0))
            return size
        rank_file = self._joined(rank)
        self.close()  # a job may have more ranks than a process may open files
        self._heads[rank], order = lay_out(rank_file.tensors, rank_file.metadata())
        self._moves.setdefault(name, [])
        offset = len(self._heads[rank])
        for tensor in (rank_file.tensors[key] for key in order):
            move = _Move(tensor.span.start, tensor.span.stop, rank, offset)
            self._moves[cast(_OpenFile, tensor.source).name].append(move)
            offset += tensor.size
        return offset

    def _joined(self, rank: int) -> RankFile:
        """From tables that may not have been checked yet."""
        try:
            rank_file = RankFile.parse(self._file(rank_file_name(rank)))
            tensors = dict(rank_file.tensors)
            for name, keys in rank_file.links.items():
                if name not in self._tables:
                    self._tables[name], _ = read_table(self._file(name))
                tensors |= {key: self._tables[name][key] for key in keys}
            for tensor in tensors.values():
                if not 0 <= tensor.span.start <= tensor.span.stop <= cast(_OpenFile, tensor.source).size:
                    raise ValueError("a tensor lies outside its file")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            self._check_all()  # which names the file
            raise Damaged(f"{rank_file_name(rank)} is malformed ({error!r})") from None
        self.links[rank] = rank_file.links
        return replace(rank_file, tensors=tensors, links={})

    def _file(self, name: str) -> _OpenFile:
        if name not in self.manifest.files:
            raise KeyError(name)
        if name not in self._open:
            self._open[name] = _OpenFile(self.path, name)
        return self._open[name]

    def _check_all(self) -> None:
        for name, checksum in self.manifest.files.items():
            read_checked(self.path, name, checksum)


def read_checkpoint(path: Path) -> SavedState:
    with StoredCheckpoint(path) as checkpoint:
        return checkpoint.in_memory()


def _scatter(moves: deque[_Move], take: Take, position: int, chunk: bytes) -> None:
    """Hands on one chunk of a file. `moves` are sorted, and those that are done are removed."""
    end = position + len(chunk)
    unfinished = []
    while moves and moves[0].start < end:
        move = moves.popleft()
        start = max(move.start, position)
        take(move.rank, move.offset + start - move.start, memoryview(chunk)[start - position : move.stop - position])
        if move.stop > end:
            unfinished.append(move)
    moves.extendleft(reversed(unfinished))
