"""Writes tensors that do not change once, into files that later checkpoints take over as hard links.

Only the bytes decide. Each save hashes every tensor, and reads every file that it links to.
"""

import errno
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from rankguard.state.disk.manifest import checksum_of, checksum_of_file, read_checked, unchanged_file_name
from rankguard.state.disk.placing import beside, place
from rankguard.state.format.rank_file import Links, RankFile
from rankguard.state.format.tensor_file import Tensor, pieces_of
from rankguard.state.format.tree import SMALL_BYTES

# Damage to a linked file strikes several checkpoints, so a small saving is not worth one.
_LEAST_SHARE_TO_SET_APART = 0.1  # of what a rank would write otherwise
_LEAST_SHARE_TO_LINK = 0.5  # of a file, that is still up to date


class _Version(NamedTuple):
    """A tensor with one value."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    digest: bytes


@dataclass
class Outcome:
    """What a save has put into its draft."""

    links: dict[int, Links] = field(default_factory=lambda: defaultdict(dict))  # by rank
    warnings: list[str] = field(default_factory=list)


class UnchangedFiles:
    """One host's memory of its last save. If that is out of date, a save writes more, and is still right."""

    def __init__(self) -> None:
        self._since: dict[_Version, int] = {}  # the step at which each was first seen
        self._files: dict[str, set[_Version]] = {}  # by name
        self._last_draft: Path | None = None

    def observe(self, step: int, rank_files: Mapping[int, RankFile], links: Mapping[int, Links]) -> None:
        """Notes the state that a launch starts with. `links` are those of the checkpoint that it came from."""
        self._remember(step, _versions(rank_files), links)

    def place(
        self, draft: Path, step: int, rank_files: Mapping[int, RankFile], earlier: Callable[[], Iterable[Path]]
    ) -> Outcome:
        """Links or writes the files. `earlier` lists the checkpoints that may have them, newest first."""
        outcome = Outcome()
        versions = _versions(rank_files)
        left = {rank: set(found) for rank, found in versions.items()}

        def copies_of(name: str) -> Iterator[Path]:
            if self._last_draft:  # on several hosts, it may still wait for another host's share
                yield self._last_draft / name
            yield from (checkpoint / name for checkpoint in earlier())

        def link(name: str, used: int) -> bool:
            return _link(draft, copies_of(name), used, outcome.warnings)

        for name, held in self._files.items():
            found = {rank: shared for rank in left if (shared := left[rank] & held)}
            if found and link(name, sum(version.size for version in set().union(*found.values()))):
                for rank, shared in found.items():
                    outcome.links[rank][name] = sorted(version.name for version in shared)
                    left[rank] -= shared
        is_unchanged = self._judge(step)
        for rank, rank_file in rank_files.items():
            names = sorted(version.name for version in left[rank] if is_unchanged(version))
            tensors = {name: rank_file.tensors[name] for name in names}
            size = sum(tensor.size for tensor in tensors.values())
            if size > max(SMALL_BYTES, _LEAST_SHARE_TO_SET_APART * sum(version.size for version in left[rank])):
                pieces = [piece.data for piece in pieces_of(tensors, {})]
                name = unchanged_file_name(checksum_of(pieces))
                if name in self._files or not link(name, size):  # another host may have written it before
                    read_checked(draft, name, place(draft, draft / name, pieces))
                outcome.links[rank][name] = sorted({*names, *outcome.links[rank].get(name, ())})
        self._remember(step, versions, outcome.links)
        self._last_draft = draft
        return outcome

    def _judge(self, step: int) -> Callable[[_Version], bool]:
        seen = {(version.name, version.shape) for version in self._since}
        set_apart = {version.name for held in self._files.values() for version in held}

        def is_unchanged(version: _Version) -> bool:
            if version in self._since:  # two saves of one step show nothing
                return self._since[version] != step or version.name in set_apart
            return version.name in set_apart and (version.name, version.shape) not in seen  # it has been resharded

        return is_unchanged

    def _remember(self, step: int, versions: Mapping[int, list[_Version]], links: Mapping[int, Links]) -> None:
        self._since = {version: self._since.get(version, step) for found in versions.values() for version in found}
        files = defaultdict(set)
        for rank, found in versions.items():
            file_of = {tensor: name for name, tensors in links.get(rank, {}).items() for tensor in tensors}
            for version in found:
                if version.name in file_of:
                    files[file_of[version.name]].add(version)
        self._files = dict(files)


def _versions(rank_files: Mapping[int, RankFile]) -> dict[int, list[_Version]]:
    """Small rank-local entries, such as generators and counters, stay in the rank file."""

    def version_of(name: str, tensor: Tensor) -> _Version:
        return _Version(name, tensor.dtype, tuple(tensor.shape), tensor.size, xxhash.xxh3_128_digest(tensor.raw.data))

    versions = {}
    for rank, rank_file in rank_files.items():
        large = {name: tensor for name, tensor in rank_file.tensors.items() if tensor.size > SMALL_BYTES}
        versions[rank] = [version_of(name, tensor) for name, tensor in (rank_file.shared | large).items()]
    return versions


def _link(draft: Path, sources: Iterable[Path], used: int, warnings: list[str]) -> bool:
    """To the first of the sources that exists, if that is whole and `used` bytes are enough of it."""
    for source in sources:
        temporary = beside(draft, source.name)
        try:
            if used < _LEAST_SHARE_TO_LINK * source.stat().st_size:
                return False
            temporary.hardlink_to(source.resolve())
            if unchanged_file_name(checksum_of_file(temporary)) != source.name:
                warnings.append(
                    f"{source} does not match its checksum, so the checkpoints that share it are damaged; "
                    "its tensors are written again"
                )
                return False
            temporary.rename(draft / source.name)
            return True
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if error.errno != errno.EMLINK:  # the next checkpoints link to the new copy
                warnings.append(
                    f"cannot reuse a file through a hard link in {draft.parent} ({error.strerror}), "
                    "so tensors that have not changed are written again"
                )
            return False
        finally:
            temporary.unlink(missing_ok=True)
    return False
