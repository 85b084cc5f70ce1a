"""The history of a job's loops, as rank-local state: what a later attempt needs to come to the loop that it resumes."""

import json
from dataclasses import astuple, dataclass

from rankguard.state.format.local_state import FOLLOWS_DONOR, HISTORY, LocalState
from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.worker.interpreter.outer_loops.position import Iteration, Position
from rankguard.worker.recovery.found_state import FoundState

_INDEX = FOLLOWS_DONOR + "loops"  # checkpoints store it under this name; those of the first release lack it


def has_history(local_state: LocalState) -> bool:
    return _INDEX in local_state


@dataclass
class Record:
    """The end of one of the job's loops, or an outer loop's iteration's start or its end, with the state there."""

    index: int  # of that loop, or of the next one
    place: list[Position]
    starts_iteration: bool = False
    loader_key: str = ""
    step: int = 0
    epoch: int = 0
    exit: int | None = None  # by which the innermost loop of `place` was left
    sets_up: bool = False  # the code after it does something that only running it again brings back
    data: bytes = b""  # empty until the job's next loop starts

    @property
    def is_of_job_loop(self) -> bool:
        return not self.starts_iteration and self.exit is None

    @property
    def enclosing(self) -> list[Position]:
        """The iterations that the code after it belongs to."""
        return self.place if self.exit is None else self.place[:-1]

    @property
    def entry_name(self) -> str:
        turns = "".join(f"/{position.turn}" for position in self.place) if not self.is_of_job_loop else ""
        return f"{HISTORY}{self.index}{turns}{'' if self.exit is None else '/end'}"

    def keep(self, entries: LocalState) -> None:
        self.data = pack(entries).to_bytes()

    def entries(self) -> LocalState:
        return unpack(Packed.from_bytes(self.data)) if self.data else {}


class History:
    """A LocalStateOwner. It has only the records that a later attempt comes by, in their order."""

    def __init__(self, found: FoundState) -> None:
        self.records: list[Record] = []
        self.needed: set[Iteration] = set()  # iterations whose code sets something up for the rest of the job
        self.makers: dict[str, list[Iteration]] = {}  # those that may have made an object of made_between_loops
        self.loaders: dict[str, str] = {}  # the keys of loaders that a later loop may use again, by variable
        self.protects_first = False  # job.protect() is called before any outer loop begins
        self._found = found
        self._entries: LocalState = {}

    def needs(self, position: Position) -> bool:
        """Whether a later attempt must come by this iteration, even if it is not the last."""
        made = (iterations for path, iterations in self.makers.items() if path in self._found.made_between_loops)
        return position.iteration in self.needed.union(*made)

    def drop_finished(self) -> set[Iteration]:
        """Keeps the last iteration of each outer loop whose end has no record. Returns the others that must be kept."""
        self.makers = {path: made for path, made in self.makers.items() if path in self._found.made_between_loops}
        positions = [position for record in self.records for position in record.place]
        ended = {record.place[-1].run for record in self.records if record.exit is not None}
        last = {position.run: position.iteration for position in positions if position.run not in ended}
        earlier = self.needed.union(*self.makers.values()) - set(last.values())
        kept = earlier.union(last.values())
        self.records = [record for record in self.records if kept.issuperset(p.iteration for p in record.enclosing)]
        return earlier

    def update_entries(self) -> None:
        """The entries stay the same from one call to the next, so that a step has nothing to write."""
        index = {
            "records": [
                [
                    r.index,
                    list(map(astuple, r.place)),
                    r.starts_iteration,
                    r.loader_key,
                    r.step,
                    r.epoch,
                    r.exit,
                    r.sets_up,
                ]
                for r in self.records
            ],
            "needed": sorted(self.needed),
            "makers": self.makers,
            "made": self._found.made_between_loops,
            "loaders": self.loaders,
            "protects first": self.protects_first,
        }
        self._entries = {_INDEX: json.dumps(index).encode()}
        self._entries |= {record.entry_name: record.data for record in self.records if record.data}

    def save(self, local_state: LocalState) -> None:
        local_state.update(self._entries)

    def load(self, local_state: LocalState) -> None:
        if has_history(local_state):
            self._found.made_between_loops.update(json.loads(local_state[_INDEX])["made"])

    def read(self, local_state: LocalState) -> None:
        """Before the function is entered."""
        index = json.loads(local_state[_INDEX])
        self.records = [Record(at, [Position(*p) for p in place], *rest) for at, place, *rest in index["records"]]
        self.needed = set(map(tuple, index["needed"]))
        self.makers = {path: list(map(tuple, made)) for path, made in index["makers"].items()}
        self.loaders = index["loaders"]
        self.protects_first = index["protects first"]
        self._entries = {_INDEX: local_state[_INDEX]}
        for record in self.records:
            if data := local_state.get(record.entry_name):
                record.data = self._entries[record.entry_name] = data
