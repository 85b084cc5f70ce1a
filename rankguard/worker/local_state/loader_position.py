"""A loader's position as rank-local state, and the ways back to it."""

import contextlib
import inspect
import json
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rankguard.errors import UsageError
from rankguard.state.format.local_state import BATCHING, LOADER_STATE, POSITION, LocalState
from rankguard.state.format.tree import Packed, pack, unpack
from rankguard.worker.local_state.attributes import EpochAttributes, parts_of
from rankguard.worker.local_state.batching import Batching, batch_size_of
from rankguard.worker.local_state.draws import DrawLog, Logged
from rankguard.worker.local_state.rng import RngSet
from rankguard.worker.local_state.state_check import StateCheck
from rankguard.worker.local_state.stateful import LoaderState

DRAWS_TOO_MUCH = (
    "it draws from a random generator that other code reseeds or draws much from, and the states that would repeat "
    "its draws are too many to keep"
)
OWN_GENERATOR_CURE = "give it a generator object of its own"
_STATE_DROPS = (
    "the state_dict of the loader {} leaves something out, such as a shuffle buffer. So a recovery replays the "
    "epoch's batches to find its place, which takes longer late in an epoch"
)
_STATE_UNCHECKED = "the loader {} does not give the same batches twice, so it goes on from its state_dict unchecked"
_FIRST_STEPS = 8
# Checkpoints store the entries under these endings.
_COMMUNICATES = "/communicates"
_DRAWS = "/draws"
ATTRIBUTES = "/attributes"


