"""Moves a saved state between memory and a checkpoint's files.

Hosts fill one draft together. Each leaves a receipt for each image, and the one that finds them all seals it.
"""

import json
import os
import secrets
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from rankguard.checkpoint import manifest
from rankguard.checkpoint.image import Contents, Image, Notes
from rankguard.checkpoint.manifest import CHUNK_BYTES, Manifest, Stamp, image_name
from rankguard.checkpoint.publishing import discard, sync
from rankguard.checkpoint.saved import SavedState
from rankguard.checkpoint.tree import Packed, Raw

USER_FOLDER = "user"  # what `on_save` wrote
_RECEIPTS, _SEALING = ".receipts", ".sealing"


def write_images(draft: Path, images: Mapping[int, Raw]) -> None:
    """Writes and syncs those that no host has written yet. An OSError leaves no half-written file."""
    for name in (USER_FOLDER, _RECEIPTS):
        (draft / name).mkdir(parents=True, exist_ok=True)
    for path in _user_files(draft):
        sync(path)
    for rank, image in images.items():
        if not (receipt := draft / _RECEIPTS / str(rank)).exists():
            stamp = _place(draft, draft / image_name(rank), image.data)
            entries = manifest.shard_entries(rank, Image.parse(image))
            _place(draft, receipt, memoryview(json.dumps([vars(stamp), entries]).encode()))


def seal(draft: Path, step: int, world_size: int, origin: str) -> bool:
    """Writes the manifest. False if images are missing, or another host has the job in hand."""
    receipts = draft / _RECEIPTS
    try:
        if len(list(receipts.iterdir())) < world_size:
            return False
        (draft / _SEALING).mkdir()
    except (FileExistsError, FileNotFoundError):
        return False
    try:
        stamps, entries = zip(*(json.loads((receipts / str(r)).read_bytes()) for r in range(world_size)), strict=True)
        files = {image_name(rank): Stamp(**stamp) for rank, stamp in enumerate(stamps)}
        for path in _user_files(draft):
            with path.open("rb") as file:
                files[str(path.relative_to(draft))] = manifest.stamp_of(iter(partial(file.read, CHUNK_BYTES), b""))
        _place(draft, draft / manifest.NAME, memoryview(manifest.manifest_bytes(step, origin, files, entries)))
    except OSError:
        unseal(draft)
        raise
    return True


def write_alone(draft: Path, step: int, items: Mapping[str, Packed], framework: str) -> None:
    """A whole checkpoint of one rank, with no job and no state of that rank's own."""
    image = Image.of_rank(0, Contents(0, step, 0, 1, Notes([], framework=framework)), items, {})
    write_images(draft, {0: np.concatenate(image.pieces())})
    seal(draft, step, 1, origin="")
    clear_receipts(draft)
    (draft / USER_FOLDER).rmdir()


def unseal(draft: Path) -> None:
    """Allows another try."""
    discard(draft / _SEALING)


def clear_receipts(checkpoint: Path) -> None:
    for name in (_RECEIPTS, _SEALING):
        discard(checkpoint / name)


def read_images(
    path: Path, listing: Manifest, take: Callable[[int, int, bytes], None], wanted: Container[int]
) -> dict[int, int]:
    """`take` gets a rank, an offset and bytes of its image. Returns their sizes. The user's files go with image 0."""
    ranks = {image_name(rank): rank for rank in range(listing.world_size)}
    for name, stamp in listing.files.items():
        if ranks.get(name, 0) in wanted:
            manifest.read_checked(path, name, stamp, partial(take, ranks[name]) if name in ranks else lambda *_: None)
    return {rank: listing.files[name].bytes for name, rank in ranks.items() if rank in wanted}


def read_checkpoint(path: Path) -> SavedState:
    listing, images = manifest.read_manifest(path), {}

    def take(rank: int, offset: int, data: bytes) -> None:
        if not offset:
            images[rank] = np.empty(listing.files[image_name(rank)].bytes, np.uint8)
        images[rank][offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    read_images(path, listing, take, ranks := range(listing.world_size))
    return SavedState([images.get(rank, np.empty(0, np.uint8)) for rank in ranks])


def _user_files(draft: Path) -> list[Path]:
    return [path for path in sorted((draft / USER_FOLDER).rglob("*")) if path.is_file()]


def _place(draft: Path, path: Path, data: memoryview) -> Stamp:
    """By way of a file beside the draft: a host and its buddy may both be writing this one."""
    beside = draft.with_name(f"{draft.name}.{secrets.token_hex(4)}-{path.name}")
    try:
        stamp = _write(beside, data)
        beside.rename(path)
    except OSError:
        beside.unlink(missing_ok=True)
        raise
    return stamp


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
