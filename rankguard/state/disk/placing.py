"""Puts a file into a draft, whole or not at all: a host and its buddy may both be writing the same one."""

import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from rankguard.state.disk.manifest import CHUNK_BYTES, FileChecksum, checksum_of
from rankguard.state.disk.publishing import discard


def beside(draft: Path, name: str) -> Path:
    """A name of this writer's own, which a sweep of the folder removes. Nothing is made."""
    return draft.with_name(f"{draft.name}.{secrets.token_hex(4)}-{name}")


def place(draft: Path, path: Path, pieces: Iterable[bytes | memoryview]) -> FileChecksum:
    temporary = beside(draft, path.name)
    try:
        with temporary.open("wb") as file:
            checksum = write_synced(file, pieces)
        temporary.rename(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    return checksum


def place_first(draft: Path, folder: Path, data: bytes) -> bytes:
    """Returns the data of whichever writer came first. On any file system, no folder replaces one that has a file."""
    temporary = beside(draft, folder.name)
    try:
        temporary.mkdir()
        (temporary / "data").write_bytes(data)
        temporary.rename(folder)
    except OSError:
        discard(temporary)
        if not folder.exists():
            raise
    return (folder / "data").read_bytes()


def write_synced(file: IO[bytes], pieces: Iterable[bytes | memoryview]) -> FileChecksum:
    def written() -> Iterator[memoryview]:
        for piece in pieces:
            for offset in range(0, len(piece), CHUNK_BYTES):
                file.write(chunk := memoryview(piece)[offset : offset + CHUNK_BYTES])
                yield chunk

    checksum = checksum_of(written())
    file.flush()
    os.fsync(file.fileno())
    return checksum
