"""What a rank must remember about its shared state, because a replacement could not ask any peer for it."""

import json
from collections.abc import Mapping

from rankguard.state.format.finite import not_finite_among
from rankguard.state.format.local_state import NEVER_FINITE, PARTS, LocalState
from rankguard.state.format.rank_file import named_tensors
from rankguard.state.format.shards import EVERYONE, Ranks, common, part_name
from rankguard.state.format.tree import Packed


class SharedStateNotes:
    def __init__(self) -> None:
        self.same_structure = part_name(EVERYONE)  # names the ranks that hold every item together with this one
        self.never_finite: list[str] = []
        self._common_holders = EVERYONE
        self._parts: set[Ranks] = set()
        self._local_state: LocalState = {}

    def add(self, item: Packed) -> None:
        self._common_holders = common([self._common_holders, item.holders])
        self._parts |= item.parts()
        self.same_structure = part_name(self._common_holders)
        if self._parts != {EVERYONE}:
            others = sorted(map(part_name, self._parts - {self._common_holders}))
            self._local_state[PARTS] = json.dumps([self.same_structure, *others]).encode()

    def note_never_finite(self, items: Mapping[str, Packed]) -> None:
        tensors = (found for key, packed in items.items() for found in named_tensors(key, packed))
        self._extend(not_finite_among({name: tensor for name, tensor, _ in tensors}))

    def save(self, local_state: LocalState) -> None:
        local_state.update(self._local_state)

    def load(self, local_state: LocalState) -> None:
        self._extend(json.loads(local_state.get(NEVER_FINITE, b"[]")))

    def _extend(self, names: list[str]) -> None:
        if names:
            self.never_finite = sorted({*self.never_finite, *names})
            self._local_state[NEVER_FINITE] = json.dumps(self.never_finite).encode()
