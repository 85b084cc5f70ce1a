"""What the script's steps, and each function of `job.every()`, have been seen to do to its state."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankguard.state.format.local_state import CURSOR, FOLLOWS_DONOR, MODES, Effect, LocalState

_ENTRY_NAME = FOLLOWS_DONOR + "observations"
_ALIKE = (FOLLOWS_DONOR, MODES)  # entries that need not show that they change alike on all ranks
_CHUNK = "#"  # a long list has an entry for each of its chunks


@dataclass
class Observed:
    """Of one piece of the script's code. Checkpoints store the fields in this order."""

    tail_has_run: bool = False
    tail_changes_state: bool = False
    tail_communicates: bool = False
    effects_differ: bool = False  # between ranks
    early_items: list[str] = field(default_factory=list)  # shared items that change before the vote
    equal_entries: list[str] = field(default_factory=list)  # rank-local ones that have changed alike on all ranks

    @property
    def size(self) -> int:
        """It grows with each change, since no field ever goes back."""
        flags = self.tail_has_run + self.tail_changes_state + self.tail_communicates + self.effects_differ
        return flags + len(self.early_items) + len(self.equal_entries)

    def note_early(self, keys: Iterable[str]) -> None:
        self.early_items += [key for key in keys if key not in self.early_items]

    def note_compared(self, effect: Effect, differs: bool) -> None:
        self.effects_differ |= differs
        if not self.effects_differ:
            self.equal_entries += sorted(self._unproven(effect))

    def is_portable(self, effect: Effect) -> bool:
        """Whether another rank's update can be taken to have had the same effect."""
        return not (self.effects_differ or self._unproven(effect))

    def _unproven(self, effect: Effect) -> set[str]:
        written = (name for name, change in effect.items() if isinstance(change, bytes) and name != CURSOR)
        names = {name.partition(_CHUNK)[0] for name in written if not name.startswith(_ALIKE)}
        return names.difference(self.equal_entries) if names else names


class Observations:
    """A LocalStateOwner, so that no attempt has to see the same again."""

    def __init__(self) -> None:
        self._observed: dict[str, Observed] = {}
        self._sizes: object = None
        self._entry = b""

    def of(self, code: str) -> Observed:
        if code not in self._observed:
            self._observed[code] = Observed()
        return self._observed[code]

    def update_local_state(self) -> None:
        """Call it between steps. In an update, the observations would count as that update's effect on this rank."""
        sizes = [observed.size for observed in self._observed.values()]
        if sizes != self._sizes:
            self._sizes = sizes
            fields = {code: list(vars(observed).values()) for code, observed in self._observed.items()}
            self._entry = json.dumps({code: values for code, values in fields.items() if any(values)}).encode()

    def save(self, local_state: LocalState) -> None:
        local_state[_ENTRY_NAME] = self._entry

    def load(self, local_state: LocalState) -> None:
        saved = json.loads(local_state.get(_ENTRY_NAME) or b"{}")
        self._observed = {code: Observed(*values) for code, values in saved.items()}
        self._sizes = None
        self.update_local_state()
