"""What a rank must remember about its shared state, because a replacement could not ask any peer for it."""

import json
from collections.abc import Mapping

from rankguard.state.format.finite import is_finite
from rankguard.state.format.local_state import NEVER_FINITE, PARTS, Leaves
from rankguard.state.format.rank_file import named_tensors
from rankguard.state.format.shards import EVERYONE, Ranks, common, part_name
from rankguard.state.format.tree import Packed


class Holding:
    def __init__(self) -> None:
        self.kin = part_name(EVERYONE)
        self.never_finite: list[str] = []
        self._kin = EVERYONE
        self._parts: set[Ranks] = set()
        self._leaves: Leaves = {}

    def add(self, item: Packed) -> None:
        self._kin = common([self._kin, item.holders])
        self._parts |= item.parts()
        self.kin = part_name(self._kin)
        if self._parts != {EVERYONE}:
            self._leaves[PARTS] = json.dumps([self.kin, *sorted(map(part_name, self._parts - {self._kin}))]).encode()

    def note_never_finite(self, items: Mapping[str, Packed]) -> None:
        tensors = (found for key, packed in items.items() for found in named_tensors(key, packed))
        self._extend([name for name, tensor, _ in tensors if not is_finite(tensor)])

    def save(self, leaves: Leaves) -> None:
        leaves.update(self._leaves)

    def load(self, leaves: Leaves) -> None:
        self._extend(json.loads(leaves.get(NEVER_FINITE, b"[]")))

    def _extend(self, names: list[str]) -> None:
        if names:
            self.never_finite = sorted({*self.never_finite, *names})
            self._leaves[NEVER_FINITE] = json.dumps(self.never_finite).encode()
