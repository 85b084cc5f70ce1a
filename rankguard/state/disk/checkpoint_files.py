"""Writes a saved state into a checkpoint's files.

Hosts fill one draft together. Each leaves a receipt for each rank file, and the one that finds them all seals it.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rankguard.errors import CheckpointError
from rankguard.state.disk.manifest import (
    MANIFEST,
    Damaged,
    FileChecksum,
    Lineage,
    Manifest,
    ShardTable,
    checksum_in_name,
    checksum_of_file,
    is_unchanged_file,
    manifest_bytes,
    rank_file_name,
    read_checked,
    read_manifest,
)
from rankguard.state.disk.placing import place, place_first
from rankguard.state.disk.publishing import discard, sync
from rankguard.state.format.rank_file import ItemMetadata, Links, RankFile, RankFileHeader
from rankguard.state.format.tree import Packed, Raw

USER_FOLDER = "user"  # what `on_save` wrote
_RECEIPTS = ".receipts"
_LINKS = ".links"
_SEALING = ".sealing"


def write_rank_files(
    draft: Path,
    rank_files: Mapping[int, Raw],
    place_unchanged: Callable[[Mapping[int, RankFile]], Mapping[int, Links]] = lambda _: {},
) -> None:
    """Writes, syncs and reads back those that no host has written yet. An OSError leaves no half-written file.

    `place_unchanged` puts files into the draft, and says which tensors of each rank they hold.
    """
    for name in (USER_FOLDER, _RECEIPTS, _LINKS):
        (draft / name).mkdir(parents=True, exist_ok=True)
    for path in user_files(draft):
        sync(path)
    parsed = {}
    for rank, data in rank_files.items():
        try:
            parsed[rank] = RankFile.parse(data)
        except ValueError as error:
            raise CheckpointError(f"{rank_file_name(rank)} could never be read: {error}") from None
    unwritten = [rank for rank in parsed if not (draft / _RECEIPTS / str(rank)).exists()]
    offered = place_unchanged(parsed) if unwritten else {}
    for rank in unwritten:
        # A host and its buddy remember different saves, and must still write the same bytes for a rank.
        links = json.loads(place_first(draft, draft / _LINKS / str(rank), json.dumps(offered.get(rank, {})).encode()))
        pieces = parsed[rank].without(links).pieces() if links else [rank_files[rank]]
        checksum = place(draft, draft / rank_file_name(rank), (piece.data for piece in pieces))
        read_checked(draft, rank_file_name(rank), checksum)
        receipt = _receipt_for(rank, parsed[rank], links, checksum)
        place(draft, draft / _RECEIPTS / str(rank), [json.dumps(receipt).encode()])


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
            files[str(path.relative_to(draft))] = checksum_of_file(path)
        for path in draft.iterdir():
            if is_unchanged_file(path.name) and path.name not in files:  # of a writer that came second
                discard(path)
        manifest = Manifest(step, world_size, files, origin, lineage)
        place(draft, draft / MANIFEST, [manifest_bytes(manifest, shards)])
        if read_manifest(draft) != manifest:
            raise Damaged(f"{MANIFEST} does not read back as it was written")
    except (OSError, CheckpointError):
        unseal(draft)
        raise
    return True


def _receipt_for(rank: int, rank_file: RankFile, links: Links, checksum: FileChecksum) -> dict[str, Any]:
    """Its checksum, where its pieces lie in the global tensors, and which of its shards other ranks were to write."""
    header = rank_file.header
    file_of = {name: file for file, names in links.items() for name in names}
    pieces = {}
    for name, tensor in rank_file.shared.items():
        if name in header.shards:
            _, _, spans, whole_shape = header.shards[name]
            offset = [runs[0][0] if runs else 0 for runs in spans]
        else:
            whole_shape = tensor.shape
            offset = [0] * len(whole_shape)
        pieces[name] = {
            "file": file_of.get(name, rank_file_name(rank)),
            "dtype": tensor.dtype,
            "global_shape": whole_shape,
            "offset": offset,
        }
    writers = {name: writer for tensors in header.tensors.values() for name, writer in tensors.items()}
    shards = [[name, writers[name], repr(spans)] for name, (_, _, spans, _) in header.shards.items()]
    return {
        "bytes": checksum.bytes,
        "xxh3_128": checksum.xxh3_128,
        "pieces": pieces,
        "shards": shards,
        "links": list(links),
    }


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
        files |= {name: checksum_in_name(draft / name) for name in receipt["links"]}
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
    for name in (_RECEIPTS, _LINKS, _SEALING):
        discard(checkpoint / name)


def user_files(draft: Path) -> list[Path]:
    return [path for path in sorted((draft / USER_FOLDER).rglob("*")) if path.is_file()]
