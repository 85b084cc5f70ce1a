"""Moves a saved state between memory and a checkpoint's files.

Hosts fill one draft together. Each leaves a receipt for each rank file, and the one that finds them all seals it.
"""

import json
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rankguard.errors import CheckpointError
from rankguard.state.disk.manifest import (
    CHUNK_BYTES,
    MANIFEST,
    Damaged,
    FileChecksum,
    Lineage,
    Manifest,
    ShardTable,
    checksum_of,
    manifest_bytes,
    rank_file_name,
    read_checked,
    read_manifest,
)
from rankguard.state.disk.publishing import discard, sync
from rankguard.state.format.rank_file import ItemMetadata, RankFile, RankFileHeader
from rankguard.state.format.reader import SavedState
from rankguard.state.format.tree import Packed, Raw

USER_FOLDER = "user"  # what `on_save` wrote
_RECEIPTS = ".receipts"
_SEALING = ".sealing"


def write_rank_files(draft: Path, rank_files: Mapping[int, Raw]) -> None:
    """Writes, syncs and reads back those that no host has written yet. An OSError leaves no half-written file."""
    for name in (USER_FOLDER, _RECEIPTS):
        (draft / name).mkdir(parents=True, exist_ok=True)
    for path in user_files(draft):
        sync(path)
    for rank, data in rank_files.items():
        if not (receipt := draft / _RECEIPTS / str(rank)).exists():
            try:
                rank_file = RankFile.parse(data)
            except ValueError as error:
                raise CheckpointError(f"{rank_file_name(rank)} could never be read: {error}") from None
            checksum = _place(draft, draft / rank_file_name(rank), data.data)
            read_checked(draft, rank_file_name(rank), checksum)
            _place(draft, receipt, memoryview(json.dumps(_receipt_for(rank, rank_file, checksum)).encode()))


def seal(draft: Path, step: int, world_size: int, origin: str, lineage: Lineage) -> bool:
    """Writes the manifest and reads it back. False if rank files are missing, or another host has the job in hand."""
    try:
        if len(list((draft / _RECEIPTS).iterdir())) < world_size:
            return False
        (draft / _SEALING).mkdir()
    except (FileExistsError, FileNotFoundError):
        return False
    try:
        files, shards = _read_receipts(draft, world_size)
        for path in user_files(draft):
            with path.open("rb") as file:
                files[str(path.relative_to(draft))] = checksum_of(iter(partial(file.read, CHUNK_BYTES), b""))
        manifest = Manifest(step, world_size, files, origin, lineage)
        _place(draft, draft / MANIFEST, memoryview(manifest_bytes(manifest, shards)))
        if read_manifest(draft) != manifest:
            raise Damaged(f"{MANIFEST} does not read back as it was written")
    except (OSError, CheckpointError):
        unseal(draft)
        raise
    return True


def _receipt_for(rank: int, rank_file: RankFile, checksum: FileChecksum) -> dict[str, Any]:
    """Its checksum, where its pieces lie in the global tensors, and which of its shards other ranks were to write."""
    header = rank_file.header
    pieces = {}
    for name, tensor in rank_file.shared.items():
        if name in header.shards:
            _, _, spans, whole_shape = header.shards[name]
            offset = [runs[0][0] if runs else 0 for runs in spans]
        else:
            whole_shape = tensor.shape
            offset = [0] * len(whole_shape)
        pieces[name] = {
            "file": rank_file_name(rank),
            "dtype": tensor.dtype,
            "global_shape": whole_shape,
            "offset": offset,
        }
    writers = {name: writer for tensors in header.tensors.values() for name, writer in tensors.items()}
    shards = [[name, writers[name], repr(spans)] for name, (_, _, spans, _) in header.shards.items()]
    return {"bytes": checksum.bytes, "xxh3_128": checksum.xxh3_128, "pieces": pieces, "shards": shards}


