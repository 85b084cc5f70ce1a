"""Measures how fast a folder takes a checkpoint's bytes, in files that have no name, so that nothing is left behind."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from rankguard.state.disk.manifest import CHUNK_BYTES, checksum_of
from rankguard.state.disk.placing import write_synced

_MOST_BYTES = 512 << 20
_MOST_SECONDS = 4.0
_LARGEST_FILE_CHUNKS = (128 << 20) // CHUNK_BYTES
_SHARE_OF_FREE_SPACE = 0.1


def measure_write(folder: Path, size: int, writers: int) -> tuple[int, float]:
    """Writes, syncs and reads back up to `size` bytes. Returns how many, and in what time. Raises OSError.

    `writers` is the number of hosts that do this at once.
    """
    existing = next(path for path in (folder, *folder.absolute().parents) if path.is_dir())
    room = int(_SHARE_OF_FREE_SPACE * shutil.disk_usage(existing).free / writers) // CHUNK_BYTES
    chunk = os.urandom(CHUNK_BYTES)  # a file system may compress
    chunks = 1  # in the next file: they grow, so that a slow disk is soon done and a fast one is not timed by its syncs
    written = 0
    began = time.monotonic()
    while room and written < min(size, _MOST_BYTES) and time.monotonic() - began < _MOST_SECONDS:
        with tempfile.TemporaryFile(dir=existing) as file:
            written += write_synced(file, [chunk] * chunks).bytes
            file.seek(0)
            checksum_of(iter(partial(file.read, CHUNK_BYTES), b""))
        chunks = min(4 * chunks, _LARGEST_FILE_CHUNKS, room)
    return written, time.monotonic() - began
