"""A copy of the shared state at one commit index, and its ways to another rank or to the agent's memory."""

import json
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rankguard.proto import control_pb2 as pb
from rankguard.state.format.local_state import FOLLOWS_DONOR, PARTS, Effect, LocalState, apply_effect, effect_digest
from rankguard.state.format.rank_file import ItemMetadata, RankFileHeader
from rankguard.state.format.shards import Ranks, Shard, common, part_name
from rankguard.state.format.tree import SMALL_BYTES, Digest, Packed, Raw, pack, unpack
from rankguard.state.memory.local_buffers import LocalBuffers, StepPoint

_LENGTH = struct.Struct("<Q")
_LEFT_OUT = np.empty(0, np.uint8)

# A rank's own state has this entry while other ranks' state of that commit index may lack what their tails do,
# or while it lacks what on_load does.
IN_DOUBT = "in doubt"

Mover = Callable[[Sequence[Raw]], None]  # sends these buffers, which may be on a device, or fills them


@dataclass
class StateCopy:
    """What a survivor keeps at a fault, and what a donor sends: the model, the optimizer and the other items."""

    commit_index: int
    step: int
    loop: int
    metadata: ItemMetadata
    follows: LocalState  # the entries under FOLLOWS_DONOR
    effect: Effect = field(
        default_factory=dict
    )  # on the rank-local state, of the update that led here, and of its tail
    portable: bool = True  # False unless that effect can be taken to be the same on all replicas
    items: dict[str, Packed] = field(default_factory=dict)
    digests: dict[str, dict[Ranks, Digest]] = field(default_factory=dict)
    audited: list[str] = field(default_factory=list)  # items whose arrays differ between replicas only if corrupt

    @classmethod
    def of_saved(cls, header: RankFileHeader, local_state: LocalState) -> "StateCopy":
        """With no items yet."""
        follows = {name: data for name, data in local_state.items() if name.startswith(FOLLOWS_DONOR)}
        return cls(header.commit_index, header.step, header.loop, header.metadata, follows)

    @classmethod
    def merged(cls, same_structure: int, pieces: Mapping[int, "StateCopy"]) -> "StateCopy":
        """`pieces` has a copy for each part that a rank needs. That of `same_structure` gives the skeletons."""
        base = pieces[same_structure]
        copy = replace(base, items={}, digests={})
        for key, packed in base.items.items():
            buffers: dict[int, Raw] = {}
            shards: dict[int, Shard] = {}
            hashes: dict[int, int] = {}
            recalled: set[int] = set()
            digests: dict[Ranks, Digest] = {}
            for name, piece in pieces.items():
                theirs = piece.items[key]
                digests |= {ranks: digest for ranks, digest in piece.digests[key].items() if part_name(ranks) == name}
                for index in range(len(theirs.buffers)):
                    if part_name(theirs.replicas(index)) == name:
                        buffers[index] = theirs.buffers[index]
                        hashes[index] = theirs.hashes[index]
                        if index in theirs.recalled:
                            recalled.add(index)
                        if index in theirs.shards:
                            shards[index] = theirs.shards[index]
            if len(buffers) != len(packed.buffers):
                raise ValueError(f"no rank has sent all of this rank's shards of {key!r}")
            in_order = [buffers[index] for index in sorted(buffers)]
            copy.items[key] = replace(packed, buffers=in_order, shards=shards, hashes=hashes, recalled=recalled)
            copy.digests[key] = digests
        return copy

    @property
    def parts(self) -> set[int]:
        same_structure = common(packed.holders for packed in self.items.values())
        return set(map(part_name, {same_structure}.union(*self.digests.values())))

    def add(self, key: str, packed: Packed) -> None:
        self.items[key] = packed
        packed.note_hashes()
        self.digests[key] = packed.digests()

    def hash_recalled(self) -> None:
        """Reads the frozen weights too."""
        for key, packed in self.items.items():
            if packed.recalled:
                packed.forget_recalled()
                self.add(key, packed)

    def only(self, parts: Collection[int]) -> "StateCopy":
        """Without the bytes of any other part."""
        return self._thinned(lambda packed, index: part_name(packed.replicas(index)) in parts)

    def without_large(self) -> "StateCopy":
        return self._thinned(lambda packed, index: len(packed.buffers[index]) <= SMALL_BYTES)

    def header(self, world_size: int) -> RankFileHeader:
        return RankFileHeader(self.commit_index, self.step, self.loop, world_size, self.metadata)

    def detach(self) -> None:
        for packed in self.items.values():
            packed.detach()

    def own_state(self, local_buffers: LocalBuffers) -> LocalState:
        """A rank's own state at this commit index, even if it missed the update."""
        point, local_state = local_buffers.read(self.commit_index)
        if point is StepPoint.BEFORE_UPDATE:
            local_state = apply_effect(local_state, self.effect)
        return local_state if point is StepPoint.STEP_START else local_state | self.follows

    def summary(self) -> pb.CopySummary:
        parts = {name: pb.PartSummary(name=name) for name in self.parts}
        for key in self.metadata.compared:
            for ranks, (settings, arrays) in self.digests.get(key, {}).items():
                parts[part_name(ranks)].digests[key] = settings ^ arrays
                if key in self.metadata.undeclared:
                    parts[part_name(ranks)].undeclared.append(key)
        for key in self.audited:
            for ranks, (_, arrays) in self.digests[key].items():
                parts[part_name(ranks)].arrays[key] = arrays
        effect = effect_digest(self.effect) if self.portable else None
        return pb.CopySummary(commit_index=self.commit_index, step=self.step, parts=parts.values(), effect=effect)

    def write(self, move: Mover) -> None:
        """Three pieces, each of a size that the one before gave: a length, a manifest, the raw bytes."""
        fields = {name: value for name, value in vars(self).items() if name != "items"}
        fields["metadata"] = vars(self.metadata)
        places = {
            key: (
                packed.holders,
                {index: tuple(shard) for index, shard in packed.shards.items()},
                json.dumps([list(packed.hashes.items()), list(packed.recalled)]),
            )
            for key, packed in self.items.items()
        }
        trees = [pack((fields, places)), *self.items.values()]
        manifest = json.dumps([[tree.skeleton, [len(buffer) for buffer in tree.buffers]] for tree in trees]).encode()
        move([_raw(_LENGTH.pack(len(manifest)))])
        move([_raw(manifest)])
        move([buffer for tree in trees for buffer in tree.buffers])

    @classmethod
    def read(cls, move: Mover) -> "StateCopy":
        length = np.empty(_LENGTH.size, np.uint8)
        move([length])
        manifest = np.empty(_LENGTH.unpack(length.tobytes())[0], np.uint8)
        move([manifest])
        layout = json.loads(manifest.tobytes())
        trees = [Packed(skeleton, [np.empty(size, np.uint8) for size in sizes]) for skeleton, sizes in layout]
        move([buffer for tree in trees for buffer in tree.buffers])
        fields, places = unpack(trees[0])
        for tree, (holders, shards, noted) in zip(trees[1:], places.values(), strict=True):
            tree.holders = holders
            tree.shards = {index: Shard(*shard) for index, shard in shards.items()}
            hashes, recalled = json.loads(noted)
            tree.hashes = dict(hashes)
            tree.recalled = set(recalled)
        fields["metadata"] = ItemMetadata(**fields["metadata"])
        return cls(**fields, items=dict(zip(places, trees[1:], strict=True)))

    def _thinned(self, keeps: Callable[[Packed, int], bool]) -> "StateCopy":
        items = {}
        for key, packed in self.items.items():
            buffers = [buffer if keeps(packed, index) else _LEFT_OUT for index, buffer in enumerate(packed.buffers)]
            items[key] = replace(packed, buffers=buffers)
        return replace(self, items=items)