def _read_receipts(draft: Path, world_size: int) -> tuple[dict[str, FileChecksum], ShardTable]:
    """Raises CheckpointError if a shard is missing. It holds one receipt at a time, since all may not fit in memory."""

    def receipt_of(rank: int) -> Any:
        return json.loads((draft / _RECEIPTS / str(rank)).read_bytes())

    awaited: dict[int, set[tuple[str, str]]] = defaultdict(set)  # by writer
    for rank in range(world_size):
        for name, writer, spans in receipt_of(rank)["shards"]:
            if writer != rank:
                awaited[writer].add((name, spans))
    files = {}
    table = ShardTable()
    for rank in range(world_size):
        receipt = receipt_of(rank)
        written = {(name, spans) for name, _, spans in receipt["shards"] if name in receipt["pieces"]}
        if missing := awaited.pop(rank, set()) - written:
            raise CheckpointError(f"rank {rank} was to write a shard of {min(missing)[0]}, and has not")
        files[rank_file_name(rank)] = FileChecksum(receipt["bytes"], receipt["xxh3_128"])
        for name, piece in receipt["pieces"].items():
            table.add(name, piece)
    return files, table


def write_alone(draft: Path, step: int, items: Mapping[str, Packed], framework: str) -> None:
    """A whole checkpoint of one rank, with no job and no state of that rank's own."""
    metadata = ItemMetadata(compared=[], framework=framework)
    header = RankFileHeader(commit_index=0, step=step, loop=0, world_size=1, metadata=metadata)
    rank_file = RankFile.of_rank(0, header, items, {})
    write_rank_files(draft, {0: np.concatenate(rank_file.pieces())})
    seal(draft, step, 1, origin="", lineage=Lineage())
    clear_receipts(draft)
    (draft / USER_FOLDER).rmdir()


def unseal(draft: Path) -> None:
    """Allows another try."""
    discard(draft / _SEALING)


def clear_receipts(checkpoint: Path) -> None:
    for name in (_RECEIPTS, _SEALING):
        discard(checkpoint / name)


def read_rank_files(
    path: Path, manifest: Manifest, take: Callable[[int, int, bytes], None], wanted: Container[int]
) -> dict[int, int]:
    """Returns the rank files' sizes. `take` gets a rank, an offset and bytes. The user's files go with rank 0."""
    ranks = {rank_file_name(rank): rank for rank in range(manifest.world_size)}
    for name, checksum in manifest.files.items():
        if ranks.get(name, 0) in wanted:
            read_checked(path, name, checksum, partial(take, ranks[name]) if name in ranks else lambda *_: None)
    return {rank: manifest.files[name].bytes for name, rank in ranks.items() if rank in wanted}


def read_checkpoint(path: Path) -> SavedState:
    manifest = read_manifest(path)
    rank_files = {}

    def take(rank: int, offset: int, data: bytes) -> None:
        if not offset:
            rank_files[rank] = np.empty(manifest.files[rank_file_name(rank)].bytes, np.uint8)
        rank_files[rank][offset : offset + len(data)] = np.frombuffer(data, np.uint8)

    ranks = range(manifest.world_size)
    read_rank_files(path, manifest, take, ranks)
    return SavedState([rank_files.get(rank, np.empty(0, np.uint8)) for rank in ranks])


def user_files(draft: Path) -> list[Path]:
    return [path for path in sorted((draft / USER_FOLDER).rglob("*")) if path.is_file()]


def _place(draft: Path, path: Path, data: memoryview) -> FileChecksum:
    """By way of a file beside the draft: a host and its buddy may both be writing this one."""
    beside = draft.with_name(f"{draft.name}.{secrets.token_hex(4)}-{path.name}")
    try:
        checksum = _write(beside, data)
        beside.rename(path)
    except OSError:
        beside.unlink(missing_ok=True)
        raise
    return checksum


def _write(path: Path, data: memoryview) -> FileChecksum:
    with path.open("wb") as file:

        def written() -> Iterator[memoryview]:
            for offset in range(0, len(data), CHUNK_BYTES):
                file.write(chunk := data[offset : offset + CHUNK_BYTES])
                yield chunk

        checksum = checksum_of(written())
        file.flush()
        os.fsync(file.fileno())
    return checksum