class ResumableLoader:
    """Takes batches from any iterable. It finds its position again by a `LoaderState`, or by discarding batches."""

    def __init__(
        self,
        loader: Any,
        key: str,
        generators: RngSet,
        loader_state: LoaderState | None = None,
        check: StateCheck | None = None,
    ) -> None:
        """`generators` are the global ones and the loader's own."""
        self.loader = loader
        self.position = 0  # batches taken in this epoch, since its batching's start
        self.batching: Batching | None = None  # once the epoch has begun; older checkpoints have none
        self.exhausted = False
        self.warning = ""  # for the user, once there is cause
        self.problem = ""  # why a recovery would not be exact, once that is seen
        self.is_ignored = False  # then a problem is no cause to refuse it
        self.sets_epochs = True  # else a trainer tells the loader of its epochs
        self.communicates = False  # it has run a collective as it loaded
        self.moves = 0  # grows whenever the position changes
        self.attributes = EpochAttributes(loader)
        self._key = key
        self._loader_state = loader_state
        self.generators = generators
        self._own_generators = RngSet({name: rng for name, rng in generators.members.items() if name.startswith(key)})
        self._epoch_start = b""
        self._iterator: Iterator[Any] | None = None
        self._draws = DrawLog(generators)
        self._noted_moves = 0
        self._check = check
        self._is_new = True  # in its first epoch, and with no fault so far

    @property
    def given(self) -> Any:
        """What the script has passed, which may be a wrapper around `loader`."""
        return self.loader

    @property
    def seeks_with_peers(self) -> bool:
        """Then all ranks seek after a fault, also those whose loader has not moved."""
        return self.communicates and self.replays

    @property
    def length(self) -> int | None:
        """Batches in an epoch, where that is certain."""
        return None

    @property
    def replays(self) -> bool:
        return self._loader_state is None

    @property
    def is_open(self) -> bool:
        return self._iterator is not None

    @property
    def carries_state(self) -> bool:
        """Whether a later loop over this loader depends on this one."""
        return bool(self._own_generators.members or self._loader_state)

    @property
    def start(self) -> int:
        """Samples of this epoch that were taken on another number of ranks, or with another batch size."""
        return self.batching.start if self.batching else 0

    def describe(self, per_step: int) -> Batching:
        """How the loader cuts a whole epoch now."""
        return Batching(batch_size_of(self.loader))

    def state_outlasts_epoch(self) -> bool:
        """After `load`: whether later epochs may depend on the state that the loader had."""
        return bool(self._loader_state and not self._epoch_setters() and self._loader_state.had_moved())

    def take(self, epoch: int, count: int) -> list[Any]:
        """The next batches: fewer at the end of the epoch, and then none."""
        if self._iterator is None and not self.exhausted:
            self.set_epoch(epoch)
            self.begin_epoch(count)
        batches = self.next_batches(count)
        self.note_state()
        if self.problem and not self.is_ignored and self._is_new and self.position <= _FIRST_STEPS * count:
            raise UsageError(
                f"a recovery cannot bring back the loader {_name_of(self.loader)}: {self.problem}. Or call "
                "job.ignore('loader') if its position need not come back"
            )
        return batches

    def begin_epoch(self, per_step: int) -> None:
        self.batching = self.describe(per_step)
        self.attributes.note_start()
        self._epoch_start = pack(self.generators.states()).to_bytes()
        self._draws.load(b"")
        self.moves += 1
        self._iterator = self._open()
        self.attributes.note_changes()

    def next_batches(self, count: int) -> list[Any]:
        if self.exhausted or self._iterator is None:
            return []
        self.moves += 1
        batches = []
        for batch in islice(self._iterator, count):
            self.position += 1
            batches.append(batch)
            self._after_batch(batch)
        self.exhausted = len(batches) < count
        self.attributes.note_batches()
        if self._draws.is_lost and not self._loader_state:
            self.problem = f"{DRAWS_TOO_MUCH}; {OWN_GENERATOR_CURE}"
        return batches

    def note_state(self) -> None:
        """Asks the loader for its state, if it has moved. Loaders whose position nobody keeps are never asked."""
        if self._noted_moves != self.moves:
            self._noted_moves = self.moves
            self._note_state()

    def end_epoch(self) -> None:
        self._is_new = self._is_new and not self.position
        self.position = 0
        self.exhausted = False
        self._epoch_start = b""
        self._iterator = None
        self.batching = None

    def restart_epoch(self) -> None:
        """After `load`: forgets the position."""
        self.end_epoch()
        if self._loader_state:
            self._loader_state.forget()

    def skip_rest_of_epoch(self) -> None:
        """After `load`: the epoch has no batch left, however the loader cuts it now."""
        self.exhausted = True
        if self._loader_state:
            self._loader_state.forget()

    def continue_with(self, batching: Batching) -> None:
        """After `load`: the rest of the epoch is cut in this way."""
        self.position = 0
        self.batching = batching
        self._epoch_start = self._epoch_start or pack(self.generators.states()).to_bytes()

    def can_go_back_to(self, local_state: LocalState) -> bool:
        """Whether `load` and `seek` take this loader there after it has gone further."""
        if self._loader_state:
            return bool(local_state.get(self._key + LOADER_STATE))
        # One that is replayed may keep what cannot be seen, and would start its epoch from that.
        return not self.replays and not isinstance(self.loader, Iterator)

    def seek(self, epoch: int) -> None:
        """After `load`: goes to the position."""
        if (self.position or self.start) and not self.exhausted:
            self.set_epoch(epoch)
            self.reopen()

    def reopen(self) -> None:
        """After `load`. Opening a loader draws seeds, as it did at the epoch's start."""
        self.moves += 1
        self._noted_moves = self.moves
        if self.exhausted or not self._epoch_start:
            return
        if self._check and self._check.digest and self._reopen_checked(self._check):
            return
        with self._replaying():
            self._draws.skip_to(self.position if self._check else 0, {})
            self._iterator = self._open()

    def save(self, local_state: LocalState) -> None:
        local_state[self._key + POSITION] = json.dumps([self.position, self.exhausted]).encode()
        local_state[self._key + BATCHING] = self.batching.as_entry if self.batching else b""
        local_state[f"{self._key}/epoch start"] = self._epoch_start
        local_state[self._key + _DRAWS] = self._draws.to_bytes()
        local_state[self._key + ATTRIBUTES] = self.attributes.stored
        if self.communicates:
            local_state[self._key + _COMMUNICATES] = b""
        self._own_generators.save(local_state)
        if self._loader_state:
            self._loader_state.save(local_state)
        if self._check:
            self._check.save(local_state)

    def load(self, local_state: LocalState) -> None:
        if position := local_state.get(self._key + POSITION):
            self.position, self.exhausted = json.loads(position)
            batching = local_state.get(self._key + BATCHING)
            self.batching = Batching.from_stored(json.loads(batching)) if batching else None
            self._epoch_start = local_state.get(f"{self._key}/epoch start", b"")
            self._draws.load(local_state.get(self._key + _DRAWS, b""))
            self.attributes.stored = local_state.get(self._key + ATTRIBUTES, b"")
            self.communicates |= self._key + _COMMUNICATES in local_state
            self._is_new = False
            self._own_generators.load(local_state)
            if self._loader_state:
                self._loader_state.load(local_state)
            if self._check:
                self._check.load(local_state)

    def set_epoch(self, epoch: int) -> None:
        for holder in self._epoch_setters() if self.sets_epochs else ():
            holder.set_epoch(epoch)

    def close(self) -> None:
        """Drops prefetched batches and loader workers."""
        self._iterator = None

    def _open(self) -> Iterator[Any]:
        """An iterator that stands at `position`."""
        if self._loader_state:
            self._loader_state.put_back()
        self._note_start()
        return discard(self._logged(iter(self.loader)), self.position if self.replays else 0)

    def _logged(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return Logged(iterator, self._draws) if self.replays or self._check else iterator

    @contextlib.contextmanager
    def _replaying(self) -> Iterator[None]:
        at_start = unpack(Packed.from_bytes(self._epoch_start))
        # An older checkpoint may lack some generator, which then stays as the replay leaves it.
        now = {name: state for name, state in self.generators.states().items() if name in at_start}
        self.attributes.put_back()
        self.generators.load(at_start)
        with self._draws.replaying():
            yield
        self.generators.load(now)
        self.attributes.note_batches()

    def _reopen_checked(self, check: StateCheck) -> bool:
        """Whether the last batches have come again: from the state before them, or else from the epoch's start."""
        assert self._loader_state
        position = self.position
        digest = check.digest
        latest = self._place()
        draws = self._draws.to_bytes()
        places = check.earlier_places()
        for place in places:
            self._go_to_place(place, draws)
            check.forget_batches()
            is_start = not self.position
            unloadable = () if is_start else (Exception,)  # some streams fail on their own states
            with self._replaying(), contextlib.suppress(*unloadable):
                if is_start:
                    self._loader_state.release()
                    check.rewind_stream()
                self._draws.skip_to(self.position, place)
                self._iterator = self._open()
                while self.position < position and self.next_batches(1):
                    pass
            if self.position == position and check.digest == digest:
                self.note_state()
                if is_start and len(places) > 1:
                    self.warning = _STATE_DROPS.format(_name_of(self.loader))
                return True
        self._go_to_place(latest, draws)
        self._noted_moves = self.moves
        self.warning = _STATE_UNCHECKED.format(_name_of(self.loader))
        return False

    def _place(self) -> LocalState:
        """What it takes to go on from here, within this epoch."""
        assert self._loader_state
        place = {POSITION: b"%d" % self.position, **self._draws.left}
        self._loader_state.save(place)
        return place

    def _go_to_place(self, place: LocalState, draws: bytes) -> None:
        assert self._loader_state
        self.close()
        self.position = int(place[POSITION])
        self.exhausted = False
        self._loader_state.load(place)
        self._draws.load(draws)

    def _note_start(self) -> None:
        if self._check and not self._draws.is_replaying:
            self._check.note_start({**self._place(), self._key + LOADER_STATE: b""})

    def _note_state(self) -> None:
        if self._loader_state:
            self._loader_state.note()
        if self._check and self.position:
            self._check.note(self.position, self._place())

    def _after_batch(self, batch: object) -> None:
        if self._check:
            self._check.note_batch(batch)
        if self._loader_state:
            self._loader_state.release()

    def _epoch_setters(self) -> list[Any]:
        return [part for part in parts_of(self.loader).values() if getattr(part, "set_epoch", None)]


def _name_of(loader: object) -> str:
    """Of the function or class that makes the batches, and where that is."""
    for part in reversed(parts_of(loader).values()):
        code = part.gi_code if inspect.isgenerator(part) else None
        if code := code or getattr(getattr(part.__class__, "__iter__", None), "__code__", None):
            name = code.co_qualname.removesuffix(".__iter__").rpartition(".")[2]
            return f"{name!r} ({code.co_filename}:{code.co_firstlineno})"
    return repr(type(loader).__name__)


def discard(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    deque(islice(iterator, count), maxlen=0)
    return iterator