def needs_at(local_buffers: LocalBuffers, commit_index: int) -> list[int]:
    """The names of a rank's parts, first that of the ranks which hold every item together with it."""
    return list(json.loads(local_buffers.read_entry(commit_index, PARTS) or b"[0]"))


def repaired(
    own: StateCopy | None, needs: Sequence[int], transfers: Sequence[tuple[Sequence[int], StateCopy]]
) -> StateCopy:
    """A rank's copy, from the parts that donors have sent and those that it has kept."""
    pieces = dict.fromkeys(own.parts, own) if own else {}
    for parts, copy in transfers:
        pieces |= dict.fromkeys(parts, copy)
    return StateCopy.merged(needs[0], pieces)


def ready_report(copies: Sequence[StateCopy], local_buffers: LocalBuffers) -> pb.Ready:
    """Tells the controller which copies and which rank-local state a rank has, and which parts it needs."""
    points = {index: point for index, point in local_buffers.scan().items() if not _is_in_doubt(local_buffers, index)}
    needs = {commit_index: needs_at(local_buffers, commit_index) for commit_index in points}
    return pb.Ready(
        needs={commit_index: pb.NeededParts(parts=parts) for commit_index, parts in needs.items() if parts != [0]},
        # An update may shard state anew. Until the ranks have noted that, a dead one's needs are not known.
        copies=[copy.summary() for copy in copies if copy.parts.issubset(needs.get(copy.commit_index, copy.parts))],
        own_commits=[commit_index for commit_index, point in points.items() if point is not StepPoint.BEFORE_UPDATE],
        voted_commits=[commit_index for commit_index, point in points.items() if point is StepPoint.BEFORE_UPDATE],
    )


def _is_in_doubt(local_buffers: LocalBuffers, commit_index: int) -> bool:
    return local_buffers.read_entry(commit_index, IN_DOUBT) is not None


def _raw(data: bytes) -> Raw:
    return np.frombuffer(bytearray(data), np.uint8)
