"""A checkpoint's manifest: the format's version, and a checksum for every byte, its own included."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from rankguard.errors import CheckpointError

FORMAT_VERSION = 2  # a checkpoint with no unchanged file is written as version 1, which earlier releases read
MANIFEST = "manifest.json"
CHUNK_BYTES = 4 << 20
_MAX_HEAD_BYTES = 256 << 20  # of all that comes before the table of shards, which has no limit
_CHECKSUM = re.compile(rb'\{"checksum": "([0-9a-f]{32})",')  # covers all that follows it
_UNCHANGED = re.compile(r"unchanged_([0-9a-f]{32})\.safetensors")
_SHARDS = b', "shards": {'  # no JSON string holds a bare quotation mark, so this is the last member's key


class Damaged(CheckpointError):
    """Another checkpoint may do in its place."""


@dataclass(frozen=True)
class FileChecksum:
    """A file's size and checksum."""

    bytes: int
    xxh3_128: str


@dataclass(frozen=True)
class ResumeSource:
    """A checkpoint that `--resume_from` started a run from."""

    path: str  # as the flag named it
    origin: str
    step: int


@dataclass(frozen=True)
class Lineage:
    """How a run came to a checkpoint, over all its launches."""

    sources: tuple[ResumeSource, ...] = ()  # the oldest first
    skipped_steps: tuple[range, ...] = ()  # by `--skip_steps`


@dataclass(frozen=True)
class Manifest:
    step: int
    world_size: int
    files: dict[str, FileChecksum]
    origin: str  # the launch and the snapshot
    lineage: Lineage = Lineage()

    @property
    def launch(self) -> str:
        return self.origin.partition("-")[0]


class ShardTable:
    """Where each piece of each shared tensor lies. It is kept as text, since a large job has millions of pieces."""

    def __init__(self) -> None:
        self._rows: dict[str, bytearray] = {}

    def add(self, name: str, piece: Mapping[str, Any]) -> None:
        row = self._rows.setdefault(name, bytearray())
        if row:
            row += b", "
        row += json.dumps(piece).encode()

    def as_json_members(self) -> bytes:
        return b", ".join(b"%s: [%s]" % (json.dumps(name).encode(), row) for name, row in self._rows.items())


def rank_file_name(rank: int) -> str:
    return f"rank_{rank}.safetensors"


def unchanged_file_name(checksum: FileChecksum) -> str:
    return f"unchanged_{checksum.xxh3_128}.safetensors"


def is_unchanged_file(name: str) -> bool:
    return bool(_UNCHANGED.fullmatch(name))


def checksum_in_name(unchanged_file: Path) -> FileChecksum:
    match = _UNCHANGED.fullmatch(unchanged_file.name)
    assert match
    return FileChecksum(unchanged_file.stat().st_size, match[1])


def manifest_bytes(manifest: Manifest, shards: ShardTable) -> bytes:
    lineage = manifest.lineage
    document = {
        "format_version": FORMAT_VERSION if any(map(is_unchanged_file, manifest.files)) else 1,
        "step": manifest.step,
        "world_size": manifest.world_size,
        "origin": manifest.origin,
        "sources": [{"path": source.path, "origin": source.origin, "step": source.step} for source in lineage.sources],
        "skipped_steps": [[steps.start, steps.stop] for steps in lineage.skipped_steps],
        "files": {
            name: {"bytes": checksum.bytes, "xxh3_128": checksum.xxh3_128} for name, checksum in manifest.files.items()
        },
    }
    members = json.dumps(document).encode()[1:-1]
    rest = b"".join([members, _SHARDS, shards.as_json_members(), b"}}\n"])
    return b'{"checksum": "%s",%s' % (xxhash.xxh3_128_hexdigest(rest).encode(), rest)


