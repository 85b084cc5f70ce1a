"""A checkpoint's manifest: the format's version, and a checksum for every byte, its own included."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from rankguard.checkpoint.folder import MANIFEST, Damaged
from rankguard.checkpoint.image import Image
from rankguard.errors import CheckpointError

FORMAT_VERSION = 1
NAME = MANIFEST
CHUNK_BYTES = 4 << 20
_MAX_BYTES = 256 << 20
_SEAL = re.compile(rb'\{"checksum": "([0-9a-f]{32})",')  # covers all that follows it


@dataclass(frozen=True)
class Stamp:
    bytes: int
    xxh3_128: str


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    files: dict[str, Stamp]
    origin: str  # the launch and the snapshot


def image_name(rank: int) -> str:
    return f"rank_{rank}.safetensors"


def shard_entries(rank: int, image: Image) -> dict[str, dict[str, Any]]:
    """Where each shared tensor in this image lies in its global one."""
    entries = {}
    for name, tensor in image.shared.items():
        *_, spans, whole_shape = image.contents.shards.get(name, (None, tensor.shape))
        offset = [runs[0][0] if runs else 0 for runs in spans] if spans else [0] * len(whole_shape)
        entries[name] = {"file": image_name(rank), "dtype": tensor.dtype, "global_shape": whole_shape, "offset": offset}
    return entries


def manifest_bytes(
    step: int, origin: str, files: Mapping[str, Stamp], entries: Sequence[Mapping[str, dict[str, Any]]]
) -> bytes:
    """`entries` are by rank."""
    shards = defaultdict(list)
    for name, entry in chain.from_iterable(of_rank.items() for of_rank in entries):
        shards[name].append(entry)
    document = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "world_size": len(entries),
        "origin": origin,
        "files": {name: vars(stamp) for name, stamp in files.items()},
        "shards": shards,
    }
    rest = json.dumps(document).encode()[1:] + b"\n"
    return b'{"checksum": "%s",%s' % (xxhash.xxh3_128_hexdigest(rest).encode(), rest)


def read_manifest(folder: Path) -> Manifest:
    try:
        with (folder / NAME).open("rb") as file:
            data = file.read(_MAX_BYTES)
        document = json.loads(data)
        version, seal = document["format_version"], _SEAL.match(data)
        if seal and seal[1].decode() != xxhash.xxh3_128_hexdigest(data[seal.end() :]):
            claim = f", and claims format version {version}" * (version != FORMAT_VERSION)
            raise Damaged(f"{NAME} does not match its checksum{claim}")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this rankguard reads up to {FORMAT_VERSION}; upgrade it"
            )
        if not seal:
            raise Damaged(f"{NAME} has no checksum")
        files = {name: Stamp(**stamp) for name, stamp in document["files"].items()}
        manifest = Manifest(document["step"], document["world_size"], files, str(document["origin"]))
        counts = (manifest.step, manifest.world_size, *(stamp.bytes for stamp in files.values()))
        if not all(type(count) is int and count >= 0 for count in counts) or "\0" in "".join(files):
            raise ValueError
    except OSError as error:
        raise Damaged(f"{NAME} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{NAME} is malformed") from None
    inside = all(not path.is_absolute() and ".." not in path.parts for path in map(PurePosixPath, files))
    if not (
        inside and manifest.world_size > 0 and all(image_name(rank) in files for rank in range(manifest.world_size))
    ):
        raise Damaged(f"{NAME} lists the wrong files")
    return manifest


def stamp_of(chunks: Iterator[bytes] | Iterator[memoryview]) -> Stamp:
    digest, size = xxhash.xxh3_128(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return Stamp(size, digest.hexdigest())


def read_checked(folder: Path, name: str, stamp: Stamp, take: Callable[[int, bytes], None]) -> None:
    """Hands the file to `take` in pieces, each with its offset. They count only if this returns."""
    path = folder / name

    def chunks() -> Iterator[bytes]:
        try:
            if (size := path.stat().st_size) != stamp.bytes or not path.is_file():
                raise Damaged(f"{name} has {size:,} bytes, not {stamp.bytes:,}")
            with path.open("rb") as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        except OSError as error:
            raise Damaged(f"{name} cannot be read: {error.strerror}") from None

    def taken() -> Iterator[bytes]:
        for index, chunk in enumerate(chunks()):
            take(index * CHUNK_BYTES, chunk)
            yield chunk

    if stamp_of(taken()) != stamp:
        raise Damaged(f"{name} does not match its checksum")
