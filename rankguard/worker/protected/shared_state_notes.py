"""What a rank must remember about its shared state, because a replacement could not ask any peer for it."""

import json
from collections.abc import Mapping

from rankguard.state.format.finite import is_finite
from rankguard.state.format.local_state import NEVER_FINITE, PARTS, LocalState
from rankguard.state.format.rank_file import named_tensors
from rankguard.state.format.shards import EVERYONE, Ranks, common, part_name
from rankguard.state.format.tree import Packed


class SharedStateNotes:
    def __init__(self) -> None:
        self.same_structure = part_name(EVERYONE)
        self.never_finite: list[str] = []
        self._same_structure = EVERYONE
        self._parts: set[Ranks] = set()
        self._leaves: LocalState = {}

    def add(self, item: Packed) -> None:
        self._same_structure = common([self._same_structure, item.holders])
        self._parts |= item.parts()
        self.same_structure = part_name(self._same_structure)
        if self._parts != {EVERYONE}:
            self._leaves[PARTS] = json.dumps(
                [self.same_structure, *sorted(map(part_name, self._parts - {self._same_structure}))]
            ).encode()

    def note_never_finite(self, items: Mapping[str, Packed]) -> None:
        tensors = (found for key, packed in items.items() for found in named_tensors(key, packed))
        self._extend([name for name, tensor, _ in tensors if not is_finite(tensor)])

    def save(self, leaves: LocalState) -> None:
        leaves.update(self._leaves)

    def load(self, leaves: LocalState) -> None:
        self._extend(json.loads(leaves.get(NEVER_FINITE, b"[]")))

    def _extend(self, names: list[str]) -> None:
        if names:
            self.never_finite = sorted({*self.never_finite, *names})
            self._leaves[NEVER_FINITE] = json.dumps(self.never_finite).encode()