def read_manifest(folder: Path) -> Manifest:
    try:
        with (folder / MANIFEST).open("rb") as file:
            head, checksum_holds = _read_head(iter(partial(file.read, CHUNK_BYTES), b""))
        document = json.loads(head)
        _check_version(folder, document["format_version"], checksum_holds)
        manifest = _parse(document)
    except OSError as error:
        raise Damaged(f"{MANIFEST} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged(f"{MANIFEST} is malformed") from None
    inside = all(not path.is_absolute() and ".." not in path.parts for path in map(PurePosixPath, manifest.files))
    has_rank_files = all(rank_file_name(rank) in manifest.files for rank in range(manifest.world_size))
    if not (inside and has_rank_files and manifest.world_size > 0):
        raise Damaged(f"{MANIFEST} lists the wrong files")
    return manifest


def _read_head(chunks: Iterator[bytes]) -> tuple[bytearray, bool | None]:
    """The document without its table of shards, and whether the whole matches its checksum, if it has one."""
    head = bytearray()
    for chunk in chunks:
        searched = max(len(head) - len(_SHARDS), 0)
        head += chunk
        if (end := head.find(_SHARDS, searched)) >= 0:
            break
        if len(head) > _MAX_HEAD_BYTES:
            raise Damaged(f"{MANIFEST} lists more files than fit in {_MAX_HEAD_BYTES >> 20} MiB")
    else:
        end = None
    holds = None
    if match := _CHECKSUM.match(head):
        digest = xxhash.xxh3_128(head[match.end() :])
        for chunk in chunks:
            digest.update(chunk)
        holds = digest.hexdigest() == match[1].decode()
    return (head if end is None else head[:end] + b"}"), holds


def _check_version(folder: Path, version: int, checksum_holds: bool | None) -> None:
    if checksum_holds is False:
        claim = "" if version in (1, FORMAT_VERSION) else f", and claims format version {version}"
        raise Damaged(f"{MANIFEST} does not match its checksum{claim}")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format version {version}, and this rankguard reads up to {FORMAT_VERSION}; upgrade it"
        )
    if checksum_holds is None:
        raise Damaged(f"{MANIFEST} has no checksum")


def _parse(document: Any) -> Manifest:
    files = {
        name: FileChecksum(_count(checksum["bytes"]), checksum["xxh3_128"])
        for name, checksum in document["files"].items()
    }
    if "\0" in "".join(files):
        raise ValueError
    sources = [ResumeSource(str(s["path"]), str(s["origin"]), _count(s["step"])) for s in document.get("sources", ())]
    skipped = [range(_count(start), _count(stop)) for start, stop in document.get("skipped_steps", ())]
    lineage = Lineage(tuple(sources), tuple(skipped))
    return Manifest(_count(document["step"]), _count(document["world_size"]), files, str(document["origin"]), lineage)


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError
    return value


def checksum_of(chunks: Iterable[bytes] | Iterable[memoryview]) -> FileChecksum:
    digest = xxhash.xxh3_128()
    size = 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return FileChecksum(size, digest.hexdigest())


def checksum_of_file(path: Path) -> FileChecksum:
    with path.open("rb") as file:
        return checksum_of(iter(partial(file.read, CHUNK_BYTES), b""))


def read_checked(
    folder: Path, name: str, checksum: FileChecksum, take: Callable[[int, bytes], None] = lambda *_: None
) -> None:
    """Hands the file to `take` in pieces, each with its offset. They count only if this returns."""
    path = folder / name

    def chunks() -> Iterator[bytes]:
        try:
            if (size := path.stat().st_size) != checksum.bytes or not path.is_file():
                raise Damaged(f"{name} has {size:,} bytes, not {checksum.bytes:,}")
            with path.open("rb") as file:
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        except OSError as error:
            raise Damaged(f"{name} cannot be read: {error.strerror}") from None

    def taken() -> Iterator[bytes]:
        for index, chunk in enumerate(chunks()):
            take(index * CHUNK_BYTES, chunk)
            yield chunk

    if checksum_of(taken()) != checksum:
        raise Damaged(f"{name} does not match its checksum")
