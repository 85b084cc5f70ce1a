"""Moves a saved state between memory and a checkpoint's files."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rankguard.checkpoint import manifest
from rankguard.checkpoint.folder import Damaged, sync
from rankguard.checkpoint.image import Image, SavedState
from rankguard.checkpoint.manifest import CHUNK_BYTES, Manifest, Stamp, image_name
from rankguard.checkpoint.tree import Raw

USER_FOLDER = "user"  # what `on_save` wrote


def write_checkpoint(draft: Path, images: Sequence[Raw]) -> None:
    """Fills and syncs the draft. After an OSError only the user's files are left, for another try."""
    (draft / USER_FOLDER).mkdir(parents=True, exist_ok=True)
    try:
        files = {image_name(rank): _write(draft / image_name(rank), image.data) for rank, image in enumerate(images)}
        for path in sorted((draft / USER_FOLDER).rglob("*")):
            if path.is_file():
                sync(path)
                with path.open("rb") as file:
                    files[str(path.relative_to(draft))] = manifest.stamp_of(iter(partial(file.read, CHUNK_BYTES), b""))
        state = SavedState([Image.parse(image) for image in images])
        _write(draft / manifest.NAME, memoryview(manifest.manifest_bytes(state, files)))
    except OSError:
        for path in (draft / manifest.NAME, *draft.glob("*.safetensors")):
            path.unlink(missing_ok=True)
        raise


def read_images(path: Path, listing: Manifest, take: Callable[[int, int, bytes], None]) -> list[int]:
    """Checks every file. `take` gets a rank, an offset and bytes of its image. Returns the images' sizes."""
    ranks = {image_name(rank): rank for rank in range(listing.world_size)}
    for name, stamp in listing.files.items():
        manifest.read_checked(path, name, stamp, partial(take, ranks[name]) if name in ranks else lambda *_: None)
    return [listing.files[name].bytes for name in ranks]


def read_checkpoint(path: Path) -> SavedState:
    listing, images = manifest.read_manifest(path), {}

    def take(rank: int, offset: int, data: bytes) -> None:
        if not offset:
            images[rank] = np.empty(listing.files[image_name(rank)].bytes, np.uint8)
        images[rank][offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    read_images(path, listing, take)
    try:
        return SavedState([Image.parse(images[rank]) for rank in sorted(images)])
    except ValueError as error:
        raise Damaged(str(error)) from None


def _write(path: Path, data: memoryview) -> Stamp:
    with path.open("wb") as file:

        def written() -> Iterator[memoryview]:
            for offset in range(0, len(data), CHUNK_BYTES):
                file.write(chunk := data[offset : offset + CHUNK_BYTES])
                yield chunk

        stamp = manifest.stamp_of(written())
        file.flush()
        os.fsync(file.fileno())
    return stamp
